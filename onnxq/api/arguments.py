"""Arguments that several public functions share."""

import os
from collections.abc import Sequence
from dataclasses import replace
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
from onnxq.options.recipe import Recipe
from onnxq.options.validation import names_of, require_choice
from onnxq.passes.prepare.trt_fp8 import with_standard_fp8
from onnxq.runtime.ort_backends import Runtime
from onnxq.runtime.support import find_types
from onnxq.storage.exports import is_flatbuffer, parse_cache, read_flatbuffer
from onnxq.storage.table import LARGEST_BYTES, Table, parse_table, table_of

OpLibraries = PathLike | Sequence[PathLike] | None


def open_model(source: ModelSource, label: str = "the model") -> Model:
    """The model that an argument stands for."""
    model = with_standard_fp8(load(source, label))
    find_types(model, Runtime())
    return model


def recipe_of(
    recipe: Recipe | None, output_mask: str | None = None, judge_output: str | Sequence[str] | None = None
) -> Recipe:
    """The recipe that was given, or an empty one. The two options that are also keywords of the API win over it."""
    if not isinstance(recipe, Recipe | None):
        raise Error(f"recipe: got {type(recipe).__name__}, expected an onnxq.Recipe")
    recipe = recipe or Recipe()
    keywords: dict[str, Any] = {"output_mask": output_mask, "judge_output": judge_output}
    given = {option: value for option, value in keywords.items() if value}
    return replace(recipe, **given) if given else recipe


def criteria_of(
    labels: Any,
    output_mask: str | None,
    metric: Metric | PathLike | None,
    task: str | None,
    judge_output: str | Sequence[str] | None,
) -> Criteria:
    """The criteria that the API's keywords stand for, with the labels read and the metric loaded."""
    task = task or "auto"
    require_choice("task", task, TASK_NAMES)
    files = paths_among(labels)
    if isinstance(metric, str | os.PathLike):
        script, _ = script_of(metric)
        files.append(script)
        metric = load_metric(metric)
    if metric is not None:
        if not callable(metric):
            raise Error(f"metric: got {type(metric).__name__}, expected a function of two lists of outputs")
        wanted_extras(metric)  # it refuses a function with the wrong parameters
    return Criteria(
        labels=None if labels is None else read_labels(labels),
        output_mask=output_mask,
        metric=metric,
        label_files=files,
        task=task,
        judged_outputs=names_of("judge_output", judge_output),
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
    if text.lstrip().startswith(("{", "[")):
        return parse_table(text, Path(source))
    return parse_cache(text, Path(source))
