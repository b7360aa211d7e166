"""Finding the model in a folder: one file, or an encoder and the forms of its decoder."""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from onnxq.data.folders import Folder
from onnxq.errors import Error, quoted
from onnxq.model_folder.model_files import ModelFile, Role
from onnxq.model_folder.settings import HUB_SUBFOLDER, FolderSettings

_VARIANT_ENDING = re.compile(r"[_.-](O\d|b?fp?16|u?int\d|q|bnb4)")
_MOST_FILES = 10_000
_HOW_TO_CHOOSE = "Give one file as the model, or move the others out of the folder"


@dataclass(frozen=True)
class FolderLayout:
    """The files of a folder that make up its model."""

    settings: FolderSettings
    encoder: ModelFile | None
    main: Mapping[Role, ModelFile]
    """The one model, or the forms of the decoder."""

    @property
    def root(self) -> Path:
        return self.settings.root

    @property
    def model_files(self) -> list[ModelFile]:
        return [*([] if self.encoder is None else [self.encoder]), *self.main.values()]

    @property
    def preferred(self) -> ModelFile:
        """The one model, or the decoder's merged form, or else that of its first step."""
        return self.main.get("merged") or self.main.get("first step") or next(iter(self.main.values()))

    def name_of(self, file: ModelFile) -> str:
        """Its path inside the folder."""
        return file.path.relative_to(self.root).as_posix()


def source_layout(root: Path) -> FolderLayout:
    """The float model in a folder. Of its variants, FP32 comes before FP16, and a plain export before an edited one."""
    files = _readable(onnx_paths(root))
    unquantized = [file for file in files if not file.is_quantized]
    if not unquantized:
        raise Error(
            f"{root}: got only models that are already quantized ({_names(files, root)}), expected a float one. "
            "Download or export that. To keep a file's own scales, give that file as the model"
        )
    return _layout_of(root, unquantized)


def layout_like(root: Path, source: FolderLayout | None) -> FolderLayout:
    """The model in a folder that is to be judged: the files with the source's names, or else its quantized ones."""
    paths = onnx_paths(root)
    if source is not None:
        twins = {file.path: root / source.name_of(file) for file in source.model_files}
        needed = [file for file in (source.encoder, source.preferred) if file is not None]
        if all(twins[file.path] in paths for file in needed):
            return _layout_of(root, [ModelFile.at(path) for path in twins.values() if path in paths])

    files = _readable(paths)
    quantized = [file for file in files if file.is_quantized]
    return _layout_of(root, quantized or files)


def onnx_paths(root: Path) -> list[Path]:
    """The model files at the top of a folder, or else in its `onnx/`. onnxruntime-genai's settings name theirs."""
    files = files_in(root)
    named = FolderSettings(root).named_models()
    if named:
        return named
    everywhere = [path for path in files if path.suffix.lower() == ".onnx"]
    for folder in (root, root / HUB_SUBFOLDER):
        if paths := [path for path in everywhere if path.parent == folder]:
            return paths
    if everywhere:
        found = quoted(path.relative_to(root).as_posix() for path in everywhere)
        raise Error(f"{root}: got models only in subfolders ({found}), expected one at its top. Give one of those")
    found = quoted(path.relative_to(root).as_posix() for path in files)
    raise Error(
        f"{root}: got a folder with no .onnx file (its files: {found}), expected an export. Make one with "
        "`optimum-cli export onnx`, or download the repository's onnx/ folder"
    )


def files_in(root: Path) -> list[Path]:
    """All the files under a model's folder, without the hidden ones."""
    files = Folder(root).files
    if len(files) > _MOST_FILES:
        raise Error(f"{root}: got {len(files)} files, expected a model's folder, of {_MOST_FILES} at most")
    return files


def _readable(paths: Sequence[Path]) -> list[ModelFile]:
    """A file that cannot be read is refused, unless its name shows it to be a variant that would not be the source."""
    files: list[ModelFile] = []
    for path in sorted(paths, key=lambda path: (len(path.stem), path)):
        try:
            files.append(ModelFile.at(path))
        except Error:
            endings = (path.stem.removeprefix(file.path.stem) for file in files)
            if not any(map(_VARIANT_ENDING.match, endings)):
                raise
    return files


def _layout_of(root: Path, files: Sequence[ModelFile]) -> FolderLayout:
    variants: dict[Hashable, list[ModelFile]] = defaultdict(list)
    for file in files:
        variants[file.interface].append(file)
    models = [_plainest(alike, root) for alike in variants.values()]
    by_role = {file.role: file for file in models}
    layout = FolderLayout(FolderSettings(root), None, by_role)
    if len(models) == 1:
        return layout

    decoders: dict[Role, ModelFile] = {role: file for role, file in by_role.items() if role != "plain"}
    needs_encoder = any(file.reads_encoder for file in decoders.values())
    if len(by_role) < len(models) or needs_encoder != ("plain" in by_role):
        raise Error(
            f"{root}: got the models {_names(models, root)}, expected one, or an encoder and its decoder. "
            + _HOW_TO_CHOOSE
        )
    return replace(layout, encoder=by_role.get("plain"), main=decoders)


def _plainest(variants: Sequence[ModelFile], root: Path) -> ModelFile:
    """Exporters name a variant by adding to the plain file's name, as in model_O2.onnx."""
    widest = [file for file in variants if not file.is_half] or variants
    first = widest[0]
    if not all(file.path.stem.startswith(first.path.stem) for file in widest):
        raise Error(
            f"{root}: got {_names(widest, root)}, which have the same inputs and outputs, expected one. "
            + _HOW_TO_CHOOSE
        )
    return first


def _names(files: Sequence[ModelFile], root: Path) -> str:
    return quoted(file.path.relative_to(root).as_posix() for file in files)
