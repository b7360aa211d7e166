"""Recall at 10 for embeddings: the share of a vector's ten nearest neighbours among 2,000 that are FP32's too.

It is estimated from any number of samples. Among fewer than 2,000, the ten nearest are far apart, and so too easy to
keep. So with 200 samples or more, recall is counted over the same share of them: the nearest 1 in 200. With fewer, it
is predicted from the ratio of each vector's error to its distance from its neighbours.
"""

import math
from copy import deepcopy

import numpy as np

from onnxq.numerics.arrays import Array
from onnxq.numerics.hits import Hits
from onnxq.numerics.intervals import SCORE_LEVEL, Interval

LEAST_SAMPLES = 6
_ONE_IN = 200  # ten among 2,000
_LEAST_NEIGHBOURS = 2
_POOL = 2000  # neighbours are sought among fewer than twice this many samples, so that memory stays flat
_QUERIES_AT_ONCE = 512
_TIE = 1e-6  # cosines that differ by no more count as equal

# A prediction goes by the neighbour at the nearest 1 in 16, so that it does not depend on the number of samples.
_PREDICTION_ONE_IN = 16
# Predicted recall is exp(-factor * error / distance). The factor is about 2 for vectors that spread in all directions,
# and less for those that lie in few. Clusters too small for the samples to show raise it.
_USUAL_FACTOR = 1.7
_LEAST_FACTOR = 0.7
_MOST_FACTOR = 2.4


class Neighbours:
    """Unit vectors from FP32 and from another model."""

    def __init__(self) -> None:
        self.samples = 0
        self._pairs: list[Array] = []
        self._hits = Hits()

    def add(self, pair: Array) -> None:
        """Take in one sample's two vectors, [2, dimensions], with FP32's first."""
        self.samples += 1
        self._pairs.append(pair.astype(np.float32))
        if len(self._pairs) >= 2 * _POOL:
            _count_kept(self._pairs[:_POOL], self._hits)
            del self._pairs[:_POOL]

    def kept(self) -> Interval:
        """The share of neighbours that are FP32's too, from 0 to 1, with its 95% interval."""
        if self.samples < _ONE_IN:
            return _predicted(self._pairs)
        hits = deepcopy(self._hits)
        _count_kept(self._pairs, hits)
        return hits.interval()


def _count_kept(pairs: list[Array], hits: Hits) -> None:
    """Add to `hits` which of each sample's neighbours are FP32's too. One that ties with FP32's farthest is a hit."""
    want, got = np.stack(pairs, 1)
    count = max(round(len(pairs) / _ONE_IN), _LEAST_NEIGHBOURS)
    for start in range(0, len(want), _QUERIES_AT_ONCE):
        fp32_cosines = _cosines(want, start)
        neighbours = np.argpartition(_cosines(got, start), -count)[:, -count:]
        fp32_farthest = np.partition(fp32_cosines, -count)[:, [-count]]
        is_kept = np.take_along_axis(fp32_cosines, neighbours, 1) >= fp32_farthest - _TIE
        for matches in is_kept:
            hits.add(matches)


def _cosines(vectors: Array, start: int) -> Array:
    """[queries, samples]: those of a batch of `vectors`, from `start` on, with all. None is its own neighbour."""
    cosines = vectors[start : start + _QUERIES_AT_ONCE] @ vectors.T
    np.fill_diagonal(cosines[:, start:], -np.inf)
    return cosines


def _predicted(pairs: list[Array]) -> Interval:
    """The recall that follows from errors and distances, for samples that are too few to count it."""
    from scipy.spatial.distance import cdist  # slow to import
    from scipy.special import stdtrit

    want, got = np.stack(pairs, 1).astype(np.float64)
    count = len(pairs)
    errors = got - want
    errors -= errors.mean(0)  # what moves all vectors alike changes no distance
    bessel_correction = math.sqrt(count / (count - 1))
    error_norms = np.linalg.norm(errors, axis=1) * bessel_correction
    distances = cdist(want, want)
    distances[distances**2 <= 2 * _TIE] = np.inf  # a sample itself, or a copy of it
    distances.sort(1)
    student_t = stdtrit(count - 1, SCORE_LEVEL)

    def error_over_distance(rank: int) -> tuple[float, float]:
        """The mean ratio and its margin of error, for the neighbour of this rank."""
        ratios = np.minimum(error_norms / distances[:, rank], 1)
        margin = student_t * ratios.std(ddof=1) / math.sqrt(count)
        return float(ratios.mean()), float(margin)

    usual, usual_margin = error_over_distance((count - 1) // _PREDICTION_ONE_IN)
    nearest, nearest_margin = error_over_distance(0)  # the very nearest neighbour shows any clusters
    return Interval(
        score=math.exp(-_USUAL_FACTOR * usual),
        low=math.exp(-_MOST_FACTOR * (nearest + nearest_margin)),
        high=math.exp(-_LEAST_FACTOR * max(usual - usual_margin, 0)),
        trials=count,
    )
