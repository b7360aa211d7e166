"""Class labels, in the order of the samples that they belong to."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxq.data import numpy_files
from onnxq.data.numpy_files import LABELS_KEY
from onnxq.errors import Error, one_line, quoted
from onnxq.files import read_text
from onnxq.numerics.arrays import Array

_LARGEST_BYTES = 1 << 28


def read_labels(source: Any) -> Array:
    """The labels in a `.npy`, an `.npz`, a text file with a line for each sample, an array or a dict, as integers.

    One-hot rows stay as they are, as only the model's outputs tell them from a 0 or 1 for each token or pixel.
    """
    origin = "labels"
    if isinstance(source, str | os.PathLike):
        path, origin = Path(source), str(source)
        if path.suffix.lower() not in numpy_files.SUFFIXES:
            return _read_lines(path)
        if not path.is_file():
            raise Error(f"{path}: no such file; expected labels")
        with numpy_files.stored_arrays(path) as arrays:
            source = _labels_among(arrays, origin).whole()
    try:
        labels = np.asarray(_labels_among(source, origin) if isinstance(source, Mapping) else source)
    except (ValueError, TypeError) as cause:
        raise Error(f"{origin}: got {type(source).__name__} ({one_line(cause)}), expected an array") from cause
    if labels.dtype.kind not in "biuf" or not labels.ndim:
        raise Error(f"{origin}: got {labels.dtype} of shape {list(labels.shape)}, expected a class index per sample")
    if labels.dtype.kind == "f" and (bad := ~np.isfinite(labels) | (labels != labels.round())).any():
        raise Error(
            f"{origin}, sample {np.nonzero(bad)[0][0]}: got {labels[bad][0]:g}, expected a class index or a one-hot "
            "row. Of probabilities, give the argmax"
        )
    return labels.astype(np.int64)


def class_indices(labels: Array, outputs: Sequence[Array], samples: int) -> Array:
    """All the labels, with one-hot rows turned into indices. `outputs` are the model's for a run of `samples` samples.

    Labels that fit an output as they are stay so, even if each row happens to hold a single 1.
    """
    if labels.ndim < 2 or labels.shape[-1] < 2 or not labels.size:
        return labels
    size, classes = samples * labels[0].size, labels.shape[-1]
    indices = {values.size for values in outputs if values.dtype.kind in "iu"}
    scores = [values for values in outputs if values.dtype.kind == "f" and values.ndim and values.size]
    if size in indices or any(values.size > size == values.size // values.shape[-1] for values in scores):
        return labels
    fits = size // classes in indices or any(values.size == size for values in scores)
    is_one_hot = fits and labels.min() == 0 and (labels.sum(-1) == 1).all()
    return labels.argmax(-1) if is_one_hot else labels


def _labels_among(arrays: Mapping[str, Any], origin: str) -> Any:
    if LABELS_KEY not in arrays and len(arrays) != 1:
        raise Error(f"{origin}: got the arrays {quoted(arrays)}, expected one called {LABELS_KEY!r}. Save them so")
    return arrays[LABELS_KEY if LABELS_KEY in arrays else next(iter(arrays))]


def _read_lines(path: Path) -> Array:
    """What `numpy.savetxt` writes. `numpy.loadtxt` would not name the line of a mistake, as it skips comments."""
    lines = read_text(path, "a .npy, an .npz, or text with one class index a line", _LARGEST_BYTES).split("\n")
    rows: list[list[float]] = []
    for number, line in enumerate(lines, 1):
        if words := line.partition("#")[0].replace(",", " ").split():
            try:
                rows.append([float(word) for word in words])
                if not all(value.is_integer() and abs(value) < 2**63 for value in rows[-1]):
                    raise ValueError
            except ValueError:
                raise Error(
                    f"{path}, line {number}: got {line[:40]!r}, expected a class index such as 3, or a one-hot row"
                ) from None
            if len(words) != len(rows[0]):
                raise Error(f"{path}, line {number}: got {len(words)} numbers, expected {len(rows[0])} as before")
    labels = np.array(rows, np.int64)
    return labels[:, 0] if labels.shape[1:] == (1,) else labels
