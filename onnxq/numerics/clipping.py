"""Activation-aware clipping of weights in blocks: a grid search for the range of each block, as in AWQ."""

import numpy as np

from onnxq.numerics.arrays import Array
from onnxq.numerics.scale import OperandSpec, Scale, covering_scale

_SHRINKS = np.linspace(1.05, 0.65, 11, dtype=np.float32)  # the factors to try on a block's min-max range
_VALUES_AT_ONCE = 1 << 17  # what a core's cache holds


def least_error_scale(weight: Array, spec: OperandSpec, importance: Array) -> Scale:
    """The block scales that add the least squared error to a layer's outputs.

    `weight` is [inputs, outputs] or its transpose, with the blocks along the inputs. `importance` is [inputs], and
    weighs each input channel's squared error.
    """
    axis = spec.granularity.axis
    block = spec.granularity.block
    assert axis is not None and block is not None
    outputs = weight.shape[1 - axis]
    blocks = np.moveaxis(weight, axis, 0).reshape(-1, block, outputs)
    relative_importance = importance / max(importance.max(), 1e-300)
    block_importance = relative_importance.astype(np.float32).reshape(-1, 1, block)
    low = blocks.min(1, initial=0)  # [blocks, outputs]
    high = blocks.max(1, initial=0)

    shrinks = np.empty_like(low)
    width = _VALUES_AT_ONCE // block
    for index in range(len(blocks)):
        for start in range(0, outputs, width):
            columns = slice(start, start + width)
            values = np.ascontiguousarray(blocks[index, :, columns])
            shrinks[index, columns] = _best_shrinks(
                values, low[index, columns], high[index, columns], block_importance[index], spec
            )

    best_low = np.ascontiguousarray(np.moveaxis(low * shrinks, 0, axis))
    best_high = np.ascontiguousarray(np.moveaxis(high * shrinks, 0, axis))
    return covering_scale(best_low, best_high, spec, "search")


def _best_shrinks(values: Array, low: Array, high: Array, importance: Array, spec: OperandSpec) -> Array:
    """[columns]: the best factor on the range of each column of one block.

    `values` is [block, columns], `low` and `high` are [columns], and `importance` is [1, block].
    """
    errors = []
    for shrink in _SHRINKS:
        scale = covering_scale(low * shrink, high * shrink, spec, method="")
        zero_point = scale.zero_point.astype(np.float32)
        exact = values / scale.step
        # One buffer holds the rounded levels, then their error, then its square.
        error = np.rint(exact)
        np.clip(error, spec.format.low - zero_point, spec.format.high - zero_point, out=error)
        error -= exact
        np.square(error, out=error)
        error_in_steps = (importance @ error)[0]
        errors.append(error_in_steps * shrink**2)  # a step is proportional to `shrink`
    return _SHRINKS[np.argmin(errors, axis=0)]
