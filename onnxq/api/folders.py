"""A folder as the argument for a model, and the result of quantizing one."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxq.api.arguments import open_model
from onnxq.api.results import Quantized
from onnxq.errors import Error
from onnxq.files import PathLike, Writer, beside, bytes_writer, file_path, json_writer, text_writer
from onnxq.graph.decoders import merged
from onnxq.graph.load import ModelSource, model_files
from onnxq.graph.save import model_writers
from onnxq.model_folder.layout import FolderLayout, layout_like, source_layout
from onnxq.model_folder.saving import Companions, require_place, write_folder
from onnxq.options.settings import options_json
from onnxq.options.toml import recipe_text
from onnxq.pipeline.folder_files import WrittenModel
from onnxq.pipeline.folder_models import FolderModels
from onnxq.pipeline.folder_quantize import FolderOutcome
from onnxq.results.summary import SavedFiles
from onnxq.storage.table import table_bytes
from onnxq.targets import target_named


class QuantizedFolder(Quantized):
    """What `quantize` returns for a folder. `model` and `table` are those of its one model, or of its decoder."""

    def __init__(self, outcome: FolderOutcome, layout: FolderLayout, files_read: Sequence[Path]) -> None:
        super().__init__(outcome.main, files_read)
        self._layout = layout
        self._written = outcome.models
        self._title = layout.root.resolve().name
        self.tables: dict[str, dict[str, Any]] = {name: one.table.to_json() for name, one in outcome.models.items()}
        """The scale table of each model, by its path inside the folder."""

    def save(self, path: PathLike, *, json: PathLike | None = None, html: PathLike | None = None) -> SavedFiles:
        """Write the whole folder, with the source's file names, and any reports. It appears whole or not at all."""
        output = Path(path)
        root = self._layout.root
        reports = {}
        if json is not None:
            reports[file_path(json)] = json_writer(self.summary.to_json())
        if html is not None:
            reports[file_path(html)] = text_writer(self.to_html())
        require_place(output, root, reports, self.files_read)

        sources = {name: model_files(root / name) for name in self._written}
        source_files = [file for files in sources.values() for file in files]
        sidecar_names = [file.name for files in sources.values() for file in files[1:]]
        keeps_names = len(set(sidecar_names)) == len(sidecar_names)  # two results cannot share one sidecar
        models: dict[Path, Writer] = {}
        tables: dict[Path, Writer] = {}
        for name, written in self._written.items():
            model = replace(written.model, files=sources[name])
            models |= model_writers(model, Path(name), keeps_sidecar_name=keeps_names)
            tables |= _writers_beside(Path(name), written)
        companions = Companions.of(self._layout, source_files, self.files_read)
        write_folder(output, companions.writers(root) | models | tables, reports)

        target = target_named(self.summary.target)
        usage = [line for name, one in self._written.items() for line in target.usage(output / name, one.model)]
        return SavedFiles(
            output,
            [*(output / name for name in self._written), *reports],
            size=sum((output / name).stat().st_size for name in models),
            source_size=sum(file.stat().st_size for file in set(source_files)),
            usage=[*companions.notes(), *dict.fromkeys(usage)],
            warnings=[],
        )


def _writers_beside(name: Path, written: WrittenModel) -> dict[Path, Writer]:
    writers = {beside(name, ".scales.json"): bytes_writer(table_bytes(written.table.to_json()))}
    if written.recipe is not None:
        writers[beside(name, ".recipe.toml")] = text_writer(recipe_text(options_json(written.recipe)))
    return writers


def is_folder(source: ModelSource) -> bool:
    """Whether the argument for a model names a folder."""
    return isinstance(source, str | os.PathLike) and os.path.isdir(source)  # noqa: PTH112


def open_folder(source: ModelSource) -> FolderModels | None:
    """The float models in a folder, or None if the argument is no folder."""
    return _loaded(source_layout(Path(str(source)))) if is_folder(source) else None


def open_pair(fp32: ModelSource, quantized: ModelSource) -> tuple[FolderModels | None, FolderModels | None]:
    """The folders among the two arguments of `compare` and `bench`. An encoder and a decoder need their like."""
    first = open_folder(fp32)
    second = None
    if is_folder(quantized):
        second = _loaded(layout_like(Path(str(quantized)), first.layout if first else None))
    have_encoders = {folder is not None and folder.encoder is not None for folder in (first, second)}
    if len(have_encoders) > 1:
        raise Error("got an encoder and a decoder on one side and one model on the other, expected two such folders")
    return first, second


def judging_flags(task: str | None, labels: Any, metric: Any, output_mask: Any, judge_output: Any) -> dict[str, object]:
    """The options that say how one model's outputs are judged, by their flags."""
    return {
        f"--task {task}": task not in (None, "auto", "generate"),
        "--labels": labels,
        "--metric": metric,
        "--output-mask": output_mask,
        "--judge-output": judge_output,
    }


def refuse_for_two_models(given: Mapping[str, object]) -> None:
    """Refuse those of the options, by their flags, that were given. Only one model can take them."""
    for flag, value in given.items():
        is_empty = isinstance(value, list | tuple) and not value
        if value is not None and value is not False and not is_empty:
            raise Error(
                f"{flag} is about one model, and the folder holds an encoder and a decoder. Drop it, or give one of "
                "their files as the model, with arrays as the data"
            )


def _loaded(layout: FolderLayout) -> FolderModels:
    encoder = None if layout.encoder is None else open_model(layout.encoder.path)
    forms = layout.main
    if "merged" in forms or len(forms) == 1:
        main = open_model(layout.preferred.path)
    else:
        main = merged(open_model(forms["first step"].path), open_model(forms["later steps"].path))
    return FolderModels(layout, encoder, main)
