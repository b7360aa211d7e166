"""Asking a model whether axis 0 of its inputs runs over samples.

It may as well be time. The user's own rows cannot tell: a recurrent layer gives the same for silence whether it is cut
up or not. So the model runs on two rows that are made to differ, apart and together.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from onnxq.errors import Error
from onnxq.graph.ir import Model, Node, Tensor
from onnxq.graph.layers import RECURRENT_OPS
from onnxq.graph.shapes import inferred_types
from onnxq.graph.taps import tap, tap_shape
from onnxq.numerics.arrays import Array
from onnxq.runtime.ort_backends import Runtime

Feed = dict[str, Any]

_NOISE_LEVELS = (1.0, 255.0, 1 / 255)  # a model may ignore one level, and saturate on another
_ROUNDING = 1e-5  # of an output's magnitude: so much may differ between two orders of summing
_TOLERANCE = 1e-3  # of an output's magnitude
_LEAK = 1e-2  # of the difference between the two rows' outputs
_WINDOW_OPS = ("Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool")


def rows_are_samples(model: Model, runtime: Runtime, feed: Feed, names: Sequence[str]) -> bool:
    """Whether the rows of the inputs in `names` are separate samples. In `feed`, those have one row or two.

    They are if the outputs react to the rows, and no row affects another. Without that evidence the answer is no,
    as feeding a file whole is never wrong.
    """
    probe = _Probe(model, runtime, names)
    index_inputs = [name for name in names if _is_index(feed[name])]
    for first, second in _row_pairs(feed, names):
        partners = [second]
        for name in index_inputs:
            partners.append(first | {name: _other_integers(first[name])})
        verdict = _overall(probe.keeps_apart(first, partner) for partner in partners)
        if verdict is not None:
            return verdict
    return False


def _overall(verdicts: Iterable[bool | None]) -> bool | None:
    """Whether all the tests that showed anything said yes, or None if none showed anything."""
    shown = [verdict for verdict in verdicts if verdict is not None]
    return all(shown) if shown else None


class _Probe:
    """The model, with extra outputs that show what its own may hide."""

    def __init__(self, model: Model, runtime: Runtime, names: Sequence[str]) -> None:
        model = model.copy()
        for tensor in _floats_behind_other_outputs(model):
            tap(model, tensor, model.graph)
        self._names = names
        self._outputs = [tensor.name for tensor in model.graph.outputs]
        self._mixed_axes: dict[str, slice] = {}
        """For each added output, which is the shape of a node's input: the axes that the node mixes along."""
        for node in list(model.graph.nodes):
            axes = _mixed_axes(node)
            if axes is not None:
                self._mixed_axes[tap_shape(model, node.inputs[0])] = axes
        self._runner = runtime.open(model, optimized=False)

    def keeps_apart(self, first_row: Feed, second_row: Feed) -> bool | None:
        """Whether two rows give together what they give apart. None if these two cannot show it."""
        joined = {name: _interleaved(first_row[name], second_row[name], axis=0) for name in self._names}
        try:
            together = self._runner.run(first_row | joined)
        except (Error, MemoryError):  # made-up values may be out of range
            return None
        try:
            first = self._runner.run(first_row)
            second = self._runner.run(second_row)
        except Error:
            return False
        # A fast-decaying state or a dilated kernel hardly shows in the values of three rows, but it does in the shapes.
        for name, axes in self._mixed_axes.items():
            if (together[name][axes] != first[name][axes]).any():
                return False
        return _overall(_is_join(together[name], first[name], second[name]) for name in self._outputs)


def _interleaved(first: Array, second: Array, axis: int) -> Array:
    """Three rows, so that each of the two comes both before and after the other."""
    return np.concatenate([first, second, first], axis)


def _mixed_axes(node: Node) -> slice | None:
    """The axes of its first input along which a node carries values from one position to another."""
    if node.kind in RECURRENT_OPS:
        time = node.attrs.get("layout", 0)  # layout 1 puts the batch first
        return slice(time, time + 1)
    return slice(2, None) if node.kind in _WINDOW_OPS else None


def _floats_behind_other_outputs(model: Model) -> list[Tensor]:
    """The last float tensors before outputs such as class indices, which stay the same under most changes."""
    pending = [tensor for tensor in model.graph.outputs if not _is_float(tensor.dtype)]
    if not pending:
        return []
    types = inferred_types(model)
    found = []
    seen = set(pending)
    while pending:
        node = pending.pop().producer
        if node is None or node.kind in ("Shape", "Size"):
            continue
        for tensor in node.inputs:
            if tensor in seen or tensor.producer is None:
                continue
            seen.add(tensor)
            dtype = types[tensor][0] if tensor in types else None
            if _is_float(dtype):
                found.append(tensor)
            else:
                pending.append(tensor)
    return found


def _is_float(dtype: np.dtype[Any] | None) -> bool:
    return dtype is not None and dtype.kind == "f"


def _row_pairs(feed: Feed, names: Sequence[str]) -> Iterator[tuple[Feed, Feed]]:
    """Pairs of one-row feeds: noise at each level, and last the user's rows, for a model that takes no noise."""
    random = np.random.default_rng(0)

    def noise(like: Array, level: float) -> Array:
        # Positive, so that a logarithm or a root of it is finite.
        peak = level if like.dtype.kind == "f" else 127
        return np.asarray(random.random(like.shape) * peak, like.dtype)

    first = feed | {name: feed[name][:1] for name in names}
    last = feed | {name: feed[name][-1:] for name in names}
    signals = [name for name in names if feed[name].dtype.kind in "fiu" and not _is_index(feed[name])]
    # A gain or a gate of zero would hide what the rows do.
    zeros = [name for name, values in feed.items() if values.dtype.kind == "f" and not values.any()]
    if signals:
        for level in _NOISE_LEVELS:
            loud = first | {name: noise(first[name], level) for name in (*zeros, *signals)}
            quiet = loud | {name: noise(first[name], level / 4) for name in signals}
            yield loud, quiet
    yield first, last


def _is_index(values: Array) -> bool:
    """Whether an input holds tokens, lengths or a mask. Narrower integers are pixels or audio."""
    return values.dtype.kind == "b" or (values.dtype.kind in "iu" and values.dtype.itemsize > 2)


def _other_integers(row: Array) -> Array:
    """The row with its second half changed, as padding would. Halved tokens and lengths stay in range."""
    changed = row.flatten()
    tail = changed[changed.size // 2 :]
    tail[:] = np.where(tail == 0, 1, tail // 2)
    return changed.reshape(row.shape)


def _is_join(together: Any, first: Any, second: Any) -> bool | None:
    """Whether an output for both rows is just the rows' own outputs. None if it is, but they are too alike to tell."""
    if not isinstance(together, np.ndarray):
        return None
    if first.shape != second.shape or first.ndim != together.ndim:
        return False
    grown_axes = [axis for axis in range(together.ndim) if together.shape[axis] != first.shape[axis]]
    # An output with no batch axis must be the same for each row: it may be a constant, but no sum over the rows.
    expected = [_interleaved(first, second, grown_axes[0])] if grown_axes else [first, second]
    if expected[0].shape != together.shape:
        return False

    if together.dtype.kind == "f":
        reaction, slack = _reaction_and_slack(first, second, _precision(together))
        with np.errstate(all="ignore"):
            matches = all(
                np.allclose(values, together, rtol=_precision(together), atol=slack, equal_nan=True)
                for values in expected
            )
        rows_differ = reaction > 10 * slack
    else:
        # Rounding can tip a near tie in a large map of classes.
        most_mismatches = _TOLERANCE * together.size
        matches = all(np.count_nonzero(values != together) <= most_mismatches for values in expected)
        rows_differ = (first != second).any()
    if not matches:
        return False
    return True if grown_axes and rows_differ else None


def _precision(values: Array) -> float:
    """The relative error that rounding alone explains."""
    return max(_ROUNDING, 2 * float(np.finfo(values.dtype).eps))


def _reaction_and_slack(first: Array, second: Array, precision: float) -> tuple[float, float]:
    """How far two rows' outputs are apart, and how large an error is no sign that one row affects the other."""
    with np.errstate(all="ignore"):
        change = np.abs(first - second)
        # Only values that react set the magnitude, as masked logits would dwarf them.
        reacting = np.isfinite(change) & (change > 0)
        reaction = float(change.max(initial=0, where=reacting))
        counted = reacting if reaction else np.isfinite(change)
        magnitude = float(np.maximum(np.abs(first), np.abs(second)).max(initial=0, where=counted))
    tolerated = min(_TOLERANCE * magnitude, _LEAK * reaction)
    return reaction, max(precision * magnitude, tolerated)
