"""`.npy` and `.npz` files, read a few rows at a time, so that their size does not matter."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy

from onnxq.data.batch import RawFeed
from onnxq.errors import Error, one_line
from onnxq.numerics.arrays import Array

SUFFIXES = (".npy", ".npz")
LABELS_KEY = "labels"


class StoredArray:
    """An array that stays in its file. Slices of axis 0 read only their own rows."""

    def __init__(self, file: IO[bytes], origin: str) -> None:
        self._file, self._origin = file, origin
        with _reading(origin):
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            self.shape, self._column_major, self.dtype = read_header(file)
        self._start = file.tell()
        self._whole: Array | None = None

    def __getitem__(self, rows: slice) -> Array:
        if self._column_major:  # its rows are scattered over the whole file
            return self.whole()[rows]
        first, end, _ = rows.indices(self.shape[0])
        row = math.prod(self.shape[1:])
        return self._read(first * row, (end - first) * row).reshape(end - first, *self.shape[1:])

    def block(self, place: tuple[int, ...]) -> Array:
        """The values at an index into the leading axes."""
        if self._column_major or not place:
            return block_at(self.whole(), place)
        shape = self.shape[len(place) :]
        index = int(np.ravel_multi_index(place, self.shape[: len(place)]))
        return self._read(index * math.prod(shape), math.prod(shape)).reshape(shape)

    def whole(self) -> Array:
        if self._whole is None:
            order = "F" if self._column_major else "C"
            self._whole = self._read(0, math.prod(self.shape)).reshape(self.shape, order=order)  # type: ignore[call-overload]
        return self._whole

    def _read(self, first: int, count: int) -> Array:
        if self.dtype.hasobject:
            raise Error(
                f"{self._origin}: got pickled Python objects, which are never loaded; expected numbers. "
                "Save samples of different shapes as one file each, in a folder"
            )
        with _reading(self._origin):
            self._file.seek(self._start + first * self.dtype.itemsize)
            return np.frombuffer(self._file.read(count * self.dtype.itemsize), self.dtype, count)


def block_at(values: Array | StoredArray, place: tuple[int, ...]) -> Array:
    """The values at an index into the leading axes. Of a stored array, only those are read."""
    return values.block(place) if isinstance(values, StoredArray) else np.asarray(values[place])


def read_numpy_file(path: Path, is_stack: bool) -> Iterator[RawFeed]:
    """The one raw feed in a `.npy` or an `.npz`, which stays open while it is in use."""
    with stored_arrays(path) as values:
        keys = [key for key in values if key != LABELS_KEY]
        unnamed = keys and keys == [f"arr_{index}" for index in range(len(keys))]
        yield RawFeed([values[key] for key in keys] if unnamed else values, str(path), is_stack)


@contextmanager
def stored_arrays(path: Path) -> Iterator[dict[str, StoredArray]]:
    """The arrays of an `.npz` by key, or that of a `.npy`, with only their headers read."""
    with ExitStack() as stack:
        with _reading(str(path)):
            if path.suffix.lower() == ".npy":
                values: dict[str, StoredArray] = {"arr_0": StoredArray(stack.enter_context(path.open("rb")), str(path))}
            else:
                archive = stack.enter_context(zipfile.ZipFile(path))
                members = {name[:-4]: archive.open(name) for name in archive.namelist() if name.endswith(".npy")}
                for file in members.values():  # a seek reads what it skips, by default 16 MB at a time
                    file.MAX_SEEK_READ = 1 << 17  # type: ignore[attr-defined]
                values = {name: StoredArray(stack.enter_context(file), str(path)) for name, file in members.items()}
        yield values


@contextmanager
def _reading(origin: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError, TokenError, SyntaxError, zipfile.BadZipFile, zlib.error) as cause:
        raise Error(
            f"{origin}: got a truncated or damaged file ({one_line(cause)}), expected NumPy arrays. "
            "Write it again with numpy.save or numpy.savez"
        ) from cause
