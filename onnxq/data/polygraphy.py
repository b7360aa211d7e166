"""What Polygraphy's `--save-inputs` writes: a JSON list of feeds, or a folder with one in each file."""

import base64
import io
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import ijson

from onnxq.data.base import Source, SourceRequest
from onnxq.data.batch import RawFeed
from onnxq.data.file_kinds import is_polygraphy
from onnxq.data.stored_array import StoredArray
from onnxq.errors import Error, one_line

_CHUNK_BYTES = 1 << 22  # an array is one long string, which the parser would otherwise gather in small pieces


def open_polygraphy(request: SourceRequest) -> Source | None:
    """The source for a `.json` file, or for a folder that has some of Polygraphy's."""
    if request.file is not None and request.file.suffix.lower() == ".json":
        paths = [request.file]
    else:
        paths = [path for path in request.folder_files if is_polygraphy(path)]
    if not paths:
        return None
    return Source(partial(_read_files, paths), repeats=True, files=paths)


def _read_files(paths: Sequence[Path]) -> Iterator[RawFeed]:
    for path in paths:
        yield from _read_file(path)


def _read_file(path: Path) -> Iterator[RawFeed]:
    """A raw feed for each entry of the file, read one at a time."""
    try:
        with path.open("rb") as file:
            is_list = file.peek().lstrip().startswith(b"[")
            prefix = "item" if is_list else ""  # ijson's names for a list's entries, and for the whole document
            for index, feed in enumerate(ijson.items(file, prefix, buf_size=_CHUNK_BYTES)):
                origin = f"{path}, feed {index}" if is_list else str(path)
                yield RawFeed({name: _array(entry, origin) for name, entry in feed.items()}, origin)
    except (OSError, ijson.JSONError, ValueError, KeyError, TypeError, AttributeError) as cause:
        raise Error(
            f"{path}: got another kind of file ({one_line(cause)}), expected what `polygraphy run --save-inputs` writes"
            ". For texts, give a --tokenizer"
        ) from cause


def _array(entry: dict[str, Any], origin: str) -> StoredArray:
    """Each array is a `.npy` in base64."""
    return StoredArray(io.BytesIO(base64.b64decode(entry["array"])), origin)
