"""Class labels, in the order of the samples that they belong to."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxq.data.batch import LABELS_KEY
from onnxq.data.stored_array import NUMPY_SUFFIXES, stored_arrays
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
        path = Path(source)
        origin = str(source)
        if path.suffix.lower() not in NUMPY_SUFFIXES:
            return _read_lines(path)
        if not path.is_file():
            raise Error(f"{path}: no such file; expected labels")
        with stored_arrays(path) as arrays:
            source = _labels_among(arrays, origin).whole()
    try:
        labels = np.asarray(_labels_among(source, origin) if isinstance(source, Mapping) else source)
    except (ValueError, TypeError) as cause:
        raise Error(f"{origin}: got {type(source).__name__} ({one_line(cause)}), expected an array") from cause
    _require_whole_numbers(labels, origin)
    return labels.astype(np.int64)


def class_indices(labels: Array, outputs: Sequence[Array], samples: int) -> Array:
    """All the labels, with one-hot rows turned into indices. `outputs` are the model's for a run of `samples` samples.

    Labels that fit an output as they are stay so, even if each row happens to hold a single 1.
    """
    if labels.ndim < 2 or labels.shape[-1] < 2 or not labels.size:
        return labels
    classes = labels.shape[-1]
    label_count = samples * labels[0].size
    index_sizes = {values.size for values in outputs if values.dtype.kind in "iu"}
    scores = [values for values in outputs if values.dtype.kind == "f" and values.ndim and values.size]

    score_rows = {values.size // values.shape[-1] for values in scores if values.shape[-1] > 1}
    fits_as_indices = label_count in index_sizes or label_count in score_rows
    if fits_as_indices:
        return labels
    fits_as_one_hot = label_count // classes in index_sizes or any(values.size == label_count for values in scores)
    if fits_as_one_hot and labels.min() == 0 and (labels.sum(-1) == 1).all():
        return labels.argmax(-1)
    return labels


def _require_whole_numbers(labels: Array, origin: str) -> None:
    if labels.dtype.kind not in "biuf" or not labels.ndim:
        raise Error(f"{origin}: got {labels.dtype} of shape {list(labels.shape)}, expected a class index per sample")
    if labels.dtype.kind != "f":
        return
    is_bad = ~np.isfinite(labels) | (labels != labels.round())
    if is_bad.any():
        sample = np.argwhere(is_bad)[0, 0]
        raise Error(
            f"{origin}, sample {sample}: got {labels[is_bad][0]:g}, expected a class index or a one-hot "
            "row. Of probabilities, give the argmax"
        )


def _labels_among(arrays: Mapping[str, Any], origin: str) -> Any:
    if LABELS_KEY in arrays:
        return arrays[LABELS_KEY]
    if len(arrays) != 1:
        raise Error(f"{origin}: got the arrays {quoted(arrays)}, expected one called {LABELS_KEY!r}. Save them so")
    return next(iter(arrays.values()))


def _read_lines(path: Path) -> Array:
    """What `numpy.savetxt` writes. `numpy.loadtxt` would not name the line of a mistake, as it skips comments."""
    text = read_text(path, "a .npy, an .npz, or text with one class index a line", _LARGEST_BYTES)
    rows: list[list[float]] = []
    for number, line in enumerate(text.split("\n"), 1):
        uncommented, _, _ = line.partition("#")
        words = uncommented.replace(",", " ").split()
        if not words:
            continue
        where = f"{path}, line {number}"
        if not all(_is_int64(word) for word in words):
            raise Error(f"{where}: got {line[:40]!r}, expected a class index such as 3, or a one-hot row")
        if rows and len(words) != len(rows[0]):
            raise Error(f"{where}: got {len(words)} numbers, expected {len(rows[0])} as before")
        rows.append([float(word) for word in words])
    labels = np.array(rows, np.int64)
    has_one_column = labels.ndim == 2 and labels.shape[1] == 1
    return labels[:, 0] if has_one_column else labels


def _is_int64(word: str) -> bool:
    """Whether a word is a whole number that int64 holds. `numpy.savetxt` writes 3 as 3.000e+00."""
    try:
        value = float(word)
    except ValueError:
        return False
    return value.is_integer() and abs(value) < 2**63
