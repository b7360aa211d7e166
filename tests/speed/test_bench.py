"""`bench`, in onnxruntime and with a stand-in for trtexec."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnxq
from onnxq.data.batch import Batch
from onnxq.data.profile import DataProfile
from onnxq.evaluation.criteria import Criteria
from onnxq.evaluation.evaluator import Evaluator
from onnxq.graph.load import load
from onnxq.numerics.intervals import median_ratio
from onnxq.pipeline import bench
from onnxq.runtime.ort_backends import Runtime
from onnxq.runtime.trtexec import Trtexec
from onnxq.runtime.trtexec_backend import TrtexecBackend
from onnxq.speed.turns import in_turns
from onnxq.storage.build_profile import build_profile
from tests.helpers import cli, quantize, run, spread_db
from tests.nets import Net, mlp, normal, value


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(bench, "SECONDS", 0.2)


def test_a_model_with_a_hundredth_of_the_work_passes_the_gate_and_the_reverse_fails(folder):
    onnx.save(mlp(100, width=128), "heavy.onnx")
    onnx.save(mlp(1, width=128), "light.onnx")
    np.save("d.npy", normal(256, 128))
    text = cli("bench heavy.onnx light.onnx --data d.npy --batch-size 64 --min-speedup 2 --json b.json")
    result = json.loads(Path("b.json").read_text())
    assert (result["runtime"], result["baseline"], result["batch_size"]) == ("onnxruntime", "fp32", 64)
    assert result["speedup"] == pytest.approx(result["baseline_ms"] / result["quantized_ms"])
    assert 2 < result["speedup_low"] <= result["speedup"] <= result["speedup_high"]
    assert "WARNING" not in text
    text = cli("bench light.onnx heavy.onnx --data d.npy --batch-size 64 --min-speedup 1", status=1)
    assert "slower than FP32" in text
    assert "FAILED" in text


def test_the_two_take_turns_at_going_first():
    order = []
    times = in_turns(lambda turn: order.append("a") or turn, lambda turn: order.append("b") or -turn, 4)
    assert "".join(order) == "abbaabba"
    assert times.tolist() == [[0, 1, 2, 3], [0, -1, -2, -3]]


def test_the_interval_holds_the_true_ratio_on_a_machine_whose_load_changes():
    random, held = np.random.default_rng(0), 0
    for _ in range(200):
        load, noise = random.lognormal(0, 0.3, 30), random.lognormal(0, 0.05, (2, 30))
        _, low, high = median_ratio(1.4 * load * noise[0], load * noise[1])
        held += low <= 1.4 <= high
        assert high / low < 1.4
    assert held >= 185


@given(st.lists(st.tuples(st.floats(1e-3, 1e3), st.floats(1e-3, 1e3)), min_size=1, max_size=9))
def test_the_ratio_is_that_of_the_medians_and_within_its_interval(pairs):
    first, second = np.array(pairs).T
    ratio, low, high = median_ratio(first, second)
    assert low <= ratio == np.median(first) / np.median(second) <= high


def test_a_file_for_tensorrt_gets_a_warning_on_the_cpu(folder):
    cli("quantize m.onnx --data d.npy --method max")
    assert "says nothing about an engine's" in cli("bench m.onnx m.int8.onnx --data d.npy")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "Give --data"),
        ("--data d.npy --provider Abacus", "got 'Abacus'"),
        ("--data d.npy --min-speedup 0", "expected a ratio over 0"),
        ("--data d.npy --runtime trtexec", "not on the PATH"),
        ("--data d.npy --json m.onnx", "m.onnx"),
    ],
)
def test_bad_input(folder, monkeypatch, flags, words):
    monkeypatch.setenv("PATH", str(folder))
    assert words in cli("bench m.onnx m.onnx", flags, status=2)


@pytest.fixture
def trtexec(tmp_path, monkeypatch):
    """Puts one version on the PATH. What it builds appears in `tmp_path`."""

    def install(version):
        script = tmp_path / "trtexec"
        fake = Path(__file__).with_name("fake_trtexec.py")
        script.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{fake}" {version} "{tmp_path}" "$@"\n')
        script.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    monkeypatch.setattr("onnxq.speed.engines.FEWEST_TURNS", 2)
    return install


def wide_ranged(last="y"):
    """Its middle is past FP16's range."""
    net = Net()
    x = net.op(
        "Add", net.input(["N", 32], "x:0"), net.op("Gather", net.weight(9, 32), net.input(["N"], "ids", np.int64))
    )
    x = net.op("Mul", net.op("Mul", net.dense(x), 1e6, name="up"), 1e-6, name="down")
    return net.model(net.dense(x, out=last))


DATA = {"x:0": normal(2, 32), "ids": np.array([3, 7])}


@pytest.mark.parametrize("version", ["8601", "100300", "110100"])
def test_engines_are_built_timed_and_compared(trtexec, tmp_path, version):
    trtexec(version)
    source = wide_ranged()
    model = quantize(source, DATA, method="max", target="tensorrt8" if version == "8601" else "tensorrt").model
    result = onnxq.bench(source, model, DATA, runtime="trtexec", min_speedup=1.6)
    assert (result.baseline, result.baseline_ms, result.quantized_ms, result.speedup) == ("fp16", 3, 2, 1.5)
    assert (result.passed, result.warnings) == (False, [])
    (output,) = result.outputs
    assert output.sqnr_db == pytest.approx(spread_db(run(source, DATA)[0], run(model, DATA)[0]), abs=0.1)
    # It is `compare`'s figure, which rounds FP16. The stand-in for the engine does not round.
    assert output.simulated_sqnr_db == pytest.approx(onnxq.compare(source, model, DATA).sqnr_db, abs=0.01)
    assert output.simulated_sqnr_db == pytest.approx(output.sqnr_db, abs=1)
    assert output.baseline_sqnr_db > 50
    baseline, flags = onnx.load(tmp_path / "fp16.onnx"), json.loads((tmp_path / "fp16.json").read_text())
    assert flags["maxShapes"] == "'x:0':1x32,ids:1"
    large = next(node for node in baseline.graph.node if node.output == ["up_out"])
    if version == "8601":
        assert f"{large.name}:fp32" in flags["layerPrecisions"].split(",")
        assert len(flags["layerPrecisions"].split(",")) < len(baseline.graph.node)
    else:
        types = {
            x.name: x.type.tensor_type.elem_type for x in onnx.shape_inference.infer_shapes(baseline).graph.value_info
        }
        assert types["up_out"] == onnx.TensorProto.FLOAT
        assert onnx.TensorProto.FLOAT16 in types.values()
    assert np.isfinite(run(baseline, DATA)[0]).all()


def test_an_engine_that_is_worse_than_the_simulation_gets_a_warning(trtexec):
    trtexec("100300")
    source = wide_ranged("overflows")
    result = onnxq.bench(source, quantize(source, DATA, method="max").model, DATA, runtime="trtexec")
    assert "'overflows' has -inf dB in the engine" in str(result)
    json.dumps(result.to_json(), allow_nan=False)


@pytest.mark.parametrize(
    ("output", "reason"),
    [
        ("unbuildable", "Could not find any implementation for node unbuildable"),
        ("unparsable", r"In function parse: \[6\] Assertion failed: the real reason$"),
    ],
)
def test_a_failed_build_shows_tensorrts_reason(trtexec, output, reason):
    trtexec("110100")
    with pytest.raises(onnxq.Error, match=reason):
        onnxq.bench(*[wide_ranged(output)] * 2, DATA, runtime="trtexec")


@pytest.mark.parametrize("version", ["8601", "100300", "110100"])
def test_inputs_and_outputs_of_every_kind(trtexec, tmp_path, monkeypatch, version):
    trtexec(version)
    monkeypatch.setattr("onnxq.speed.engines.FEWEST_TURNS", 1)
    net = Net()
    x = net.op("Cast", net.input([8, 32], dtype=np.float64), to=onnx.TensorProto.FLOAT)
    y = net.op("Reshape", net.dense(x), net.input([2], "sizes", np.int64), out="y")
    every_byte = net.op("Cast", net.input([256], "bytes"), to=onnx.TensorProto.UINT8, out="pixels")
    found = net.op("NonZero", net.op("Greater", x, 0.0), out="found")
    best = net.op("TopK", y, [3], out=["best", "places"])[0]
    source = net.model(y, value(every_byte, None, np.uint8), value(found, None, np.int64), best)
    feed = {"x": normal(8, 32).astype(float), "sizes": np.array([4, 64]), "bytes": np.arange(256, dtype=np.float32)}
    model = quantize(source, [feed], method="max", target="tensorrt8" if version == "8601" else "tensorrt").model
    result = onnxq.bench(source, model, [feed], runtime="trtexec")
    figures = {output.name: output.sqnr_db for output in result.outputs}
    # With one sample, the signal is the spread between its positions.
    want, got = (run(one, feed)[0].reshape(-1) for one in (source, model))
    assert figures["y"] == pytest.approx(spread_db(want, got), abs=0.1)
    assert figures["pixels"] > 100
    if version == "110100":
        assert (figures["found"] > 100, result.warnings) == (True, [])
    else:
        assert "found" not in figures
        assert ["no values for 'found'" in warning for warning in result.warnings] == [True]
    if version == "8601":
        top = next(node for node in onnx.load(tmp_path / "fp16.onnx").graph.node if node.op_type == "TopK")
        assert f"{top.name}:fp32+int32" in json.loads((tmp_path / "fp16.json").read_text())["layerOutputTypes"]


def test_an_evaluator_judges_engines(trtexec, tmp_path):
    trtexec("100300")
    source, data = mlp(), normal(3, 32)
    quantized = quantize(source, data, method="max", remainder="fp32").model
    batches = [Batch({"x": sample[None]}, 1, index, "data") for index, sample in enumerate(data)]
    seen = DataProfile()
    seen.note(batches[0])
    (work := tmp_path / "work").mkdir()
    backend = TrtexecBackend(Trtexec(work), "judged", ["--stronglyTyped"], build_profile(load(source), seen))
    evaluator = Evaluator.of(load(source), batches, Runtime(), Criteria(), "evaluation", backend=backend)
    (output,) = evaluator.score(load(quantized)).outputs
    assert output.shape_mismatches == 0
    assert output.sqnr_db == pytest.approx(spread_db(run(source, data)[0], run(quantized, data)[0]), abs=0.1)
    backend.open(load(source))
    assert len(list(work.glob("*.engine"))) == 2


def test_an_old_trtexec_is_refused(trtexec):
    trtexec("8401")
    with pytest.raises(onnxq.Error, match=r"got version 8\.4, expected TensorRT 8\.6"):
        onnxq.bench(wide_ranged(), wide_ranged(), DATA, runtime="trtexec")
