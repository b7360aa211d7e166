"""The command as a user meets it, and the files that it reads and writes."""

import errno
import json
import pkgutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxq
from onnxq.cli import main
from tests.helpers import cli, error_db, quantize, run, spread_db
from tests.nets import cnn, fragile_chain, mlp, normal, oddly_named


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_demo(folder):
    output = cli("demo -o demo")
    assert "INT8: 5 of 6 weighted layers" in output
    feed, labels = dict(np.load("demo/evaluation.npz")), np.loadtxt("demo/labels.txt")
    result = onnxq.compare("demo/digits.onnx", "demo/digits.int8.onnx", feed, labels=labels, max_drop=1)
    assert result.passed
    assert result.accuracy.quantized > 95
    assert error_db("demo/digits.onnx", "demo/digits.int8.onnx", feed) > 30


def test_the_short_summary_has_the_result_and_leaves_details_to_verbose(folder):
    command = "quantize m.onnx --data d.npy --eval-data d.npy --task raw --exclude head"
    brief, verbose = cli(command), cli(f"{command} --verbose")
    assert len(brief.splitlines()) <= 15
    said = float(brief.removeprefix("SQNR: ").split()[0])
    fp32, int8 = (run(onnx.load(path), {"x": np.load("d.npy")})[0] for path in ("m.onnx", "m.int8.onnx"))
    assert said == pytest.approx(spread_db(fp32, int8), abs=0.5)
    for part in ("Verdict: ", "Next: ", "INT8: 3 of 4 weighted layers", "Wrote m.int8.onnx", "trtexec --onnx"):
        assert part in brief and part in verbose
    for part in ("Float: excluded: head", "Refined, in dB", "Inputs: x from", "largest error"):
        assert part not in brief and part in verbose


def test_the_summary(folder):
    output = cli("quantize m.onnx --data d.npy --method max --exclude head --json s.json --verbose")
    convolutions = 64 * 9 * 16 * (3 + 16 + 16)
    assert json.loads(Path("s.json").read_text())["int8_share"] == pytest.approx(
        100 * convolutions / (convolutions + 256)
    )
    for part in (
        "3 of 4 weighted layers",
        "Float: excluded: head",
        "Calibrated on 32",
        "8 samples that also calibrated",
    ):
        assert part in output
    assert output.splitlines()[-1].startswith("trtexec --onnx=m.int8.onnx")
    assert "--maxShapes=x:1x3x8x8" in output
    assert "WARNING" not in output
    assert Path("m.int8.onnx").read_bytes() == onnx.load("m.int8.onnx").SerializeToString()


def test_a_far_result_gets_a_warning(folder):
    onnx.save(fragile_chain(), "m.onnx")
    np.save("d.npy", normal(64, 32))
    assert "FAR FROM FP32" in cli("quantize m.onnx --data d.npy --method max", status=1)


def test_names_cannot_steer_the_terminal(folder):
    onnx.save(oddly_named(), "m.onnx")
    output = cli("plan m.onnx")
    assert "输入\\x1b[2J" in output
    assert "[red]" in output


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (cnn().SerializeToString()[:5000], "a truncated or damaged file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
        (b"PK\x03\x04" + bytes(99), "PyTorch"),
        (b"", "an empty file"),
        (b"hello", "expected an ONNX model"),
    ],
    ids=["truncated", "pointer", "checkpoint", "empty", "text"],
)
def test_a_file_that_is_no_model(folder, content, message):
    Path("m.onnx").write_bytes(content)
    before = contents(folder)
    said = cli("quantize m.onnx --data d.npy", status=2)
    assert message in said
    assert said.count("\n") == 1
    assert contents(folder) == before


@pytest.mark.parametrize("option", ["-o m.onnx", "-o link.onnx", "--json d.npy", "--html m.int8.onnx"])
def test_no_output_replaces_an_input_or_another(folder, option):
    Path("link.onnx").symlink_to("m.onnx")
    before = contents(folder)
    assert "cannot write" in cli("quantize m.onnx --data d.npy", option, status=2)
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("failure", "status"), [(OSError(errno.ENOSPC, "No space left"), 2), (KeyboardInterrupt(), 130)]
)
def test_a_failed_write_keeps_the_earlier_output(folder, monkeypatch, failure, status):
    def failing(file):
        file.write(b"half")
        raise failure

    cli("quantize m.onnx --data d.npy --method max")
    before = contents(folder)
    monkeypatch.setattr("onnxq.api.results.bytes_writer", lambda _: failing)
    cli("quantize m.onnx --data d.npy --method kl", status=status)
    assert contents(folder) == before


def test_external_data(folder):
    model, data = mlp(width=64), normal(32, 64)
    Path("source").mkdir()
    onnx.save(mlp(width=64), "source/m.onnx", save_as_external_data=True, location="weights")
    before, result = contents(folder / "source"), quantize("source/m.onnx", data)
    result.save("out/q.onnx")
    first = contents(folder / "out")
    result.save("out/q.onnx")
    assert contents(folder / "out") == first
    assert sorted(path.name for path in first) == ["q.onnx", "q.onnx.data", "q.scales.json"]
    assert contents(folder / "source") == before
    assert error_db(model, "out/q.onnx", data) > 30

    Path("source/weights").rename("weights")
    assert "sidecar source/weights: No such file" in cli("plan source/m.onnx", status=2)
    escaping = onnx.load("source/m.onnx", load_external_data=False)
    escaping.graph.initializer[0].external_data[0].value = "../weights"
    Path("source/m.onnx").write_bytes(escaping.SerializeToString())
    assert "expected one inside the model's folder" in cli("plan source/m.onnx", status=2)


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "onnxq", "quantize", "--help"]
    imported = {
        line.split()[-1]
        for line in subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    }
    assert "click" in imported
    assert not imported & {"onnxruntime", "scipy", "onnx", "torch"}


def test_every_command_but_the_demo_has_its_function():
    assert {name for name in onnxq.__all__ if name.islower()} == set(main.commands) - {"demo"}
    assert not {module.name for module in pkgutil.iter_modules(onnxq.__path__)} & set(onnxq.__all__)
    assert all(callable(getattr(onnxq, name)) for name in onnxq.__all__)
