"""What onnxq asks of onnxruntime: no telemetry, and true FP32 on CUDA. No test here starts it with telemetry on."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import onnxruntime as ort
import pytest

import onnxq
from onnxq.runtime import ort_setup
from onnxq.telemetry import turn_off_telemetry
from tests.nets import mlp, normal

SWITCH = "ORT_DISABLE_TELEMETRY"
GUARDED_RUN = f"""
import os, sys

def guard(event, details):
    if event == "import" and details[0] == "onnxruntime" and os.environ.get("{SWITCH}") != "1":
        os._exit(99)

sys.addaudithook(guard)
"""
ENTRANCES = {
    "command": "from onnxq.cli import main; main('calibrate m.onnx --data d.npy -o m.stats'.split())",
    "worker": "import onnxq.runtime.cluster",
}


@pytest.mark.parametrize("entrance", ENTRANCES)
def test_telemetry_is_off_before_onnxruntime_loads(folder, entrance):
    (home := folder / "home").mkdir()
    settings = {name: value for name, value in os.environ.items() if name != SWITCH and not name.startswith("XDG_")}
    settings |= {"HOME": str(home), "PYTHONPATH": str(Path(onnxq.__file__).parent.parent)}
    subprocess.run([sys.executable, "-c", GUARDED_RUN + ENTRANCES[entrance]], env=settings, check=True)
    assert not list(home.iterdir())


@pytest.mark.parametrize(("given", "kept", "stops"), [("", "1", 1), ("0", "0", 0)])
def test_an_onnxruntime_that_came_first_is_told_unless_the_user_chose(monkeypatch, given, kept, stops):
    calls = []
    monkeypatch.setitem(sys.modules, "onnxruntime", SimpleNamespace(disable_telemetry_events=lambda: calls.append(1)))
    monkeypatch.setenv(SWITCH, given)
    turn_off_telemetry()
    assert (os.environ[SWITCH], len(calls)) == (kept, stops)


def test_cuda_gets_its_libraries_and_no_tf32(monkeypatch):
    cuda, steps = "CUDAExecutionProvider", []

    class OnTheCpu(ort.InferenceSession):
        def __init__(self, *arguments, providers, **options):
            steps.extend(one for one in providers if one[0] == cuda)
            super().__init__(*arguments, providers=["CPUExecutionProvider"], **options)

        def get_providers(self):
            return [cuda, "CPUExecutionProvider"]

    monkeypatch.setattr(ort, "InferenceSession", OnTheCpu)
    monkeypatch.setattr(ort, "get_available_providers", lambda: [cuda, "CPUExecutionProvider"])
    monkeypatch.setattr(ort, "preload_dlls", lambda: steps.append("libraries"))
    ort_setup._load_cuda_libraries.cache_clear()
    onnxq.calibrate(mlp(), normal(4, 32), provider="CUDA")
    assert steps[0] == "libraries"
    assert steps[1:] == [(cuda, {"use_tf32": "0"})] * max(len(steps) - 1, 1)
