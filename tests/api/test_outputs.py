"""No command replaces what it reads, and a write that fails or is stopped leaves nothing behind."""

import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxq
from tests.cli.test_cli import contents
from tests.helpers import cli
from tests.nets import fragile_chain, mlp, normal

MAX = "--method max"


@pytest.fixture
def inputs(folder):
    onnx.save(mlp(width=64), "m.onnx", save_as_external_data=True, location="m.onnx.data")
    Path("samples").mkdir()
    for index in range(4):
        np.save(f"samples/{index}.npy", normal(1, 64, seed=index))
    Path("feeds.py").write_text("import numpy\n\ndef some():\n    yield numpy.ones((1, 64), 'f')\n")
    Path("r.toml").write_text("method = 'max'\n")
    cli("quantize m.onnx --data samples -o q.onnx", MAX)
    os.link("m.onnx.data", "linked")
    return contents(folder)


@pytest.mark.parametrize(
    ("command", "victims"),
    [
        ("plan m.onnx --recipe r.toml --json", "m.onnx.data linked r.toml"),
        ("check q.onnx --json", "q.onnx.data"),
        ("compare m.onnx q.onnx --data samples --json", "m.onnx.data q.onnx.data samples/2.npy"),
        ("compare m.onnx q.onnx --data feeds.py:some --html", "feeds.py q.onnx.data"),
        ("sensitivity m.onnx --data samples --eval-data feeds.py:some --html", "m.onnx.data samples/0.npy feeds.py"),
        ("quantize m.onnx --data samples --json", "m.onnx.data samples/3.npy"),
        ("quantize m.onnx --data samples -o", "m.onnx.data"),
        ("calibrate m.onnx --data samples -o", "m.onnx.data samples/1.npy"),
        ("table q.onnx -o", "q.onnx.data"),
        ("strip q.onnx -o", "q.onnx.data"),
    ],
)
def test_no_output_replaces_a_file_that_is_read(folder, inputs, command, victims):
    for victim in victims.split():
        assert "it is an input of this run" in cli(command, victim, status=2)
        assert contents(folder) == inputs


def test_a_final_slash_means_a_folder(folder):
    cli("quantize m.onnx --data d.npy -o new/", MAX)
    assert sorted(path.name for path in Path("new").iterdir()) == ["m.int8.onnx", "m.int8.scales.json"]
    assert onnxq.quantize("m.onnx", "d.npy").save("other/").model == Path("other/m.int8.onnx")
    for command in ("plan m.onnx --json", "strip new/m.int8.onnx -o"):
        assert "got a folder, expected a file name" in cli(command, "third/", status=2)
    assert not Path("third").exists()


def test_long_names(folder):
    before = contents(folder)
    for name in ("x" * 250 + ".onnx", "x" * 300):
        assert "expected 255 at most" in cli("quantize m.onnx --data d.npy -o", name, status=2)
    assert "too long" in cli("quantize m.onnx --data", "x" * 300, status=2)
    assert contents(folder) == before
    cli("plan m.onnx --json", "x" * 255)
    assert Path("x" * 255).read_text().startswith("{")


def test_sigterm_while_writing(folder, monkeypatch):
    def stopped(file):
        file.write(b"half")
        signal.raise_signal(signal.SIGTERM)

    handler = signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr("onnxq.api.results.bytes_writer", lambda _: stopped)
    cli("quantize m.onnx --data d.npy -o a/b/q.onnx", MAX, status=143)
    assert sorted(path.name for path in folder.iterdir()) == ["d.npy", "m.onnx"]
    assert signal.getsignal(signal.SIGTERM) == handler


def test_a_full_temporary_folder(folder):
    def no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    command = [sys.executable, "-B", "-m", "onnxq", "quantize", "m.onnx", "--data", "d.npy"]
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=no_room, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "Set TMPDIR" in done.stderr


def test_no_recipe_stays_beside_a_model_that_it_does_not_describe(folder):
    onnx.save(fragile_chain(), "m.onnx")
    np.save("d.npy", normal(128, 32))
    recipe, command = Path("m.int8.recipe.toml"), f"quantize m.onnx --data d.npy {MAX}"
    cli(command, "--min-sqnr 22")
    written = recipe.read_text()
    assert "WARNING" not in cli(command, "--recipe", recipe)
    assert "does not rebuild this model" in cli(command, "--exclude layer0 --recipe", recipe)
    assert recipe.read_text() == written
    cli(command, status=1)
    assert not recipe.exists()
    recipe.write_text("# the user's own\n" + written)
    assert "does not rebuild this model" in cli(command, status=1)
    assert recipe.exists()
