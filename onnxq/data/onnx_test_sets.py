"""ONNX's own test data: a folder of `test_data_set_N/input_K.pb`."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from onnxq.data.batch import RawFeed
from onnxq.errors import Error, one_line
from onnxq.graph.ir import Tensor
from onnxq.numerics.arrays import Array


def is_test_input(path: Path) -> bool:
    """Whether a file is named like an input of an ONNX test set."""
    return re.fullmatch(r"input_\d+\.pb", path.name) is not None


def read_test_sets(paths: Sequence[Path], inputs: Sequence[Tensor]) -> Iterator[RawFeed]:
    """A raw feed for each folder of `input_K.pb` files."""
    names = {tensor.name for tensor in inputs}
    for folder, files in itertools.groupby(paths, lambda path: path.parent):
        stored = [_read(path) for path in files]
        # The format goes by position, and many writers leave the names empty or stale.
        named = names.issuperset(name for name, _ in stored)
        yield RawFeed(dict(stored) if named else [values for _, values in stored], str(folder))


def _read(path: Path) -> tuple[str, Array]:
    try:
        stored = onnx.load_tensor_from_string(path.read_bytes())
        if stored.data_location == onnx.TensorProto.EXTERNAL:
            raise ValueError("its values are in another file")
        return stored.name, numpy_helper.to_array(stored)
    except (OSError, DecodeError, ValueError, TypeError, KeyError) as cause:
        raise Error(f"{path}: got a file that cannot be read ({one_line(cause)}), expected a TensorProto") from cause
