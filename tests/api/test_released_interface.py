"""What was written against release 0.1.0 keeps working: programs, command lines and readers of the JSON.

`fixtures/v1.interface.json` lists that release's flags and JSON keys. Later releases may add to both.
"""

import json
import logging
import runpy
import struct
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from PIL import Image

from onnxq.cli import main
from tests.helpers import cli, error_db, inner_values, run, scales, spread_db, true_db
from tests.nets import F32, Net, normal, sentences, transformer

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASED = json.loads((FIXTURES / "v1.interface.json").read_text())

IMAGES = "--data photos --max-samples 3 --batch-size 2 --preprocess yolo --size 8x8 --mean 0.5 --std 0.1,0.2,0.4 --bgr"
LARGEST_PIXEL = (1 - 0.5) / 0.1
# Between them, the two use every recipe flag but --refresh-weight-scales.
TENSORRT = {"target": "tensorrt", "method": "kl", "kl_variant": "tvm", "refine": "fast", "remainder": "fp32"}
TENSORRT |= {"weights": "pair", "weight_scale": "mse", "exclude_op": ["Gemm"], "quantize_tensor": ["mixed"]}
ONNXRUNTIME = {"target": "onnxruntime", "method": "percentile", "percentile": 99.9, "global_scale": 4.0}
ONNXRUNTIME |= {"per_tensor_weights": True, "asymmetric": True, "weight_bits": 7, "activation_bits": 6}
ONNXRUNTIME |= {"all_tensors": True, "exclude": ["stem"], "include": ["head"]}
INT8_LAYERS = [(TENSORRT, {"stem", "body"}), (ONNXRUNTIME, {"body", "head"})]


def flags(recipe):
    words = []
    for key, value in recipe.items():
        words += [
            f"--{key.replace('_', '-')}",
            *([] if value is True else value if isinstance(value, list) else [value]),
        ]
    return " ".join(map(str, words))


def key_paths(document, prefix=""):
    """Such as `layers[].name`."""
    if isinstance(document, list):
        return {path for item in document for path in key_paths(item, f"{prefix}[]")}
    if isinstance(document, dict):
        paths = {f"{prefix}.{key}".lstrip("."): value for key, value in document.items()}
        return {found for path, value in paths.items() for found in (path, *key_paths(value, path))}
    return set()


def read(path):
    return json.loads(Path(path).read_text())


class Command:
    """Runs one command, and records the flags that it got and the JSON keys that it wrote."""

    def __init__(self, name):
        self.name, self.flags, self.keys = name, set(), set()

    def __call__(self, line, status=0):
        self.flags.update(line.split())
        return cli(self.name, line, status=status)

    def json(self, line, status=0):
        self(f"{line} --json result.json", status)
        return self.document("result.json")

    def document(self, path, prefix=""):
        self.keys |= key_paths(read(path), prefix)
        return read(path)

    def parses(self, line):
        """For a flag that the release parsed and then refused. A later one may give it a use."""
        self.flags.update(line.split())
        result = CliRunner().invoke(main, [self.name, *line.split()], catch_exceptions=False)
        assert "Usage:" not in result.output

    def loads_op_libraries(self, line):
        assert "missing.so" in self(f"{line} --op-library missing.so", status=2)


@pytest.fixture(scope="module")
def scheduler():
    distributed = pytest.importorskip("distributed")
    settings = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.CRITICAL, "protocol": "tcp"}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **settings) as cluster:
        yield cluster.scheduler_address


def classifier():
    """The output is a Concat, so that it has parts."""
    net = Net()
    x = net.op("Relu", net.conv(net.input(["N", 3, "H", "W"]), 3, 16, name="stem"))
    x = net.op("Flatten", net.op("GlobalMaxPool", net.conv(x, 16, 16, name="body", out="mixed")))
    logits = net.op("Gemm", x, net.weight(16, 8), net.weight(8), name="head")
    return net.model(net.op("Concat", logits, net.op("Neg", logits), axis=1, out="y"))


MODEL, DATA, UNSEEN = classifier(), normal(32, 3, 8, 8), normal(16, 3, 8, 8, seed=2)
JUDGING = "--eval-data e.npy --labels labels.npy"
MASKED = "t.onnx --data t.npz --output-mask mask"
GATES = "--min-sqnr 20 --min-agreement 50 --max-drop 50"


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "m.onnx")
    onnx.save(transformer(), "t.onnx")
    np.save("d.npy", DATA)
    np.save("e.npy", UNSEEN)
    np.save("labels.npy", run(MODEL, UNSEEN)[0].argmax(1))
    np.savez("t.npz", **sentences(32))
    Path("r.toml").write_text('version = 1\n\n[[override]]\nnodes = "body"\nquantize = false\n')
    Path("photos").mkdir()
    for index in range(4):
        Image.new("RGB", (12, 12), (255, 60 * index, 90)).save(f"photos/{index}.png")
    cli("quantize m.onnx --data d.npy --method max --remainder fp32 --weights pair -o q.onnx")
    cli("calibrate m.onnx --data d.npy -o m.stats")


def input_range(table_path):
    return 127 * scales(read(table_path))["x"]


def range_in(stats_path):
    cli(f"quantize m.onnx --stats {stats_path} --method max --remainder fp32 -o s.onnx")
    return input_range("s.scales.json")


def int8_layers(document):
    return {layer["name"] for layer in document["layers"] if layer["int8"]}


def is_report(path):
    return "<html" in Path(path).read_text().lower()


def use_quantize(command, running):
    summary = command.json(f"m.onnx --data d.npy {JUDGING} {GATES} {running} --html r.html")
    assert summary["comparison"]["accuracy"]["fp32"] == 100 and is_report("r.html")
    assert error_db(MODEL, onnx.load("m.int8.onnx"), UNSEEN) > 20 and Path("m.int8.recipe.toml").exists()
    for recipe, layers in INT8_LAYERS:
        assert int8_layers(command.json(f"m.onnx --data d.npy {flags(recipe)} --min-verdict bad -o o.onnx")) == layers
        applied = {key: value for key, value in recipe.items() if key != "global_scale"}  # its method is not used
        assert applied.items() <= command.document("o.scales.json", "table")["recipe"].items()
    summary = command.json(f"m.onnx {IMAGES} --method max --remainder fp32 --recipe r.toml --output o.onnx")
    assert (summary["calibration_samples"], int8_layers(summary)) == (3, {"stem"})
    assert input_range("o.scales.json") == pytest.approx(LARGEST_PIXEL)
    for source in ("--stats m.stats --method max --remainder fp32", "--scales q.scales.json --refresh-weight-scales"):
        command.json(f"m.onnx {source} -o o.onnx")
        assert input_range("o.scales.json") == pytest.approx(np.abs(DATA).max())
    command.json(MASKED)
    assert command.document("t.int8.scales.json", "table")["recipe"]["output_mask"] == "mask"
    command.loads_op_libraries("m.onnx --data d.npy")


def use_compare(command, running):
    result = command.json(f"m.onnx q.onnx {JUDGING} {GATES} --layers --provider CPU --html r.html")
    assert result["passed"] and result["accuracy"]["fp32"] == 100 and is_report("r.html")
    assert result["outputs"][0]["sqnr_db"] == pytest.approx(true_db(MODEL, onnx.load("q.onnx"), UNSEEN), abs=0.05)
    assert not command.json("m.onnx q.onnx --data e.npy --min-sqnr 90", status=1)["passed"]
    assert command.json(f"m.onnx q.onnx {IMAGES} --min-verdict bad")["samples"] == 3
    cli("quantize t.onnx --data t.npz --method max --remainder fp32 --min-verdict bad")
    feed = sentences(32)
    real = [run(onnx.load(path), feed)[0][feed["mask"] == 1] for path in ("t.onnx", "t.int8.onnx")]
    result = command.json("t.onnx t.int8.onnx --data t.npz --output-mask mask --min-verdict bad")
    assert result["outputs"][0]["sqnr_db"] == pytest.approx(spread_db(*real), abs=0.02)
    command.parses(f"m.onnx q.onnx --data e.npy {running}")
    command.loads_op_libraries("m.onnx q.onnx --data e.npy")


def use_check(command, _):
    assert command.json("q.onnx")["int8_layers"] == 2
    cli("quantize m.onnx --data d.npy --method max --target onnxruntime -o o.onnx")
    assert "type" in {finding["rule"] for finding in command.json("o.onnx --target tensorrt", status=1)["findings"]}
    pytest.importorskip("tensorrt_rtx")
    assert command.json("q.onnx --build --shape x:1x3x8x8")["built"]


def use_plan(command, _):
    for recipe, layers in INT8_LAYERS:
        assert int8_layers(command.json(f"m.onnx {flags(recipe)}")) == layers
    assert int8_layers(command.json("m.onnx --recipe r.toml --refresh-weight-scales")) == {"stem"}


def use_sensitivity(command, running):
    def ranked(result):
        return {name for layer in result["layers"] for name in layer["members"]}

    result = command.json(f"m.onnx --data d.npy --method max {JUDGING} --rank-by accuracy {running} --html r.html")
    assert result["rank_by"] == "accuracy" and is_report("r.html")
    together = result["together"]["outputs"][0]["sqnr_db"]
    assert together == pytest.approx(true_db(MODEL, onnx.load("q.onnx"), UNSEEN), abs=0.05)
    for recipe, layers in INT8_LAYERS:
        assert ranked(command.json(f"m.onnx --data d.npy {flags(recipe)}")) == layers
    assert ranked(command.json(f"m.onnx {IMAGES} --stats m.stats --method max --recipe r.toml")) == {"stem"}
    assert {"up", "down"} <= ranked(command.json(f"{MASKED} --method max"))
    command.parses("m.onnx --data d.npy --refresh-weight-scales")
    command.loads_op_libraries("m.onnx --data d.npy")


def use_calibrate(command, running):
    command(f"m.onnx --data d.npy --shard 2/4 {running} -o a.stats")
    assert range_in("a.stats") == pytest.approx(np.abs(DATA[1::4]).max())
    command(f"m.onnx {IMAGES} --output b.stats")
    assert range_in("b.stats") == pytest.approx(LARGEST_PIXEL)
    command("m.onnx --data d.npy --all-tensors -o c.stats")
    cli("quantize m.onnx --stats c.stats --method max --remainder fp32 --all-tensors")
    largest = np.abs(inner_values(MODEL, DATA, ["mixed"])["mixed"]).max()
    assert scales(read("m.int8.scales.json"))["mixed"] == pytest.approx(largest / 127, rel=1e-5)
    command.loads_op_libraries("m.onnx --data d.npy -o d.stats")


def use_merge(command, _):
    for index in (1, 2):
        cli(f"calibrate m.onnx --data d.npy --shard {index}/2 -o {index}.stats")
    for line in ("1.stats 2.stats -o a.stats", "2.stats 1.stats --output b.stats"):
        command(line)
        assert range_in(line.split()[-1]) == pytest.approx(np.abs(DATA).max())


def use_table(command, _):
    command("q.onnx -o t.json")
    scale = scales(command.document("t.json"))["x"]
    assert scale == pytest.approx(np.abs(DATA).max() / 127)
    for form, expected in (
        ("json", b'"onnxq-scales"'),
        ("csv", b"activation"),
        ("tensorrt-cache", f"x: {struct.pack('>f', scale).hex()}".encode()),
        ("ort-flatbuffer", f"{F32(127 * scale)}"[:5].encode()),
    ):
        command(f"q.scales.json --format {form} --output t.out")
        assert expected in Path("t.out").read_bytes()


def use_strip(command, _):
    for line in ("q.onnx -o a.onnx", "q.onnx --output b.onnx"):
        command(line)
        assert error_db(MODEL, onnx.load(line.split()[-1]), UNSEEN) > 100


def use_demo(command, _):
    command("--output demo")
    feed = dict(np.load("demo/evaluation.npz"))
    assert error_db(onnx.load("demo/digits.onnx"), onnx.load("demo/digits.int8.onnx"), feed) > 20
    assert "m.onnx" in command("-o m.onnx", status=2)


@pytest.mark.parametrize("name", RELEASED)
def test_a_command_keeps_its_flags_and_json_keys(name, files, scheduler):
    command = Command(name)
    globals()[f"use_{name}"](command, f"--provider CPU --scheduler {scheduler}")
    assert command("-h") == command("--help")
    assert set(RELEASED[name]["flags"]) - command.flags == set()
    assert set(RELEASED[name]["keys"]) - command.keys == set()


def test_the_version_flag():
    assert any(character.isdigit() for character in cli("--version"))


def test_a_program_written_against_the_release_runs(tmp_path, monkeypatch, capsys, scheduler):
    script = str(FIXTURES / "v1_script.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [script, scheduler])
    runpy.run_path(script, run_name="__main__")
    assert capsys.readouterr().out.endswith("done\n")
