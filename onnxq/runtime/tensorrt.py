"""Having TensorRT-RTX parse and build a model. It needs no GPU, and runs in a child process as it can crash."""

import importlib.util
import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from onnxq.errors import Breakdown, Error, one_line, says_no_memory
from onnxq.runtime.tensorrt_child import REFUSED
from onnxq.storage.build_profile import BuildProfile

# The statuses of an exception in Python, and of the SIGKILL from a system that is out of memory.
_BREAKDOWN_STATUSES = (1, -9)


@dataclass(frozen=True)
class Build:
    """What TensorRT-RTX said of a model."""

    failure: str | None
    plan: str = ""
    """The part of its log that lists the kernels."""


def require_builder() -> None:
    """Refuse to go on without TensorRT-RTX."""
    if importlib.util.find_spec("tensorrt_rtx") is None:
        raise Error("--build needs TensorRT-RTX, which is not installed. Install onnxq with its extra `tensorrt`")


def build(path: Path, profile: BuildProfile, gpu: str) -> Build:
    """Build a model for one generation of GPUs, such as "sm89"."""
    request = {"shapes": profile.shapes, "values": profile.values, "gpu": gpu}
    plan, failure = run_builder("tensorrt_child.py", path, request, "TensorRT-RTX")
    return Build(failure, plan.decode())


def run_builder(script: str, path: Path, request: Mapping[str, object], title: str) -> tuple[bytes, str | None]:
    """Run one of this folder's child scripts on a model. Returns what it wrote, or why the model did not build."""
    source = Path(__file__).with_name(script).read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result")
        message = json.dumps({**request, "path": str(path.absolute()), "result": str(result)})
        # Run by its path, it would have this folder on its import path, where `tensorrt` is the wrong module.
        command = [sys.executable, "-c", source]
        run = subprocess.run(command, input=message.encode(), cwd=folder, capture_output=True, check=False)
        if run.returncode == 0:
            return result.read_bytes(), None
    log = (run.stderr + run.stdout).decode(errors="replace")
    return b"", _failure(run.returncode, log, title)


def _failure(status: int, log: str, title: str) -> str:
    """Why the model did not build. A failure that is not the model's is raised."""
    if says_no_memory(log) or "MemoryError" in log:
        raise MemoryError(f"in {title}: {one_line(log)}")
    if status in _BREAKDOWN_STATUSES:
        raise Breakdown(
            f"{title} could not run (status {status}): {one_line(log[-400:])}. "
            "Check that it is installed whole, and has enough memory"
        )
    # The parser first prints the node that it failed on, which would crowd out the reason.
    reason_start = max(log.find("ERROR: "), 0)
    reason = one_line(log[reason_start:])
    return reason if status == REFUSED else f"the builder crashed (status {status}): {reason}"
