"""Estimating from a sample of a tensor's rows. A row holds all the channels at one position, such as one token."""

from collections.abc import Sequence

import numpy as np

from onnxq.numerics.arrays import Array

FEWEST_ROWS = 24
"""No rewrite or clipping is chosen from a smaller sample."""
_FLOOR = 0.01  # of the median channel's variance or gain
_LONGEST_ROW = 4  # times the median row's length


def row_count(rows: Sequence[Array]) -> int:
    """How many rows a sample has, over all its batches."""
    return sum(len(batch_rows) for batch_rows in rows)


def channel_variances(rows: Sequence[Array]) -> Array | None:
    """Each channel's variance, or None if the rows are too few or not finite."""
    if row_count(rows) < FEWEST_ROWS:
        return None
    sample = np.concatenate(rows)
    if not np.isfinite(sample).all():
        return None
    weighted = sample * row_weights(sample)[:, None]
    return floored(weighted.var(0, np.float64))


def row_weights(rows: Array) -> Array:
    """Factors that shorten the few huge rows, such as a decoder's first token. Only their relative error matters."""
    lengths = np.sqrt(np.einsum("rc,rc->r", rows, rows, dtype=np.float64))
    longest = _LONGEST_ROW * np.median(lengths[lengths > 0]) if lengths.any() else 1
    return (longest / np.maximum(lengths, longest)).astype(np.float32)


def rounded_at_random(count: float, random: np.random.Generator) -> int:
    """Rounded up or down at random, so that the counts of many runs still add up to the total."""
    return int(count + random.random())


def floored(squares: Array) -> Array:
    """Variances or gains, raised a little: a channel that is silent in these samples may not be in others."""
    return squares + _FLOOR * np.median(squares) + 1e-6 * squares.mean() + 1e-300
