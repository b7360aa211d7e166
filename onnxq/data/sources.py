"""The table of sources, and finding the one that reads the user's data.

To add a source, write a module with a function from a `SourceRequest` to a `Source`, and list it in `SOURCES`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from onnxq.data.audio.source import open_clips
from onnxq.data.base import ModelAccess, Source, SourceRequest
from onnxq.data.file_kinds import holds_text
from onnxq.data.images.source import open_images
from onnxq.data.numpy_files import open_numpy_files
from onnxq.data.onnx_test_sets import open_test_sets
from onnxq.data.options import Data
from onnxq.data.polygraphy import open_polygraphy
from onnxq.data.python_objects import open_python
from onnxq.data.text.source import open_texts
from onnxq.errors import Error, printable
from onnxq.graph.ir import Tensor


@dataclass(frozen=True)
class SourceType:
    """One way in which samples can be given."""

    open: Callable[[SourceRequest], Source | None]
    """It returns None for data of another type."""
    description: str
    """How an error lists it among what was expected."""


SOURCES = (
    SourceType(open_texts, "texts in .txt, .csv, .tsv or .jsonl"),
    SourceType(open_python, "a .py script"),
    SourceType(open_test_sets, "a folder of test_data_set_N"),
    SourceType(open_clips, "a folder of clips"),
    SourceType(open_images, "a folder of images"),
    SourceType(open_numpy_files, ".npy or .npz files"),
    SourceType(open_polygraphy, "Polygraphy's .json files"),
)
"""They are asked in this order, and the first that recognises the data reads it."""


def open_source(
    data: Data, inputs: Sequence[Tensor], ignored: Sequence[Path], access: ModelAccess | None = None
) -> Source:
    """The source for the user's data. `ignored` are files, such as the labels, that may lie in a folder of samples."""
    data.require_tokenizer_for_options()
    request = SourceRequest(data, inputs, ignored, access)
    for source_type in SOURCES:
        source = source_type.open(request)
        if source is not None:
            return replace(source, ignored=ignored, notes=[*source.notes, *_notes_on_skipped(request, source)])
    raise _refusal(request)


def _notes_on_skipped(request: SourceRequest, source: Source) -> list[str]:
    """A note on the files of a folder that the source does not read, if there are any."""
    if request.folder is None:
        return []
    unread = request.folder.unread(source.files)
    if not unread:
        return []
    count = len(set(source.files).intersection(request.folder.files))
    return [f"Read {count} file(s) in {printable(request.path)}, and skipped {unread}"]


def _refusal(request: SourceRequest) -> Error:
    """Why no source reads a path."""
    path = request.path
    expected = "expected one of: " + "; ".join(source_type.description for source_type in SOURCES)
    if request.folder is not None:
        unread = request.folder.unread([])
        contents = f" (it has {unread})" if unread else ""
        return Error(f"{path}: got a folder with no samples{contents}, {expected}")
    if request.file is None:
        return Error(f"{path}: no such file or folder; {expected}")
    if holds_text(request.file):
        return Error(
            f"{path}: got text, and no tokenizer to make ids of it. Give the model's with --tokenizer tokenizer.json, "
            "or save numbers as .npy"
        )
    return Error(f"{path}: got a {request.file.suffix or 'plain'} file, {expected}")
