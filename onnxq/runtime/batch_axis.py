"""Asking a model whether axis 0 of its inputs runs over samples.

It may as well be time. The user's own rows cannot tell: a recurrent layer gives the same for silence whether it is cut
up or not. So the model runs on two rows that are made to differ, apart and together.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from onnxq.errors import Error
from onnxq.graph.ir import Model, Node, Tensor
from onnxq.graph.layers import RECURRENT_OPS
from onnxq.graph.shapes import inferred_types
from onnxq.graph.taps import tap, tap_shape
from onnxq.numerics.arrays import Array
from onnxq.runtime.session import Runtime

Feed = dict[str, Any]

_ORDER = (0, 1, 0)  # each row comes both before and after the other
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
    for first, second in _row_pairs(feed, names):
        others = [second, *(first | {name: _other_integers(first[name])} for name in names if _is_index(feed[name]))]
        verdicts = {probe.keeps_apart(first, other) for other in others} - {None}
        if verdicts:
            return verdicts == {True}
    return False


class _Probe:
    """The model, with extra outputs that show what its own may hide."""

    def __init__(self, model: Model, runtime: Runtime, names: Sequence[str]) -> None:
        model = model.copy()
        for tensor in _floats_behind_other_outputs(model):
            tap(model, tensor, model.graph)
        self._names, self._outputs = names, [tensor.name for tensor in model.graph.outputs]
        mixing = [(node.inputs[0], axes) for node in model.graph.nodes if (axes := _mixed_axes(node))]
        self._mixed_axes = {tap_shape(model, tensor): axes for tensor, axes in mixing}
        self._session = runtime.open(model, optimized=False)

    def keeps_apart(self, *rows: Feed) -> bool | None:
        """Whether two rows give together what they give apart. None where these two cannot show it."""
        together = rows[0] | {name: np.concatenate([rows[index][name] for index in _ORDER]) for name in self._names}
        try:
            whole = self._session.run(together)
        except (Error, MemoryError):  # made-up values may be out of range
            return None
        try:
            first, second = (self._session.run(row) for row in rows)
        except Error:
            return False
        # A fast-decaying state or a dilated kernel hardly shows in the values of three rows, but it does in the shapes.
        if any((whole[name][axes] != first[name][axes]).any() for name, axes in self._mixed_axes.items()):
            return False
        verdicts = {_is_join(whole[name], first[name], second[name]) for name in self._outputs} - {None}
        return verdicts == {True} if verdicts else None


def _mixed_axes(node: Node) -> slice | None:
    """The axes of its first input along which a node carries values from one position to another."""
    if node.kind in RECURRENT_OPS:
        time = node.attrs.get("layout", 0)
        return slice(time, time + 1)
    return slice(2, None) if node.kind in _WINDOW_OPS else None


def _floats_behind_other_outputs(model: Model) -> Collection[Tensor]:
    """The last float tensors before outputs such as class indices, which stay the same under most changes."""
    pending = [tensor for tensor in model.graph.outputs if tensor.dtype is None or tensor.dtype.kind != "f"]
    types = inferred_types(model) if pending else {}
    found: dict[Tensor, None] = {}
    seen = set(pending)
    while pending:
        node = pending.pop().producer
        for tensor in node.inputs if node is not None and node.kind not in ("Shape", "Size") else ():
            if tensor not in seen and tensor.producer is not None:
                seen.add(tensor)
                dtype = types.get(tensor, (None,))[0]
                if dtype is not None and dtype.kind == "f":
                    found[tensor] = None
                else:
                    pending.append(tensor)
    return found


def _row_pairs(feed: Feed, names: Sequence[str]) -> Iterator[tuple[Feed, Feed]]:
    """Pairs of one-row feeds: noise at each level, and last the user's rows, for a model that takes no noise."""
    random = np.random.default_rng(0)

    def noise(like: Array, level: float) -> Array:
        # Positive, so that a logarithm or a root of it is finite.
        return np.asarray(random.random(like.shape) * (level if like.dtype.kind == "f" else 127), like.dtype)

    first, last = (feed | {name: feed[name][row] for name in names} for row in (slice(1), slice(-1, None)))
    signals = [name for name in names if feed[name].dtype.kind in "fiu" and not _is_index(feed[name])]
    # A gain or a gate of zero would hide what the rows do.
    zeros = [name for name, values in feed.items() if values.dtype.kind == "f" and not values.any()]
    for level in _NOISE_LEVELS if signals else ():
        loud = first | {name: noise(first[name], level) for name in (*zeros, *signals)}
        yield loud, loud | {name: noise(first[name], level / 4) for name in signals}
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


def _is_join(whole: Any, first: Any, second: Any) -> bool | None:
    """Whether an output is the two rows' outputs put together. None where it is, but they are alike."""
    if not isinstance(whole, np.ndarray):
        return None
    if first.shape != second.shape or first.ndim != whole.ndim:
        return False
    grown = [axis for axis in range(whole.ndim) if whole.shape[axis] != first.shape[axis]]
    # An output with no batch axis must be the same for each row: it may be a constant, but no sum over the rows.
    expected = [np.concatenate([(first, second)[index] for index in _ORDER], grown[0])] if grown else [first, second]
    if expected[0].shape != whole.shape:
        return False
    if whole.dtype.kind != "f":
        # Rounding can tip a near tie in a large map of classes.
        if any(np.count_nonzero(values != whole) > _TOLERANCE * whole.size for values in expected):
            return False
        return True if grown and (first != second).any() else None
    with np.errstate(all="ignore"):
        change = np.abs(first - second)
        # Only values that react set the magnitude, as masked logits would dwarf them.
        reacting = np.isfinite(change) & (change > 0)
        reaction = float(change.max(initial=0, where=reacting))
        counted = reacting if reaction else np.isfinite(change)
        magnitude = float(np.maximum(np.abs(first), np.abs(second)).max(initial=0, where=counted))
        precision = max(_ROUNDING, 2 * float(np.finfo(whole.dtype).eps))
        slack = max(precision * magnitude, min(_TOLERANCE * magnitude, _LEAK * reaction))
        if not all(np.allclose(values, whole, precision, slack, equal_nan=True) for values in expected):
            return False
    return True if grown and reaction > 10 * slack else None
