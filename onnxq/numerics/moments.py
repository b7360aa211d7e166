"""The mean and the covariance of a stream of rows, in bounded memory. GPTQ takes its Hessian from them."""

from dataclasses import dataclass, field

import numpy as np

from onnxq.numerics.arrays import Array, ceil_div


@dataclass
class Moments:
    """The running mean and block-diagonal covariance of the rows that a layer multiplies."""

    groups: int
    """Those of a grouped convolution. Each has a covariance of its own."""
    block: int
    """The covariance is kept in diagonal blocks at most this wide. With 0, only the mean is kept."""
    count: int = 0
    mean: Array = field(default_factory=lambda: np.zeros(()))
    """[groups, features of a group]"""
    scatters: list[Array] = field(default_factory=list)
    """The scatter matrix of each span, [groups, width, width]: the summed products of deviations from the mean."""
    waiting: list[Array] = field(default_factory=list)
    """Arrays of [rows, features] that `flush` has yet to take in."""

    @property
    def spans(self) -> list[slice]:
        """The features of each diagonal block. The blocks are about equally wide."""
        size = self.mean.shape[1]
        if not self.block:
            return []
        blocks = ceil_div(size, self.block)
        width = ceil_div(size, blocks)
        return [slice(start, start + width) for start in range(0, size, width)]

    def flush(self) -> None:
        """Take the waiting rows into the mean and the scatter matrices."""
        if any(len(rows) for rows in self.waiting):
            rows = np.concatenate(self.waiting)
            count = len(rows)
            rows = rows.reshape(count, self.groups, -1).swapaxes(0, 1)
            mean = rows.mean(1, np.float64)
            rows -= mean[:, None].astype(np.float32)
            self._absorb(count, mean, deviations=rows)
        self.waiting = []

    def merge(self, other: "Moments") -> None:
        self.waiting += [rows for rows in other.waiting if len(rows)]
        if not other.count:
            return
        no_rows = np.zeros((self.groups, 0, other.mean.shape[1]), np.float32)
        self._absorb(other.count, other.mean, deviations=no_rows)
        for scatter, other_scatter in zip(self.scatters, other.scatters, strict=True):
            scatter += other_scatter

    def _absorb(self, count: int, mean: Array, deviations: Array) -> None:
        """Chan's parallel update, for `count` more rows. Raw sums of products would lose float32's digits.

        `mean` is theirs, [groups, features], and `deviations` from it are [groups, rows, features].
        """
        gap = mean - self.mean
        total = self.count + count
        # The gap between the two means adds to the scatter as one more row would.
        gap_row = (gap * np.sqrt(self.count * count / total)).astype(np.float32)
        self.mean = self.mean + gap * count / total
        self.count = total
        if not self.block:
            return
        rows = np.concatenate([deviations, gap_row[:, None]], 1)
        for index, span in enumerate(self.spans):
            scatter = _scatter_of(rows[:, :, span])
            if index < len(self.scatters):
                self.scatters[index] += scatter
            else:
                self.scatters.append(scatter)


def _scatter_of(rows: Array) -> Array:
    """From [groups, rows, width] to [groups, width, width]."""
    if len(rows) == 1:  # numpy has a faster product for a single matrix and its own transpose
        return (rows[0].T @ rows[0])[None]
    return rows.swapaxes(1, 2) @ rows
