"""Reading a stream more than once without holding it in memory."""

import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

from onnxq.errors import Error

Item = TypeVar("Item")


class DiskCache(Generic[Item]):
    """A stream that can be read many times. Items are drawn as first wanted, and kept in a temporary file."""

    def __init__(self, stream: Iterable[Item]) -> None:
        self._stream = iter(stream)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets = [0]
        weakref.finalize(self, self._file.close)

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
        for item in self._stream:
            try:
                self._file.seek(self._offsets[-1])
                pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
            except OSError as cause:
                raise Error(
                    f"cannot keep samples in {tempfile.gettempdir()}: {cause.strerror}. Set TMPDIR to a larger disk"
                ) from cause
            self._offsets.append(self._file.tell())
            return True
        return False
