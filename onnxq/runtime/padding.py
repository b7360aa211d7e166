"""Running a model to find padding that never reaches its outputs, so that no range needs to hold it.

This asks more than which input is the mask. An encoder that outputs a vector for each token has a mask, and still
computes outputs at its padding. Those count unless the user, the source of the samples or the task leaves them out.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from onnxq.data.batch import Batch
from onnxq.data.guessing import possible_masks
from onnxq.errors import Error
from onnxq.graph.ir import Model
from onnxq.numerics.arrays import Array
from onnxq.runtime.ort_backends import Runtime
from onnxq.runtime.runner import Runner

_TRIED_BATCHES = 3


def mask_of_ignored_padding(model: Model, batches: Sequence[Batch], runtime: Runtime) -> str | None:
    """The mask input, if the outputs stay the same whatever the other inputs hold where it is 0."""
    if len(model.graph.inputs) < 2:
        return None
    open_once = cache(lambda: runtime.open(model, optimized=False))
    for tensor in model.graph.inputs:
        masked = [batch for batch in batches if tensor.name in possible_masks([batch.feed])]
        padded = [batch for batch in masked if _has_tokens_and_padding(batch.feed[tensor.name])]
        if padded and all(_ignores_padding(open_once(), batch, tensor.name) for batch in padded[:_TRIED_BATCHES]):
            return tensor.name
    return None


def _has_tokens_and_padding(mask: Array) -> bool:
    return bool(mask.any() and not mask.all())


def _ignores_padding(runner: Runner, batch: Batch, mask_name: str) -> bool:
    changed = _with_other_padding(batch, mask_name)
    if not changed:
        return False
    try:
        before = runner.run(batch.feed)
        after = runner.run(batch.feed | changed)
    except Error:
        return False
    floats = [name for name, values in before.items() if _holds_floats(values)]
    return bool(floats) and all(_are_close(before[name], after[name]) for name in floats)


def _with_other_padding(batch: Batch, mask_name: str) -> dict[str, Array]:
    """The inputs that change when the last real token is copied over the padding."""
    mask = batch.feed[mask_name]
    changed = {}
    for name, values in batch.feed.items():
        if name == mask_name or not isinstance(values, np.ndarray) or values.shape[:2] != mask.shape:
            continue
        refilled = values.copy()
        refilled[mask == 0] = values[mask != 0][-1]
        if not np.array_equal(refilled, values):
            changed[name] = refilled
    return changed


def _holds_floats(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.dtype.kind == "f"


def _are_close(before: Array, after: Array) -> bool:
    return before.shape == after.shape and np.allclose(before, after, rtol=1e-4, atol=1e-5)
