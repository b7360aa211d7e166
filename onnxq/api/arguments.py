"""Arguments that several public functions share."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onnxq.data.labels import read_labels
from onnxq.errors import Error
from onnxq.evaluation.criteria import Criteria, Metric
from onnxq.evaluation.task_names import TASK_NAMES
from onnxq.evaluation.user_metric import load_metric, script_of, wanted_extras
from onnxq.files import PathLike, read_text
from onnxq.graph.ir import Model
from onnxq.graph.load import ModelSource, load
from onnxq.options.validation import require_choice
from onnxq.passes.prepare.trt_fp8 import with_standard_fp8
from onnxq.runtime.session import Runtime
from onnxq.runtime.support import find_types
from onnxq.storage.exports import is_flatbuffer, parse_cache, read_flatbuffer
from onnxq.storage.table import LARGEST_BYTES, Table, parse_table, table_of

OpLibraries = PathLike | Sequence[PathLike] | None


def open_model(source: ModelSource, label: str = "the model") -> Model:
    """The model that an argument stands for."""
    model = with_standard_fp8(load(source, label))
    find_types(model, Runtime())
    return model


def criteria_of(
    labels: Any,
    output_mask: str | None,
    metric: Metric | PathLike | None,
    task: str | None,
    judge_output: Sequence[str],
) -> Criteria:
    """The criteria that the API's keywords stand for, with the labels read and the metric loaded."""
    require_choice("task", task or "auto", TASK_NAMES)
    files = paths_among(labels)
    if isinstance(metric, str | os.PathLike):
        files, metric = [*files, script_of(metric)[0]], load_metric(metric)
    if metric is not None:
        if not callable(metric):
            raise Error(f"metric: got {type(metric).__name__}, expected a function of two lists of outputs")
        wanted_extras(metric)
    return Criteria(
        None if labels is None else read_labels(labels), output_mask, metric, files, task or "auto", judge_output
    )


def paths_among(*arguments: Any) -> list[Path]:
    """The arguments that name a file."""
    return [Path(argument) for argument in arguments if isinstance(argument, str | os.PathLike)]


def read_scales(source: PathLike | dict[str, Any]) -> Table:
    """A scale table, as a file or as `Quantized.table`, a TensorRT calibration cache, or onnxruntime's flatbuffer."""
    if not isinstance(source, str | os.PathLike):
        return table_of(source, "the table")
    if is_flatbuffer(Path(source)):
        return read_flatbuffer(Path(source))
    text = read_text(Path(source), "a scale table or a TensorRT calibration cache", LARGEST_BYTES)
    return (parse_table if text.lstrip()[:1] in ("{", "[") else parse_cache)(text, Path(source))
