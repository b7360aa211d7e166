"""The formats that a layer can run in. Each is a file, with its number formats, its placement and its limits."""

from collections.abc import Iterable

FORMATS = ("int8", "fp8", "int4", "fp16")
BLOCK_SIZES = (16, 32, 64, 128)
"""The block sizes that both TensorRT and onnxruntime have INT4 kernels for."""


def spelled(formats: Iterable[str]) -> str:
    """Formats as messages name them, such as "INT8 or INT4"."""
    return " or ".join(name.upper() for name in dict.fromkeys(formats)) or "INT8"
