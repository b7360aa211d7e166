"""The API's results that can also save themselves or make their HTML report."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx

from onnxq.files import PathLike, beside, bytes_writer, json_writer, require_writable, text_writer, write_together
from onnxq.formats.table import table_bytes
from onnxq.graph.save import model_writers
from onnxq.graph.to_proto import to_proto
from onnxq.pipeline.jobs import Outcome
from onnxq.recipe import recipe_json
from onnxq.recipe.toml import recipe_text
from onnxq.report.html import quantization_page, sensitivity_page
from onnxq.results.details import ReportDetails
from onnxq.results.sensitivity import Sensitivity
from onnxq.results.summary import SavedFiles, Summary
from onnxq.targets import target_named


class Quantized:
    """A quantized model with its scale table and summary, as `quantize` returns it."""

    def __init__(self, outcome: Outcome, files_read: Sequence[Path]) -> None:
        self._outcome, self._model, self._files_read = outcome, outcome.finished.model, files_read
        self.table: dict[str, Any] = outcome.finished.table.to_json()
        """The scale table, as its JSON file holds it."""
        self.summary: Summary = outcome.summary
        self.recipe = outcome.budget_recipe
        """After a budget: the recipe that gives the same model with no search."""

    @cached_property
    def model(self) -> onnx.ModelProto:
        """The model, as a copy: changes to it do not reach `save`."""
        return to_proto(self._model)

    def to_html(self) -> str:
        return quantization_page(self._model.name, self.summary, self._outcome.details())

    def save(self, path: PathLike, *, json: PathLike | None = None, html: PathLike | None = None) -> SavedFiles:
        """Write the model with its scale table, a budget's recipe and any reports. They appear whole or not at all."""
        path, summary = Path(path), self.summary
        weights = model_writers(self._model, path)
        others = [(beside(path, ".scales.json"), bytes_writer(table_bytes(self.table)))]
        if self.recipe is not None:
            others.append((beside(path, ".recipe.toml"), text_writer(recipe_text(recipe_json(self.recipe)))))
        others += [] if json is None else [(Path(json), json_writer(summary.to_json()))]
        others += [] if html is None else [(Path(html), text_writer(self.to_html()))]
        written = [*weights, *(other for other, _ in others)]
        require_writable(written, self._files_read)
        write_together(weights | dict(others))
        size, source_size = (sum(file.stat().st_size for file in files) for files in (weights, self._model.files))
        usage = target_named(summary.target).usage(path, summary.opset, summary.dynamic_shapes)
        return SavedFiles(path, [file for file in written if file != path], size, source_size, usage)


class SensitivityResult(Sensitivity):
    """A ranking that can also make its HTML report, as `sensitivity` returns it."""

    _name, _details = "the model", staticmethod(ReportDetails)

    @classmethod
    def of(cls, ranking: Sensitivity, name: str, details: Callable[[], ReportDetails]) -> "SensitivityResult":
        result = cls(**vars(ranking))
        vars(result).update(_name=name, _details=details)
        return result

    def __getstate__(self) -> dict[str, Any]:
        """Only the figures are pickled, as the report's details hold the whole model."""
        return {key: value for key, value in vars(self).items() if key != "_details"}

    def to_html(self) -> str:
        return sensitivity_page(self._name, self, self._details())
