"""The runtimes that a quantized model can be written for. Each has its rules in a file of the same name."""

from importlib import import_module
from typing import TYPE_CHECKING

from onnxq.errors import Error, quoted

if TYPE_CHECKING:
    from onnxq.targets.base import Target

TARGETS = ("tensorrt", "tensorrt8", "onnxruntime")
GPUS = ("sm75", "sm80", "sm86", "sm89", "sm120")
"""The generations that TensorRT-RTX can plan for."""
DEFAULT_GPU = "sm89"


def target_named(name: str) -> "Target":
    """A target's rules. They load on first use, so that `onnxq --help` need not import onnx."""
    if name not in TARGETS:
        raise Error(f"target: got {name!r}, expected one of {quoted(TARGETS)}")
    return import_module(f"onnxq.targets.{name}").TARGET
