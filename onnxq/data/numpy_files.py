"""NumPy files as a source: one `.npy` or `.npz` with all the samples, or a folder with a feed in each file."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from onnxq.data.base import Source, SourceRequest
from onnxq.data.batch import LABELS_KEY, RawFeed
from onnxq.data.stored_array import NUMPY_SUFFIXES, stored_arrays


def open_numpy_files(request: SourceRequest) -> Source | None:
    """The source for a NumPy file, or for a folder that has some."""
    if request.file is not None and request.file.suffix.lower() in NUMPY_SUFFIXES:
        return Source(partial(_read, [request.file], is_stack=True), repeats=True, files=[request.file])
    if paths := request.folder_files_with(NUMPY_SUFFIXES):
        return Source(partial(_read, paths, is_stack=False), repeats=True, files=paths)
    return None


def _read(paths: Sequence[Path], is_stack: bool) -> Iterator[RawFeed]:
    """One raw feed for each file, which stays open until the next feed is drawn."""
    for path in paths:
        with stored_arrays(path) as arrays:
            keys = [key for key in arrays if key != LABELS_KEY]
            default_keys = [f"arr_{index}" for index in range(len(keys))]
            if keys and keys == default_keys:  # saved without names, so they go by position
                yield RawFeed([arrays[key] for key in keys], str(path), is_stack)
            else:
                yield RawFeed(arrays, str(path), is_stack)
