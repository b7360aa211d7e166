"""Giving a session the large weights that a skeleton leaves out."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper

from onnxq.graph.external_data import point_outside
from onnxq.graph.to_proto import is_numpy_type, raw_bytes
from onnxq.numerics.arrays import Array

# Release 1.23, the last for Python 3.10, lacks it, and copies every weight.
_READS_IN_PLACE = hasattr(ort.SessionOptions, "add_external_initializers_from_files_in_memory")


def lend_weights(proto: onnx.ModelProto, arrays: Mapping[str, Array], options: Any) -> list[Any]:
    """Point a skeleton and its session's options at the arrays. What this returns must live as long as the session."""
    if not arrays:
        return []
    if not _READS_IN_PLACE:
        values = [_ort_value(array) for array in arrays.values()]
        options.add_external_initializers(list(arrays), values)
        return values

    files: dict[str, Array] = {}
    for stored in proto.graph.initializer:
        if stored.name in arrays:
            file_name = f"weight{len(files)}"
            files[file_name] = raw_bytes(arrays[stored.name])
            point_outside(stored, file_name, 0, len(files[file_name]))
    contents = list(files.values())
    options.add_external_initializers_from_files_in_memory(list(files), contents, list(map(len, contents)))
    options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
    return contents


def _ort_value(values: Array) -> Any:
    if is_numpy_type(values):
        return ort.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(values))
    # onnxruntime takes the shape from the array, and then reads as many of its bytes as the packed type needs.
    packed = raw_bytes(values)
    carrier = np.zeros(values.shape, f"u{values.itemsize}")
    carrier.reshape(-1).view(np.uint8)[: packed.size] = packed
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(carrier, helper.np_dtype_to_tensor_dtype(values.dtype))
