"""Arrays in `.npy` and `.npz` files, read a few rows at a time, so that their size does not matter."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO, Literal

import numpy as np
from numpy.lib import format as npy

from onnxq.errors import Error, one_line
from onnxq.numerics.arrays import Array

NUMPY_SUFFIXES = (".npy", ".npz")
_SEEK_CHUNK_BYTES = 1 << 17  # a seek in a zip file reads what it skips, by default 16 MB at a time


class StoredArray:
    """An array that stays in its file. Slices of axis 0 read only their own rows."""

    def __init__(self, file: IO[bytes], origin: str) -> None:
        self._file = file
        self._origin = origin
        with _reading(origin):
            version = npy.read_magic(file)
            read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
            self.shape, self._column_major, self.dtype = read_header(file)
        self._start = file.tell()
        self._whole: Array | None = None

    def __getitem__(self, rows: slice) -> Array:
        if self._column_major:  # its rows are scattered over the whole file
            return self.whole()[rows]
        first, end, _ = rows.indices(self.shape[0])
        row_count = end - first
        row_shape = self.shape[1:]
        row_size = math.prod(row_shape)
        return self._read(first * row_size, row_count * row_size).reshape(row_count, *row_shape)

    def block(self, place: tuple[int, ...]) -> Array:
        """The values at an index into the leading axes."""
        if self._column_major or not place:
            return block_at(self.whole(), place)
        leading_shape = self.shape[: len(place)]
        block_shape = self.shape[len(place) :]
        block_size = math.prod(block_shape)
        index = int(np.ravel_multi_index(place, leading_shape))
        return self._read(index * block_size, block_size).reshape(block_shape)

    def whole(self) -> Array:
        if self._whole is None:
            order: Literal["F", "C"] = "F" if self._column_major else "C"
            self._whole = self._read(0, math.prod(self.shape)).reshape(self.shape, order=order)
        return self._whole

    def require_no_pickle(self) -> None:
        """Refuse Python objects, as loading them could run code."""
        if self.dtype.hasobject:
            raise Error(
                f"{self._origin}: got pickled Python objects, which are never loaded; expected numbers. "
                "Save samples of different shapes as one file each, in a folder"
            )

    def _read(self, first: int, count: int) -> Array:
        self.require_no_pickle()
        with _reading(self._origin):
            self._file.seek(self._start + first * self.dtype.itemsize)
            return np.frombuffer(self._file.read(count * self.dtype.itemsize), self.dtype, count)


def block_at(values: Array | StoredArray, place: tuple[int, ...]) -> Array:
    """The values at an index into the leading axes. Of a stored array, only those are read."""
    return values.block(place) if isinstance(values, StoredArray) else np.asarray(values[place])


@contextmanager
def stored_arrays(path: Path) -> Iterator[dict[str, StoredArray]]:
    """The arrays of an `.npz` by key, or that of a `.npy` as "arr_0", with only their headers read."""
    with ExitStack() as open_files:
        with _reading(str(path)):
            files: dict[str, IO[bytes]]
            if path.suffix.lower() == ".npy":
                files = {"arr_0": path.open("rb")}
            else:
                files = _members(open_files.enter_context(zipfile.ZipFile(path)))
            arrays = {key: StoredArray(open_files.enter_context(file), str(path)) for key, file in files.items()}
        yield arrays


def _members(archive: zipfile.ZipFile) -> dict[str, IO[bytes]]:
    """The `.npy` files in an `.npz`, opened, by key."""
    members = {}
    for name in archive.namelist():
        if name.endswith(".npy"):
            file = archive.open(name)
            file.MAX_SEEK_READ = _SEEK_CHUNK_BYTES  # type: ignore[attr-defined]
            members[name.removesuffix(".npy")] = file
    return members


@contextmanager
def _reading(origin: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError, TokenError, SyntaxError, zipfile.BadZipFile, zlib.error) as cause:
        raise Error(
            f"{origin}: got a truncated or damaged file ({one_line(cause)}), expected NumPy arrays. "
            "Write it again with numpy.save or numpy.savez"
        ) from cause
