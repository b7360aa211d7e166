"""The summary's timing and --tune, on a clock that charges each layer a known time."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from onnxq.graph.layers import layers_of
from onnxq.graph.quantizers import dequantizer_of
from onnxq.speed import stopwatch as speed
from tests.helpers import cli
from tests.nets import mlp, normal

COMMAND = "quantize m.onnx --data d.npy --target onnxruntime --method max --json s.json"


@pytest.fixture
def slow_in_int8(folder, monkeypatch):
    """A set of layer names. A float layer takes 2 ms, and an INT8 one 1 ms, or 5 if it is in the set."""
    onnx.save(mlp(8), "m.onnx")
    np.save("d.npy", normal(32, 32))
    slow = set()

    class Clocked:
        def __init__(self, model):
            int8 = {x.node.name for x in layers_of(model) if dequantizer_of(x.node.inputs[1])}
            self.milliseconds = 2 * len(layers_of(model)) - len(int8) + 4 * len(int8 & slow)

    monkeypatch.setattr(speed, "PlainBackend", lambda *_, **__: SimpleNamespace(open=Clocked))
    monkeypatch.setattr(speed, "_milliseconds", lambda session, _: session.milliseconds)
    return slow


def summary():
    return json.loads(Path("s.json").read_text())


def test_the_summary_and_the_report_warn_of_a_slower_model_and_the_file_is_the_same(slow_in_int8):
    assert "WARNING" not in cli(COMMAND, "-o fast.onnx")
    assert summary()["speed"]["speedup"] == 2
    slow_in_int8.update(["fc1", "fc2", "fc3"])
    text = cli(COMMAND, "--html r.html")
    assert "Speed: 0.80x" in text
    assert all("slower than FP32" in shown for shown in (text, Path("r.html").read_text()))
    assert Path("fast.onnx").read_bytes() == Path("m.int8.onnx").read_bytes()
    assert (summary()["size"], summary()["source_size"]) == (
        Path("fast.onnx").stat().st_size,
        Path("m.onnx").stat().st_size,
    )


def test_tuning_leaves_the_slow_layers_in_float_and_its_recipe_rebuilds_the_file(slow_in_int8):
    slow_in_int8.update(["fc0", "fc1", "fc5"])
    assert "measured slower when quantized (--tune): fc0, fc1, fc5" in cli(COMMAND, "--tune", "--verbose")
    assert summary()["speed"]["speedup"] == 16 / 11
    slow_in_int8.clear()
    cli("quantize m.onnx --data d.npy --recipe m.int8.recipe.toml -o again.onnx")
    assert Path("again.onnx").read_bytes() == Path("m.int8.onnx").read_bytes()


def test_where_nothing_is_faster_nothing_is_written(slow_in_int8):
    slow_in_int8.update(f"fc{index}" for index in range(8))
    assert "nothing that is faster in INT8" in cli(COMMAND, "--tune", status=1)
    assert {path.name for path in Path().iterdir()} == {"m.onnx", "d.npy"}


def test_tuning_is_for_onnxruntime_and_needs_samples(folder):
    assert "Add --target onnxruntime" in cli("quantize m.onnx --data d.npy --tune", status=2)
    assert "got no samples" in cli("quantize m.onnx --method global --target onnxruntime --tune", status=2)
