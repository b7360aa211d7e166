"""Samples that Python code gives: arrays, feeds, iterables, calibration readers, and scripts that return those."""

import runpy
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from onnxq.data.batch import RawFeed
from onnxq.errors import Error, one_line


def is_one_stack(source: Any) -> bool:
    """Whether an object holds all the samples along axis 0, and is no iterable of feeds."""
    return isinstance(source, Mapping) or hasattr(source, "shape")


def read_object(source: Any, origin: str = "the data") -> Iterator[RawFeed]:
    """The raw feeds in an array, a dict, an iterable or a calibration reader."""
    if is_one_stack(source):
        yield RawFeed(source if isinstance(source, Mapping) else [source], origin, is_stack=True)
        return
    if hasattr(source, "get_next"):
        source = iter(source.get_next, None)
    if not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
        raise Error(f"{origin}: got {type(source).__name__}, expected a path, an array, a dict or an iterable of feeds")
    for index, item in enumerate(source):
        # A DataLoader gives (inputs, labels), where the inputs may be a feed.
        if isinstance(item, list | tuple) and item and isinstance(item[0], Mapping):
            item = item[0]
        is_several = isinstance(item, list | tuple) and item and hasattr(item[0], "shape") and item[0].shape
        yield RawFeed(item if is_several or isinstance(item, Mapping) else [item], f"{origin}, item {index}")


def read_script(path: Path, function: str) -> Iterator[RawFeed]:
    """The raw feeds that a function in the user's script gives."""
    with running_script(path):
        defined = runpy.run_path(str(path), run_name=path.stem)
        if not callable(defined.get(function)):
            raise Error(f"{path}: got no function {function!r}, expected one that yields feeds. Name it as {path}:NAME")
        yield from read_object(defined[function](), str(path))


@contextmanager
def running_script(path: Path) -> Iterator[None]:
    """Run the user's code as Python would, with its folder on the import path. A failure becomes one message."""
    folder = str(path.parent.resolve())
    sys.path.insert(0, folder)
    try:
        yield
    except Error:
        raise
    except Exception as cause:
        raise Error(f"{path} failed with {type(cause).__name__}: {one_line(cause)}") from cause
    finally:
        sys.path.remove(folder)
