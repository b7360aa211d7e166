"""What is no fault of the input ends in one message and status 3, with nothing written."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxq
from tests.helpers import cli
from tests.nets import Net, normal

QUANTIZE = "quantize m.onnx --method max -o out/q.onnx --data"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only there is a command supervised")


def start(script, limit=None):
    """The command as a program, on the data of a script that runs this line first."""
    Path("data.py").write_text(f"import ctypes, os, time\ndef load_data():\n    {script}\n    yield from ()\n")
    limiting = f"ulimit -d {limit >> 10} && " if limit else ""
    command = f'{limiting}exec "{sys.executable}" -m onnxq {QUANTIZE} data.py'
    settings = {"PYTHONPATH": str(Path(onnxq.__file__).parent.parent), "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.Popen(command, shell=True, env=os.environ | settings, stderr=subprocess.PIPE, text=True)


def test_a_bug(folder, monkeypatch):
    monkeypatch.setattr("onnxq.api.calibrating.gather_stats", lambda *_: [][0])
    message = cli("calibrate m.onnx --data d.npy -o m.stats", status=3)
    assert message.startswith("Error: onnxq itself failed, with IndexError at api/calibrating.py:")
    assert message.count("\n") == 1
    assert not Path("m.stats").exists()


def test_an_allocation_that_fails_in_onnxruntime_is_not_blamed_on_the_model(folder):
    net = Net()
    x = net.dense(net.input(["N", 32]))
    huge = net.op("Expand", net.op("ReduceMax", x), [1 << 24, 1 << 24])
    onnx.save(net.model(net.op("Add", x, net.op("ReduceMean", huge))), "m.onnx")
    np.save("d.npy", normal(8, 32))
    assert cli(QUANTIZE, "d.npy", status=3).startswith("Error: memory ran out")
    assert not Path("out").exists()
    with pytest.raises(MemoryError):
        onnxq.quantize("m.onnx", "d.npy")


def test_an_allocation_that_fails_in_numpy_is_not_blamed_on_the_script(folder):
    Path("data.py").write_text("import numpy\ndef load_data():\n    yield numpy.ones(1 << 58)\n")
    assert cli(QUANTIZE, "data.py", status=3).startswith("Error: memory ran out (Unable to allocate")


@on_linux
@pytest.mark.parametrize(
    ("script", "limit", "words"),
    [
        ("os.kill(os.getpid(), 9)", None, "was killed by SIGKILL"),
        ("ctypes.CDLL(None).exit(1)", None, "was ended by a library"),
        ("bytes(1 << 30)", 128 << 20, "memory ran out"),
    ],
)
def test_a_process_that_cannot_go_on(folder, script, limit, words):
    process = start(script, limit)
    message = process.communicate(timeout=60)[1]
    assert (process.returncode, message.count("\n"), words in message) == (3, 1, True)
    assert not Path("out").exists()


@on_linux
def test_a_signal_reaches_the_supervised_command(folder):
    process = start("open('started', 'w').close(); time.sleep(60)")
    while not Path("started").exists() and process.poll() is None:
        time.sleep(0.05)
    process.send_signal(signal.SIGTERM)
    assert process.communicate(timeout=30)[1] == "Interrupted. Nothing was written.\n"
    assert process.returncode == 143
