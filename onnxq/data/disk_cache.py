"""Keeping items in a temporary file. It has no name, so nothing is left behind, however the process ends."""

import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, BinaryIO, Generic, TypeVar

from onnxq.files import temporary_space

Item = TypeVar("Item")


class DiskList(Generic[Item]):
    """A list that can only grow."""

    def __init__(self) -> None:
        with temporary_space("samples"):
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets = [0]
        """Where each item starts in the file, and where the next one will."""
        weakref.finalize(self, _close, self._file)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Item:
        self._file.seek(self._offsets[index])
        item: Item = pickle.load(self._file)
        return item

    def append(self, item: Item) -> int:
        """Add an item, and return its index."""
        with temporary_space("samples"):
            self._file.seek(self._offsets[-1])
            pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
        self._offsets.append(self._file.tell())
        return len(self) - 1


class DiskCache(Generic[Item]):
    """A stream that can be read many times. Items are drawn as first wanted."""

    def __init__(self, stream: Iterable[Item]) -> None:
        self._stream = iter(stream)
        self._items: DiskList[Item] = DiskList()

    def __iter__(self) -> Iterator[Item]:
        index = 0
        while index < len(self._items) or self._draw():
            yield self._items[index]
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
            self._items.append(item)
            return True
        return False


def _close(file: BinaryIO) -> None:
    with suppress(OSError):  # on a full disk, closing tries the failed write again
        file.close()
