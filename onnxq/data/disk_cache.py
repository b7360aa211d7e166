"""Reading a stream more than once without holding it in memory."""

import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, Generic, TypeVar

from onnxq.errors import Error

Item = TypeVar("Item")


class DiskCache(Generic[Item]):
    """A stream that can be read many times. Items are drawn as first wanted, and kept in a temporary file."""

    def __init__(self, stream: Iterable[Item]) -> None:
        self._stream = iter(stream)
        with _disk_errors_explained():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets = [0]
        """Where each item starts in the file, and where the next one will."""
        weakref.finalize(self, _close, self._file)

    def __iter__(self) -> Iterator[Item]:
        index = 0
        while index < len(self._offsets) - 1 or self._draw():
            self._file.seek(self._offsets[index])
            yield pickle.load(self._file)
            index += 1

    def __reduce__(self) -> tuple[Any, ...]:
        """A cluster's workers get it as a list."""
        return list, (list(self),)

    def filled(self) -> "DiskCache[Item]":
        """Draw everything now, and let go of what the stream holds."""
        while self._draw():
            pass
        return self

    def _draw(self) -> bool:
        """Move the next item from the stream to the file. Returns whether there was one."""
        for item in self._stream:
            with _disk_errors_explained():
                self._file.seek(self._offsets[-1])
                pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
                self._file.flush()
            self._offsets.append(self._file.tell())
            return True
        return False


@contextmanager
def _disk_errors_explained() -> Iterator[None]:
    try:
        yield
    except OSError as cause:
        folder = tempfile.tempdir or "a temporary folder"
        raise Error(f"cannot keep samples in {folder}: {cause.strerror}. Set TMPDIR to a larger disk") from cause


def _close(file: BinaryIO) -> None:
    with suppress(OSError):  # on a full disk, closing tries the failed write again
        file.close()
