"""Asking a model whether axis 0 of its inputs runs over samples."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxq.errors import Error
from onnxq.graph.ir import Model
from onnxq.runtime.session import Runtime, Session

_TOLERANCE = 1e-3  # of an output's largest magnitude


def rows_are_samples(model: Model, runtime: Runtime, feed: dict[str, Any], names: Sequence[str]) -> bool:
    """Whether two rows run together give what they give apart. The inputs in `names` have two rows."""
    session = Session(model, runtime, optimized=False)
    try:
        whole = session.run(feed)
        apart = [session.run(feed | {name: feed[name][row : row + 1] for name in names}) for row in (0, 1)]
    except Error:
        return False
    return all(_is_join(values, [run[name] for run in apart]) for name, values in whole.items())


def _is_join(whole: Any, rows: list[Any]) -> bool:
    if not isinstance(whole, np.ndarray) or whole.dtype.kind != "f":
        return True
    if rows[0].shape != rows[1].shape or rows[0].ndim != whole.ndim:
        return False
    axes = [axis for axis in range(whole.ndim) if whole.shape[axis] == 2 * rows[0].shape[axis]]
    joined = np.concatenate(rows, axes[0]) if axes else rows[0]
    slack = _TOLERANCE * np.abs(whole).max(initial=0, where=np.isfinite(whole))
    return joined.shape == whole.shape and np.allclose(joined, whole, _TOLERANCE, slack, equal_nan=True)
