"""Having TensorRT-RTX parse and build a model. It needs no GPU, and runs in a child process as it can crash."""

import importlib.util
import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from onnxq.errors import Error, one_line

Profile = Mapping[str, tuple[Sequence[int], Sequence[int]]]


def require_builder() -> None:
    """Refuse to go on without TensorRT-RTX."""
    if importlib.util.find_spec("tensorrt_rtx") is None:
        raise Error("--build needs TensorRT-RTX, which is not installed. Install onnxq with its extra `tensorrt`")


def build_failure(path: Path, shapes: Profile, values: Mapping[str, Sequence[int]]) -> str | None:
    """None if the model builds, else what TensorRT said.

    `shapes` has the least and greatest shape of each dynamic input, and `values` a sample of each small integer input,
    which TensorRT needs where one sets a shape.
    """
    child = Path(__file__).with_name("tensorrt_child.py")
    request = json.dumps({"path": str(path), "shapes": shapes, "values": values})
    run = subprocess.run([sys.executable, "-P", child], input=request.encode(), capture_output=True, check=False)
    if run.returncode == 0:
        return None
    said = one_line((run.stderr + run.stdout).decode(errors="replace"))
    return said if run.returncode == 1 else f"the builder crashed (status {run.returncode}): {said}"
