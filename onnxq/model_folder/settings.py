"""The settings that a model's folder brings: its tokenizer, its preprocessor, and how it generates.

They are only read as data. No code in the folder is run, and no path in them may lead outside it.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnxq.data.dims import parse_dims
from onnxq.data.file_kinds import AUDIO_SUFFIXES, IMAGE_SUFFIXES, holds_text
from onnxq.data.folders import Folder
from onnxq.data.options import Data
from onnxq.errors import Error
from onnxq.files import read_json_object
from onnxq.graph.ir import Model
from onnxq.graph.state import cache_inputs

HUB_SUBFOLDER = "onnx"
_GENAI = "genai_config.json"
_TOKENIZER = "tokenizer.json"
_PREPROCESSOR = "preprocessor_config.json"
DATA_SETTINGS = (_TOKENIZER, _PREPROCESSOR)


@dataclass(frozen=True)
class FolderSettings:
    """The files of settings at the top of one folder, or else beside its models."""

    root: Path

    @property
    def tokenizer(self) -> Path | None:
        return self._existing(_TOKENIZER)

    def generation(self) -> dict[str, Any]:
        """What transformers generates by: generation_config.json, and else config.json."""
        given = {key: value for key, value in self._read("generation_config.json").items() if value is not None}
        return self._read("config.json") | given

    def named_models(self) -> list[Path]:
        """The model files that onnxruntime-genai's settings name."""
        parts = [part for part in self._genai_model().values() if isinstance(part, Mapping)]
        paths = []
        for name in (part["filename"] for part in parts if "filename" in part):
            if not isinstance(name, str) or Path(name).anchor or ".." in Path(name).parts or "\0" in name:
                raise Error(f"{self.root / _GENAI}: got the file name {name!r}, expected one inside the folder")
            paths.append(self.root / name)
        return paths

    def applied_to(self, source: Any, model: Model) -> Data | None:
        """The user's data, with what it needs of these settings. An option that the user gave wins."""
        if source is None:
            return None
        data = source if isinstance(source, Data) else Data(source)
        if data.tokenizer is None and (data.column or _holds_texts(data.source)):
            data = replace(data, tokenizer=self.tokenizer)
        preprocessor = self._existing(_PREPROCESSOR)
        if data.preprocessor is None and preprocessor is not None and _holds_media(data.source):
            data = _with_preprocessor(data, preprocessor)
        return replace(data, dim=self._head_size_dims(model) | parse_dims(data.dim))

    def _head_size_dims(self, model: Model) -> dict[str, tuple[int, int]]:
        """onnxruntime-genai leaves the last axis of its cache open, and has the size in its settings."""
        decoder = self._genai_model().get("decoder")
        size = decoder.get("head_size") if isinstance(decoder, Mapping) else None
        last_axes = {tensor.shape[-1] for tensor in cache_inputs(model) if tensor.shape}
        return {name: (size, size) for name in last_axes if isinstance(name, str) and isinstance(size, int)}

    def _genai_model(self) -> Mapping[str, Any]:
        model = self._read(_GENAI).get("model", {})
        if not isinstance(model, Mapping):
            raise Error(f"{self.root / _GENAI}: got {type(model).__name__} for 'model', expected an object. Mend it")
        return model

    def _existing(self, name: str) -> Path | None:
        paths = (self.root / name, self.root / HUB_SUBFOLDER / name)
        return next(filter(Path.is_file, paths), None)

    def _read(self, name: str) -> dict[str, Any]:
        path = self._existing(name)
        return {} if path is None else read_json_object(path, f"a {name}")


def _with_preprocessor(data: Data, preprocessor: Path) -> Data:
    """Options for images take its place only if they say how the pixels are normalized too."""
    if not data.has_image_options:
        return replace(data, preprocessor=preprocessor)
    if all(option is None for option in (data.preprocess, data.mean, data.std)):
        raise Error(
            f"got --size or --bgr alone, which would drop the normalization of {preprocessor}. Give --preprocess, or "
            "--mean and --std too, or an edited copy of that file as --preprocessor"
        )
    return data


def _holds_media(source: Any) -> bool:
    if not isinstance(source, str | os.PathLike) or not Path(source).is_dir():
        return False
    return any(path.suffix.lower() in (*IMAGE_SUFFIXES, *AUDIO_SUFFIXES) for path in Folder(Path(source)).files)


def _holds_texts(source: Any) -> bool:
    """Whether it is a file of texts, or Python's lists and dicts with a string as their first value."""
    if isinstance(source, str | os.PathLike):
        return holds_text(Path(source))
    while isinstance(source, list | tuple | Mapping) and source:
        source = next(iter(source.values() if isinstance(source, Mapping) else source))
    return isinstance(source, str)
