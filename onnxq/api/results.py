"""The API's results that can also save themselves or make their HTML report."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
from typing_extensions import Self

from onnxq.errors import Error
from onnxq.files import (
    PathLike,
    beside,
    bytes_writer,
    file_path,
    is_among,
    json_writer,
    require_writable,
    text_writer,
    write_together,
)
from onnxq.graph.save import model_writers
from onnxq.graph.to_proto import to_proto
from onnxq.options.recipe import Recipe, given_options, lists_every_option
from onnxq.options.settings import Settings, options_json
from onnxq.options.toml import is_as_written, recipe_text
from onnxq.pipeline.quantize import Outcome
from onnxq.report.html import quantization_page
from onnxq.report.summary import summary_text
from onnxq.results.comparison import Comparison
from onnxq.results.printed import Printed
from onnxq.results.sensitivity import Sensitivity
from onnxq.results.summary import SavedFiles, Summary
from onnxq.storage.table import table_bytes
from onnxq.targets import target_named


class Quantized(Printed):
    """A quantized model with its scale table and summary, as `quantize` returns it."""

    def __init__(self, outcome: Outcome, files_read: Sequence[Path]) -> None:
        self._details = outcome.details
        self._model = outcome.model
        self._title = outcome.model.name
        self.files_read = list(files_read)
        """The files that `save` neither replaces nor removes."""
        self.table: dict[str, Any] = outcome.table.to_json()
        """The scale table, as its JSON file holds it."""
        self.summary: Summary = outcome.summary
        self.recipe = outcome.recipe
        """After a budget or `tune`: the recipe that gives the same model with no search."""

    @property
    def passed(self) -> bool:
        """Whether the verdict reaches `min_verdict`."""
        return self.summary.passed

    @cached_property
    def model(self) -> onnx.ModelProto:
        """The model, as a copy: changes to it do not reach `save`."""
        return to_proto(self._model)

    def __str__(self) -> str:
        return summary_text(self.summary)

    def to_html(self, path: PathLike | None = None) -> str:
        """The report. With `path`, it is also written there."""
        page = quantization_page(self._title, self.summary, self._details())
        return _written(page, path, self.files_read)

    def save(self, path: PathLike, *, json: PathLike | None = None, html: PathLike | None = None) -> SavedFiles:
        """Write the model with its scale table, a budget's recipe and any reports. They appear whole or not at all."""
        summary = self.summary
        default_name = beside(Path(self._model.name), f".{summary.format}.onnx").name
        path = file_path(path, default_name)
        recipe_path = beside(path, ".recipe.toml")
        model_files = model_writers(self._model, path)
        others = [(beside(path, ".scales.json"), bytes_writer(table_bytes(self.table)))]
        if self.recipe is not None:
            others.append((recipe_path, text_writer(recipe_text(options_json(self.recipe)))))
        if json is not None:
            others.append((Path(json), json_writer(summary.to_json())))
        if html is not None:
            others.append((Path(html), text_writer(self.to_html())))
        written = [*model_files, *(other for other, _ in others)]
        require_writable(written, self.files_read)
        write_together(model_files | dict(others))
        warnings = [] if recipe_path in written else self._remove_outdated_recipe(recipe_path)
        return SavedFiles(
            path,
            [file for file in written if file != path],
            size=sum(file.stat().st_size for file in model_files),
            source_size=sum(file.stat().st_size for file in self._model.files),
            usage=target_named(summary.target).usage(path, self._model),
            warnings=warnings,
        )

    def _remove_outdated_recipe(self, path: Path) -> list[str]:
        """Remove the recipe of an earlier model of this name. One that the user wrote or gave stays, with a warning."""
        if not path.is_file() or self._is_rebuilt_by(path):
            return []
        if is_among(path, self.files_read) or not is_as_written(path):
            return [f"{path} alone does not rebuild this model"]
        path.unlink()
        return []

    def _is_rebuilt_by(self, recipe_path: Path) -> bool:
        try:
            recipe = Recipe.load(recipe_path)
        except Error:
            return False
        return lists_every_option(recipe) and Settings(**given_options(recipe)).to_json() == self.table["recipe"]


class _Reported:
    """What lets a result make its HTML report. It adds no field, so the result still compares and copies as data."""

    _page: Callable[[Any], str] | None = None
    _files_read: Sequence[Path] = ()

    @classmethod
    def of(cls, result: Any, page: Callable[[Any], str], files_read: Sequence[Path]) -> Self:
        reported = cls(**vars(result))
        vars(reported).update(_page=page, _files_read=files_read)
        return reported

    def __getstate__(self) -> dict[str, Any]:
        """Only the figures are pickled, as the report's details hold whole models."""
        return {key: value for key, value in vars(self).items() if not key.startswith("_")}

    def to_html(self, path: PathLike | None = None) -> str:
        """The report. With `path`, it is also written there."""
        if self._page is None:
            raise Error("got a copy of a result, expected the one that onnxq returned: only that has the models")
        return _written(self._page(self), path, self._files_read)


class ComparisonResult(_Reported, Comparison):
    """What `compare` returns."""


class SensitivityResult(_Reported, Sensitivity):
    """What `sensitivity` returns."""


def _written(page: str, path: PathLike | None, files_read: Sequence[Path]) -> str:
    if path is not None:
        require_writable([file_path(path)], files_read)
        write_together({Path(path): text_writer(page)})
    return page
