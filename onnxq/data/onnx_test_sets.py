"""ONNX's own test data: a folder of `test_data_set_N/input_K.pb`."""

import itertools
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from onnxq.data.base import Source, SourceRequest
from onnxq.data.batch import RawFeed
from onnxq.errors import Error, one_line
from onnxq.graph.ir import Tensor
from onnxq.numerics.arrays import Array

_INPUT_FILE = re.compile(r"input_\d+\.pb")


def open_test_sets(request: SourceRequest) -> Source | None:
    """The source for a folder that has files named like the inputs of an ONNX test set."""
    paths = [path for path in request.folder_files if _INPUT_FILE.fullmatch(path.name)]
    if not paths:
        return None
    return Source(partial(_read_test_sets, paths, request.inputs), repeats=True, files=paths)


def _read_test_sets(paths: Sequence[Path], inputs: Sequence[Tensor]) -> Iterator[RawFeed]:
    """A raw feed for each folder of `input_K.pb` files."""
    input_names = {tensor.name for tensor in inputs}
    for folder, files in itertools.groupby(paths, lambda path: path.parent):
        tensors = [_read_tensor(path) for path in files]
        # The format goes by position, and many writers leave the names empty or stale.
        if input_names.issuperset(name for name, _ in tensors):
            yield RawFeed(dict(tensors), str(folder))
        else:
            yield RawFeed([values for _, values in tensors], str(folder))


def _read_tensor(path: Path) -> tuple[str, Array]:
    try:
        stored = onnx.load_tensor_from_string(path.read_bytes())
        if stored.data_location == onnx.TensorProto.EXTERNAL:
            raise ValueError("its values are in another file")
        return stored.name, numpy_helper.to_array(stored)
    except (OSError, DecodeError, ValueError, TypeError, KeyError) as cause:
        raise Error(f"{path}: got a file that cannot be read ({one_line(cause)}), expected a TensorProto") from cause
