"""Arguments that several public functions share."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onnxq.data.labels import read_labels
from onnxq.errors import Error
from onnxq.evaluation.criteria import Criteria, Metric
from onnxq.files import PathLike, read_text
from onnxq.formats.exports import parse_cache
from onnxq.formats.table import LARGEST_BYTES, Table, parse_table, table_of

OpLibraries = PathLike | Sequence[PathLike] | None


def criteria_of(labels: Any, output_mask: str | None, metric: Metric | None) -> Criteria:
    """The criteria that the API's keywords stand for, with the labels read."""
    if metric is not None and not callable(metric):
        raise Error(f"metric: got {type(metric).__name__}, expected a function of two lists of outputs")
    return Criteria(None if labels is None else read_labels(labels), output_mask, metric, paths_among(labels))


def paths_among(*arguments: Any) -> list[Path]:
    """The arguments that name a file."""
    return [Path(argument) for argument in arguments if isinstance(argument, str | os.PathLike)]


def read_scales(source: PathLike | dict[str, Any]) -> Table:
    """A scale table, as a file or as `Quantized.table`, or a TensorRT calibration cache."""
    if not isinstance(source, str | os.PathLike):
        return table_of(source, "the table")
    text = read_text(Path(source), "a scale table or a TensorRT calibration cache", LARGEST_BYTES)
    return (parse_table if text.lstrip()[:1] in ("{", "[") else parse_cache)(text, Path(source))
