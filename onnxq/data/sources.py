"""Telling what kind of arrays or images the user gave. `text` opens texts."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from onnxq.data import images, numpy_files
from onnxq.data.batch import RawFeed
from onnxq.data.file_kinds import holds_text, is_polygraphy
from onnxq.data.folders import Folder
from onnxq.data.onnx_test_sets import is_test_input, read_test_sets
from onnxq.data.options import Data
from onnxq.data.polygraphy import read_polygraphy
from onnxq.data.python_objects import is_one_stack, read_object, read_script
from onnxq.errors import Error, printable
from onnxq.graph.ir import Tensor

_EXPECTED = (
    "expected .npy, .npz, .txt, .csv, .tsv, .jsonl, a Polygraphy .json, a .py script, or a folder of arrays, images, "
    "Polygraphy's inputs or test_data_set_N"
)


@dataclass(frozen=True)
class Source:
    """Where raw feeds come from, whatever their format."""

    feeds: Callable[[], Iterator[RawFeed]]
    repeats: bool
    """Whether reading it again gives the same samples in the same order."""
    files: Sequence[Path] = ()
    holds_images: bool = False
    ignored: Sequence[Path] = ()
    notes: Sequence[str] = ()
    """What was chosen or skipped in reading it."""
    cut_texts: int = 0
    unknown_tokens: float = 0.0
    """The share of its texts' tokens that the tokenizer does not know."""


def open_source(data: Data, inputs: Sequence[Tensor], ignored: Sequence[Path]) -> Source:
    """The source for the user's data, by its type or its file name.

    `ignored` are files, such as the labels, that may lie in a folder of samples.
    """
    if isinstance(data.source, str | os.PathLike):
        return replace(_open_path(os.fspath(data.source), data, inputs, ignored), ignored=ignored)
    repeats = is_one_stack(data.source) or isinstance(data.source, list | tuple)
    return Source(lambda: read_object(data.source), repeats)


def _open_path(text: str, data: Data, inputs: Sequence[Tensor], ignored: Sequence[Path]) -> Source:
    script = re.fullmatch(r"(.+\.py)(?::(\w+))?", text)
    path = Path(script[1] if script else text)
    if not path.exists():
        raise Error(f"{path}: no such file or folder; {_EXPECTED}")
    if path.is_dir():
        return _open_folder(path, data, inputs, ignored)
    if script:
        return Source(lambda: read_script(path, script[2] or "load_data"), False, [path])
    if path.suffix.lower() == ".json":
        return Source(lambda: read_polygraphy(path), True, [path])
    if path.suffix.lower() in numpy_files.SUFFIXES:
        return Source(lambda: numpy_files.read_numpy_file(path, is_stack=True), True, [path])
    if holds_text(path):
        raise Error(
            f"{path}: got text, and no tokenizer to make ids of it. Give the model's with --tokenizer tokenizer.json, "
            "or save numbers as .npy"
        )
    raise Error(f"{path}: got a {path.suffix or 'plain'} file, {_EXPECTED}")


def _open_folder(root: Path, data: Data, inputs: Sequence[Tensor], ignored: Sequence[Path]) -> Source:
    folder = Folder(root)
    known = {os.path.realpath(path) for path in ignored if not _holds_inputs(path, inputs)}
    beside = {path for path in folder.files if known and os.path.realpath(path) in known}
    source = _samples_among([path for path in folder.files if path not in beside], root, data, inputs)
    if source is None:
        unread = folder.unread(beside)
        raise Error(f"{root}: got a folder with no samples{f' (it has {unread})' if unread else ''}, {_EXPECTED}")
    if unread := folder.unread([*source.files, *beside]):
        note = f"Read {len(source.files)} file(s) in {printable(root)}, and skipped {unread}"
        return replace(source, notes=[note])
    return source


def _samples_among(files: Sequence[Path], root: Path, data: Data, inputs: Sequence[Tensor]) -> Source | None:
    if tensors := [path for path in files if is_test_input(path)]:
        return Source(lambda: read_test_sets(tensors, inputs), True, tensors)
    arrays = [path for path in files if path.suffix.lower() in numpy_files.SUFFIXES]
    pictures = [path for path in files if path.suffix.lower() in images.SUFFIXES]
    if pictures and (data.has_image_options or not arrays):
        return Source(lambda: images.read_images(pictures, data, inputs), True, pictures, holds_images=True)
    if pictures:
        raise Error(f"{root}: got both arrays ({arrays[0].name}) and images ({pictures[0].name}), expected one kind")
    if arrays:
        return Source(lambda: chain.from_iterable(numpy_files.read_numpy_file(x, False) for x in arrays), True, arrays)
    if saved := [path for path in files if is_polygraphy(path)]:
        return Source(lambda: chain.from_iterable(map(read_polygraphy, saved)), True, saved)
    return None


def _holds_inputs(path: Path, inputs: Sequence[Tensor]) -> bool:
    """Whether a file of labels is an `.npz` that has the samples too."""
    if path.suffix.lower() != ".npz":
        return False
    with numpy_files.stored_arrays(path) as arrays:
        return len(arrays) > 1 and ("arr_0" in arrays or any(tensor.name in arrays for tensor in inputs))
