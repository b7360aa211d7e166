"""Keeping a large model's weights in a temporary file, from which the system reads them as they are used.

A run holds the source, its rewritten form and a session at once. Only the session then needs memory of its own.
"""

import mmap
import sys
import tempfile
from collections.abc import Sequence
from weakref import WeakSet

import numpy as np

from onnxq.files import temporary_space
from onnxq.graph.ir import FLOAT32, Constant, Model
from onnxq.numerics.arrays import Array

LEAST_SPILLED_BYTES = 1 << 27
"""A model with less than this in memory stays there."""
_LEAST_WEIGHT_BYTES = 1 << 16
_HUGE_WEIGHT_COUNT = 1 << 29  # 2 GB in FP32, as a session holds quantized weights too
_ALIGNMENT = 64
_mapped: "WeakSet[mmap.mmap]" = WeakSet()


def spill_weights(model: Model) -> None:
    """Move the large constants that are still in memory to a file with no name."""
    constants = [tensor for tensor in model.tensors().values() if isinstance(tensor, Constant)]
    for tensor, values in zip(constants, spilled([tensor.values for tensor in constants]), strict=True):
        tensor.values = values


def spilled(arrays: Sequence[Array]) -> list[Array]:
    """The same values. If the large weights and levels among them take much memory, those now lie in a file."""
    result = list(arrays)
    large = [index for index, values in enumerate(arrays) if _is_large_and_in_memory(values)]
    if sum(arrays[index].nbytes for index in large) < LEAST_SPILLED_BYTES:
        return result
    offsets = []
    with temporary_space("weights"), tempfile.TemporaryFile() as file:
        for index in large:
            offsets.append(file.tell())
            file.write(np.ascontiguousarray(arrays[index]).view(np.uint8).data)
            file.write(bytes(-file.tell() % _ALIGNMENT))
        file.flush()
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    note_mapped(content)
    for index, offset in zip(large, offsets, strict=True):
        values = arrays[index]
        result[index] = np.frombuffer(content, values.dtype, values.size, offset).reshape(values.shape)
    release_mapped()  # the weights that these were made from
    return result


def is_huge_model(model: Model) -> bool:
    """Whether a model is so large that its sessions should copy no weight, and have one run at a time."""
    constants = [tensor for tensor in model.tensors().values() if isinstance(tensor, Constant)]
    return sum(tensor.values.size for tensor in constants) >= _HUGE_WEIGHT_COUNT


def note_mapped(content: mmap.mmap) -> None:
    """Have `release_mapped` cover a read-only file of weights, for as long as that is in use."""
    _mapped.add(content)


def release_mapped() -> None:
    """Give back the memory of all weights that lie in files. One that is used again is read again."""
    if sys.platform != "win32":  # which has no madvise
        for content in list(_mapped):
            content.madvise(mmap.MADV_DONTNEED)


def _is_large_and_in_memory(values: Array) -> bool:
    owner: object = values
    while isinstance(owner, np.ndarray) and owner.base is not None:
        owner = owner.base
    is_mapped = isinstance(owner, memoryview) and isinstance(owner.obj, mmap.mmap)
    is_weight = values.dtype == FLOAT32 or values.itemsize == 1
    return is_weight and values.nbytes >= _LEAST_WEIGHT_BYTES and not is_mapped
