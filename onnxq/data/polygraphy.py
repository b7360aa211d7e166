"""What Polygraphy's `--save-inputs` writes: a JSON list of feeds, or a folder with one in each file."""

import base64
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ijson

from onnxq.data.batch import RawFeed
from onnxq.data.numpy_files import StoredArray
from onnxq.errors import Error, one_line

_CHUNK_BYTES = 1 << 22  # an array is one long string, which the parser would otherwise gather in small pieces


def read_polygraphy(path: Path) -> Iterator[RawFeed]:
    """A raw feed for each entry of the file, read one at a time."""
    try:
        with path.open("rb") as file:
            is_list = file.peek().lstrip().startswith(b"[")
            for index, feed in enumerate(ijson.items(file, "item" if is_list else "", buf_size=_CHUNK_BYTES)):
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
