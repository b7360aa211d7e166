"""Writing the quantized copy of a folder. It appears whole or not at all, and the source is never changed."""

import secrets
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

from onnxq.errors import Error, quoted
from onnxq.files import Writer, beside, require_writable, write_together, writing
from onnxq.model_folder.layout import FolderLayout, files_in
from onnxq.model_folder.settings import DATA_SETTINGS

# Weights in any form. The quantized models take their place.
_WEIGHT_SUFFIXES = frozenset(
    [
        ".onnx",
        ".onnx_data",
        ".data",
        ".ort",
        ".engine",
        ".safetensors",
        ".bin",
        ".pt",
        ".pth",
        ".ckpt",
        ".h5",
        ".msgpack",
        ".ot",
        ".gguf",
        ".tflite",
    ]
)
_OWN_ENDINGS = (".scales.json", ".recipe.toml")
_LARGEST_COPIED_BYTES = 1 << 28


@dataclass(frozen=True)
class Companions:
    """The source folder's files other than its models, by their paths inside it."""

    copied: list[Path]
    left_out: list[Path]

    @staticmethod
    def of(layout: FolderLayout, model_files: Iterable[Path], files_read: Iterable[Path]) -> "Companions":
        """`model_files` includes the sidecars. Of `files_read`, all but the settings are the user's own data."""
        root = layout.root
        samples = [path for path in files_read if path.name not in DATA_SETTINGS]
        not_listed = {_place(path) for path in (*model_files, *samples)}
        # A download cache links all of a model's files into one other folder.
        homes = {root.resolve(), *(file.path.resolve().parent for file in layout.model_files)}
        copied = []
        left_out = []
        for path in files_in(root):
            if _place(path) in not_listed:
                continue
            is_inside = any(path.resolve().is_relative_to(home) for home in homes)
            if is_inside and path.is_file() and _is_needed(path, root):
                copied.append(path.relative_to(root))
            else:
                left_out.append(path.relative_to(root))
        return Companions(copied, left_out)

    def writers(self, root: Path) -> dict[Path, Writer]:
        return {name: partial(_copy, root / name) for name in self.copied}

    def notes(self) -> list[str]:
        if not self.left_out:
            return []
        names = quoted((name.as_posix() for name in self.left_out), 4)
        return [f"Not copied, as other weights or links to elsewhere: {names}"]


def default_output(root: Path, layer_format: str) -> Path:
    """FOLDER.FORMAT, beside the folder."""
    if root.absolute().parent.name == "snapshots":
        raise Error(f"{root}: got a folder in a download cache, which is no place for the result. Give -o")
    named = root if root.name not in ("", "..") else root.resolve()
    return named.with_name(f"{named.name}.{layer_format}")


def require_place(output: Path, source: Path, reports: Iterable[Path], files_read: Iterable[Path] = ()) -> None:
    """Refuse an output that would change the source, or replace anything but an earlier result."""
    reports = list(reports)
    for path in (output, *reports):
        if path.resolve().is_relative_to(source.resolve()):
            raise Error(f"cannot write {path}: it is inside the model's folder, which is never changed. Go beside it")
    files_read = list(files_read)
    require_writable([output / "model.onnx"], [])
    require_writable(reports, files_read)
    if not output.exists() or not any(output.iterdir()):
        return

    held = [path for path in output.rglob("*") if not path.is_dir()]
    sources = {path.relative_to(source) for path in files_in(source)}
    expected = {output / name for name in sources}
    for model in [path for path in expected if path.suffix.lower() == ".onnx"]:
        expected |= {model.with_name(f"{model.name}.data"), *(beside(model, ending) for ending in _OWN_ENDINGS)}
    known = set(map(_place, (*expected, *reports))) - set(map(_place, files_read))
    foreign = [path for path in held if _place(path) not in known]
    if foreign or not any(path.name.endswith(_OWN_ENDINGS) for path in held):
        names = quoted((path.relative_to(output).as_posix() for path in foreign or held), 3)
        raise Error(
            f"cannot write {output}: it holds {names}, expected an earlier result or nothing. Choose a new folder"
        )


def write_folder(output: Path, files: Mapping[Path, Writer], reports: Mapping[Path, Writer]) -> None:
    """Write `files`, by their paths inside it, under a temporary name, and then rename the whole folder."""
    place = output.resolve()
    draft = place.with_name(f".onnxq-{secrets.token_hex(6)}.tmp")
    earlier = draft.with_suffix(".old")
    writers = {draft / name: write for name, write in files.items()}
    for path, write in reports.items():
        is_inside = path.resolve().is_relative_to(place)
        writers[draft / path.resolve().relative_to(place) if is_inside else path] = write
    try:
        write_together(writers)
        with writing(output):
            if place.exists():
                place.rename(earlier)
            draft.rename(place)
    finally:
        if earlier.exists() and not place.exists():  # interrupted between the two renames
            earlier.rename(place)
        for folder in (draft, earlier):
            with suppress(OSError):
                shutil.rmtree(folder)


def _place(path: Path) -> Path:
    """One spelling for each entry of a folder. Unlike `resolve`, it tells two links to one file apart."""
    return path.parent.resolve() / path.name


def _is_needed(path: Path, root: Path) -> bool:
    """Weights are, if they belong to a module that runs after the model, such as sentence-transformers' Dense."""
    if ".onnx" in path.name.lower() or path.name.endswith(_OWN_ENDINGS) or path.stat().st_size > _LARGEST_COPIED_BYTES:
        return False
    is_in_module = path.parent != root and path.with_name("config.json").is_file() and (root / "modules.json").is_file()
    return is_in_module or path.suffix.lower() not in _WEIGHT_SUFFIXES


def _copy(source: Path, file: BinaryIO) -> None:
    with source.open("rb") as content:
        shutil.copyfileobj(content, file)
