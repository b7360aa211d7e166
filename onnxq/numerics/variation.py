"""How much a tensor varies from sample to sample: a streaming sum of squares about each position's own mean."""

from typing import NamedTuple

import numpy as np

from onnxq.numerics.arrays import Array, dot


class SumOfSquares(NamedTuple):
    """Summed squared deviations from a mean. Divided by `freedom`, they are a variance."""

    squares: float
    freedom: float
    """Their degrees of freedom."""


class _Groups(NamedTuple):
    """Groups of values, each known by its mean and its count. `counts` broadcasts against `means`."""

    means: Array
    counts: Array


_NO_SQUARES = SumOfSquares(0.0, 0.0)


class Variation:
    """The running mean of each position of a tensor, and the deviations of new samples from it.

    Along an axis whose length differs between samples, such as that of tokens, the positions share one mean.
    """

    def __init__(self) -> None:
        self._seen: _Groups | None = None

    def add(self, values: Array, is_real: Array | None = None) -> SumOfSquares:
        """Take in one sample by Chan's parallel update, and return what it adds to the sum of squares.

        `is_real` has the shape of `values`, and is false for those to leave out.
        """
        if not values.size:
            return _NO_SQUARES
        seen = self._seen
        if seen is None:
            seen = _Groups(np.zeros(values.shape), counts=np.zeros(()))
        new = _Groups(values, counts=np.ones(()) if is_real is None else is_real)
        if values.ndim != seen.means.ndim:  # positions cannot be matched, so all lie along the first axis
            rank = max(seen.means.ndim, 1)
            seen = _flattened(seen, rank)
            new = _flattened(new, rank)

        varying_axes = tuple(axis for axis, length in enumerate(new.means.shape) if length != seen.means.shape[axis])
        seen, within_seen = _pooled(seen, varying_axes)
        new, within_new = _pooled(new, varying_axes)
        self._seen, between = _merged(seen, new)
        return SumOfSquares(
            squares=within_seen.squares + (within_new.squares + between.squares),
            freedom=within_seen.freedom + (within_new.freedom + between.freedom),
        )

    def between_positions(self) -> float:
        """The mean square by which the positions' means differ from one another."""
        if self._seen is None:
            return 0.0
        all_axes = tuple(range(self._seen.means.ndim))
        _, between = _pooled(self._seen, all_axes)
        return between.squares / between.freedom if between.freedom else 0.0


def _flattened(groups: _Groups, rank: int) -> _Groups:
    """The groups in the shape [n, 1, ..., 1], of this rank."""
    shape = (-1,) + (1,) * (rank - 1)
    counts = np.broadcast_to(groups.counts, groups.means.shape)
    return _Groups(groups.means.reshape(shape), counts.reshape(shape))


def _pooled(groups: _Groups, axes: tuple[int, ...]) -> tuple[_Groups, SumOfSquares]:
    """The groups joined along `axes`, which get the length 1, and the sum of squares between those joined."""
    if all(groups.means.shape[axis] == 1 for axis in axes):
        return groups, _NO_SQUARES
    counts = np.broadcast_to(groups.counts, groups.means.shape).astype(np.float64)
    totals = counts.sum(axes, keepdims=True)
    means = (groups.means * counts).sum(axes, keepdims=True) / np.maximum(totals, 1)
    deviations = groups.means - means
    squares = dot(np.ravel(deviations), np.ravel(deviations * counts))
    freedom = float(np.count_nonzero(counts) - np.count_nonzero(totals))
    return _Groups(means, totals), SumOfSquares(squares, freedom)


def _merged(old: _Groups, new: _Groups) -> tuple[_Groups, SumOfSquares]:
    """Two sets of groups of one shape, joined position by position, and the sum of squares between the two."""
    totals = old.counts + new.counts
    new_share = new.counts / np.maximum(totals, 1)
    gaps = new.means - old.means
    shifts = gaps * new_share
    squares = dot(np.ravel(gaps), np.ravel(shifts * old.counts))
    in_both = (old.counts > 0) & (new.counts > 0)
    freedom = float(np.mean(in_both)) * gaps.size
    return _Groups(old.means + shifts, totals), SumOfSquares(squares, freedom)
