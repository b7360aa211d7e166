"""Class labels, in the order of the samples that they belong to."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from onnxq.data.numpy_files import StoredArray
from onnxq.errors import Error
from onnxq.files import read_text
from onnxq.numerics.arrays import Array

_LARGEST_BYTES = 1 << 28


def read_labels(source: Any) -> Array:
    """Class indices, from a `.npy`, a text file with one on each line, or an array."""
    origin = "labels"
    if isinstance(source, str | os.PathLike):
        path, origin = Path(source), str(source)
        if path.suffix.lower() != ".npy":
            return _read_lines(path)
        if not path.is_file():
            raise Error(f"{path}: no such file; expected labels")
        with path.open("rb") as file:
            source = StoredArray(file, origin).whole()
    labels = np.asarray(source)
    if labels.dtype.kind not in "biuf" or not labels.ndim or (labels % 1).any():
        raise Error(f"{origin}: got {labels.dtype} of shape {list(labels.shape)}, expected a class index per sample")
    return labels.astype(np.int64)


def _read_lines(path: Path) -> Array:
    lines = read_text(path, "a .npy, or text with one class index a line", _LARGEST_BYTES).split("\n")
    labels = []
    for number, line in enumerate(lines, 1):
        try:
            labels += [np.int64(int(line))] if line.strip() else []
        except (ValueError, OverflowError):
            raise Error(f"{path}, line {number}: got {line[:40]!r}, expected a class index such as 3") from None
    return np.array(labels, np.int64)
