"""Post-training quantization of ONNX models for TensorRT. The public API is exactly `__all__`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from onnxq.data.options import Data
from onnxq.errors import BudgetNotMet, Error
from onnxq.options.recipe import Recipe
from onnxq.telemetry import turn_off_telemetry

if TYPE_CHECKING:
    from onnxq.api.benching import bench
    from onnxq.api.calibrating import calibrate, merge
    from onnxq.api.checking import check
    from onnxq.api.comparing import compare
    from onnxq.api.extracting import strip, table
    from onnxq.api.quantizing import plan, quantize, sensitivity
    from onnxq.api.results import Quantized

__all__ = ["BudgetNotMet", "Data", "Error", "Quantized", "Recipe"]
__all__ += ["bench", "calibrate", "check", "compare", "merge", "plan", "quantize", "sensitivity", "strip", "table"]

turn_off_telemetry()  # here, as a command, a script and a cluster's worker all import this before onnxruntime

# Each loads on first use, so that `onnxq --help` imports neither onnxruntime nor scipy.
_HOMES = {
    "api.benching": ("bench",),
    "api.calibrating": ("calibrate", "merge"),
    "api.checking": ("check",),
    "api.comparing": ("compare",),
    "api.extracting": ("strip", "table"),
    "api.quantizing": ("plan", "quantize", "sensitivity"),
    "api.results": ("Quantized",),
}


def __getattr__(name: str) -> Any:
    if home := next((home for home, names in _HOMES.items() if name in names), None):
        return getattr(import_module(f"onnxq.{home}"), name)
    raise AttributeError(f"module 'onnxq' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
