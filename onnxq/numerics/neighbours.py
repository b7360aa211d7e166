"""How many of its ten nearest neighbours, among 2,000 vectors, a vector keeps. Any number of samples estimates it.

Neighbours among few samples are far apart, and so easy to keep. With hundreds, the same share of them is taken: the
nearest 1 in 200. With fewer, the loss follows from each vector's error, beside the distance to its nearest neighbour.
"""

import math
from copy import deepcopy

import numpy as np

from onnxq.numerics.arrays import Array
from onnxq.numerics.hits import Hits
from onnxq.numerics.intervals import SCORE_LEVEL, Interval

LEAST_SAMPLES = 6
_ONE_IN = 200
_LEAST_NEIGHBOURS = 2
_POOL = 2000  # neighbours are sought among fewer than twice this many samples, so that memory stays flat
_USUAL_SAMPLES = 16  # the estimate goes by the nearest 1 in 16, so that it does not hang on the number of samples
_BLOCK = 512
_TIE = 1e-6
# The loss, as a multiple of error over distance. It is about 2 for vectors that spread in all directions, and less
# for those that lie in few. Clusters too small for the samples to show raise it.
_LOSS_PER_ERROR, _LEAST_LOSS_PER_ERROR, _MOST_LOSS_PER_ERROR = 1.7, 0.7, 2.4


class Neighbours:
    """Unit vectors from FP32 and from another model."""

    def __init__(self) -> None:
        self.samples = 0
        self._pairs: list[Array] = []
        self._hits = Hits()

    def add(self, pair: Array) -> None:
        """Take in one sample's two vectors, FP32's first."""
        self.samples += 1
        self._pairs.append(pair.astype(np.float32))
        if len(self._pairs) >= 2 * _POOL:
            _count_kept(self._pairs[:_POOL], self._hits)
            del self._pairs[:_POOL]

    def kept(self) -> Interval:
        """The share of neighbours that are FP32's."""
        if self.samples < _ONE_IN:
            return _estimated(self._pairs)
        hits = deepcopy(self._hits)
        _count_kept(self._pairs, hits)
        return hits.interval()


def _count_kept(pairs: list[Array], hits: Hits) -> None:
    """Note which of each sample's neighbours are among FP32's. One that ties with the last of those counts."""
    want, got = np.stack(pairs, 1)
    count = max(round(len(pairs) / _ONE_IN), _LEAST_NEIGHBOURS)
    for start in range(0, len(want), _BLOCK):
        true, found = (vectors[start : start + _BLOCK] @ vectors.T for vectors in (want, got))
        for similarities in (true, found):
            np.fill_diagonal(similarities[:, start:], -np.inf)
        nearest = np.argpartition(found, -count)[:, -count:]
        least = np.partition(true, -count)[:, [-count]]
        for matches in np.take_along_axis(true, nearest, 1) >= least - _TIE:
            hits.add(matches)


def _estimated(pairs: list[Array]) -> Interval:
    from scipy.spatial.distance import cdist  # slow to import
    from scipy.special import stdtrit

    want, got = np.stack(pairs, 1).astype(np.float64)
    count = len(pairs)
    errors = got - want
    errors -= errors.mean(0)  # what moves all vectors alike changes no distance
    sizes = np.linalg.norm(errors, axis=1) * math.sqrt(count / (count - 1))
    distances = cdist(want, want)
    distances[distances**2 <= 2 * _TIE] = np.inf  # a sample itself, or a copy of it
    distances.sort(1)

    def error_over_distance(rank: int) -> tuple[float, float]:
        """The mean and its margin, for the neighbour of this rank."""
        ratios = np.minimum(sizes / distances[:, rank], 1)
        return float(ratios.mean()), float(stdtrit(count - 1, SCORE_LEVEL) * ratios.std(ddof=1) / math.sqrt(count))

    usual, margin = error_over_distance((count - 1) // _USUAL_SAMPLES)
    score = math.exp(-_LOSS_PER_ERROR * usual)
    high = math.exp(-_LEAST_LOSS_PER_ERROR * max(usual - margin, 0))
    low = math.exp(-_MOST_LOSS_PER_ERROR * sum(error_over_distance(0)))  # the very nearest shows any clusters
    return Interval(score, low, high, count)
