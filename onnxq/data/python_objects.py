"""Samples that Python code gives: arrays, feeds, iterables, calibration readers, and scripts that return those."""

import os
import runpy
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from onnxq.data.base import Source, SourceRequest
from onnxq.data.batch import RawFeed
from onnxq.data.disk_cache import DiskCache
from onnxq.data.file_kinds import SCRIPT
from onnxq.errors import Error, one_line

_DEFAULT_FUNCTION = "load_data"


def open_python(request: SourceRequest) -> Source | None:
    """The source for a Python object, or for a script."""
    given = request.data.source
    if request.path is None:
        repeats = _is_one_stack(given) or isinstance(given, list | tuple | DiskCache)
        return Source(partial(_read_object, given, "the data"), repeats=repeats)
    script = SCRIPT.fullmatch(os.fspath(given))
    if script is None or request.file is None:
        return None
    function = script["function"] or _DEFAULT_FUNCTION
    return Source(partial(_read_script, request.file, function), repeats=False, files=[request.file])


def _is_one_stack(source: Any) -> bool:
    """Whether an object holds all the samples along axis 0, and is no iterable of feeds."""
    return isinstance(source, Mapping) or hasattr(source, "shape")


def _read_object(source: Any, origin: str) -> Iterator[RawFeed]:
    """The raw feeds in an array, a dict, an iterable or a calibration reader."""
    if _is_one_stack(source):
        values = source if isinstance(source, Mapping) else [source]
        yield RawFeed(values, origin, is_stack=True)
        return
    if hasattr(source, "get_next"):
        source = iter(source.get_next, None)
    if not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
        raise Error(f"{origin}: got {type(source).__name__}, expected a path, an array, a dict or an iterable of feeds")
    for index, item in enumerate(source):
        yield RawFeed(_input_values(item), f"{origin}, item {index}")


def _input_values(item: Any) -> Mapping[str, Any] | Sequence[Any]:
    """One item of an iterable as values by input name, or in the order of the inputs."""
    if isinstance(item, Mapping):
        return item
    if isinstance(item, list | tuple) and item:
        if isinstance(item[0], Mapping):  # a DataLoader gives (inputs, labels)
            return item[0]
        if getattr(item[0], "shape", ()):  # an array for each input, and not a list of numbers
            return item
    return [item]


def _read_script(path: Path, function: str) -> Iterator[RawFeed]:
    """The raw feeds that a function in the user's script gives."""
    with running_script(path):
        defined = runpy.run_path(str(path), run_name=path.stem)
        if not callable(defined.get(function)):
            raise Error(f"{path}: got no function {function!r}, expected one that yields feeds. Name it as {path}:NAME")
        yield from _read_object(defined[function](), str(path))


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
