"""A summary of a tensor's values that merges exactly.

A magnitude's bin is the top bits of its float32 form, so the bins are fixed before any value is seen, and no bin is
wider than 0.2% of the values in it. Counts are integers: any order, batching or sharding gives the same histogram.

Binning every value would cost more than running the model. So in a large tensor, each sample's largest values are all
counted, as they decide the range, and of the rest about every eleventh stands for its neighbours.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from onnxq.numerics.arrays import Array

_MANTISSA_BITS = 9
_SHIFT = 23 - _MANTISSA_BITS
# Magnitudes this many bins (24 octaves) under the largest are pooled, which bounds the size.
_SPAN = 24 << _MANTISSA_BITS
FEW = 1024
"""Up to so many values cost less to count one by one than the thousands of bins that they span."""
_MOST_COUNTED_WHOLE = 1 << 16  # values in one sample of a tensor
_TAIL_SHARE = 128
_STRIDES = (11, 13, 17, 19, 23)  # primes, so that one of them is out of step with every axis


@dataclass
class Histogram:
    """The counts of a tensor's magnitudes in logarithmic bins, with its least and greatest value."""

    low: float = math.inf
    high: float = -math.inf
    zeros: int = 0
    """Exact zeros are counted apart: ReLU makes many, and every number format holds them exactly."""
    first_bin: int = 0
    counts: Array = field(default_factory=lambda: np.zeros(0, np.int64))

    @property
    def amax(self) -> float:
        return max(-self.low, self.high, 0.0)

    @property
    def total(self) -> int:
        return self.zeros + int(self.counts.sum())

    @property
    def edges(self) -> Array:
        """The magnitudes at which the bins start, and the largest magnitude after them."""
        bits = np.arange(self.first_bin, self.first_bin + len(self.counts), dtype=np.uint32) << _SHIFT
        return np.append(bits.view(np.float32).astype(np.float64), self.amax)

    def count_below(self, limits: Array | float) -> Array:
        """How many magnitudes are under each limit, zeros aside, if they lie evenly inside each bin."""
        return np.interp(limits, self.edges, np.append(0, np.cumsum(self.counts)))

    def add(self, values: Array, samples: int = 1) -> None:
        """Count the finite ones of `values`, which come from a batch of so many samples."""
        values = np.asarray(values, np.float32)
        if values.size <= FEW:
            self._add_few(values.reshape(-1))
            return
        if values.size % samples or values.size <= _MOST_COUNTED_WHOLE * samples:
            self.merge(_histogram_of(values.reshape(-1)))
            return
        if samples > 1 and samples in values.shape:
            values = np.moveaxis(values, values.shape.index(samples), 0)
        for sample in values.reshape(samples, -1):
            self._add_large(sample)

    def merge(self, other: "Histogram") -> None:
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        self.zeros += other.zeros
        if len(other.counts):
            self._cover(other.first_bin, other.first_bin + len(other.counts))
            self._add_counts(other.first_bin, other.counts)

    def _cover(self, first: int, end: int) -> None:
        old_first, old = self.first_bin, self.counts
        if len(old):
            first, end = min(first, old_first), max(end, old_first + len(old))
        first = max(first, end - _SPAN)
        if (first, end - first) != (old_first, len(old)):
            self.first_bin, self.counts = first, np.zeros(end - first, np.int64)
            self._add_counts(old_first, old)

    def _add_counts(self, first: int, counts: Array) -> None:
        pooled, start = min(max(self.first_bin - first, 0), len(counts)), max(first - self.first_bin, 0)
        self.counts[0] += counts[:pooled].sum() if pooled else 0
        self.counts[start : start + len(counts) - pooled] += counts[pooled:]

    def _add_few(self, values: Array) -> None:
        values = values[np.isfinite(values)]
        if values.size:
            self.low, self.high = min(self.low, float(values.min())), max(self.high, float(values.max()))
            bins = np.abs(values[values != 0]).view(np.int32) >> _SHIFT
            self.zeros += values.size - bins.size
            if bins.size:
                self._cover(int(bins.min()), int(bins.max()) + 1)
                np.add.at(self.counts, np.maximum(bins - self.first_bin, 0), 1)

    def _add_large(self, values: Array) -> None:
        low = float(values.min())
        if not math.isfinite(low):
            self.merge(_histogram_of(values))
            return
        stride = next((prime for prime in _STRIDES if values.size % prime), _STRIDES[-1])
        rest = _histogram_of(np.ascontiguousarray(values[::stride]))
        # The tail starts at the bin above which these hold their share. With mostly zeros, it is all the others.
        from_top = int(np.searchsorted(np.cumsum(rest.counts[::-1]), rest.total // _TAIL_SHARE))
        kept = max(len(rest.counts) - 1 - from_top, 0)
        limit = np.uint32((rest.first_bin + kept) << _SHIFT if kept else 1).view(np.float32)
        in_tail = values >= limit
        if low <= -limit:
            in_tail |= values <= -limit
        tail = _histogram_of(values.compress(in_tail))
        high = tail.high if tail.high > 0 else float(values.max(where=values < np.inf, initial=low))
        self.merge(tail)
        self.merge(Histogram(low, high, rest.zeros * stride, rest.first_bin, rest.counts[:kept] * stride))


def _histogram_of(values: Array) -> Histogram:
    if not values.size:
        return Histogram()
    low, high = float(values.min()), float(values.max())
    if not math.isfinite(high - low):
        return _histogram_of(values[np.isfinite(values)])
    if not (low or high):
        return Histogram(low, high, values.size)
    bits = values.view(np.int32) & np.int32(0x7FFFFFFF)
    floor = max((int(np.float32(max(-low, high)).view(np.int32)) >> _SHIFT) + 1 - _SPAN, 0)
    first = max(int(bits.min()) >> _SHIFT, floor)
    zeros = int(np.count_nonzero(bits == 0)) if first == floor else 0
    bits >>= _SHIFT
    bits -= first
    # Counting the zeros in the first bin and taking them out again is quicker than leaving them out.
    counts = np.bincount(bits.clip(0, _SPAN, out=bits) if first == floor else bits)
    counts[0] -= zeros
    empty = int((counts != 0).argmax())
    return Histogram(low, high, zeros, first + empty, counts[empty:])


@dataclass
class Statistics:
    """What a pass over the samples measured: a histogram for each quantized tensor, and FP16's ranges."""

    samples: int = 0
    histograms: dict[str, Histogram] = field(default_factory=dict)
    magnitudes: dict[str, float] = field(default_factory=dict)
    """The largest magnitude in each float tensor, which says whether FP16 can hold it."""
    uncounted: dict[str, Array] = field(default_factory=dict)
    """In the statistics of one batch: the tensors with few values, which are counted as it is merged."""

    @staticmethod
    def empty(names: Iterable[str]) -> "Statistics":
        return Statistics(histograms={name: Histogram() for name in names})

    def merge(self, other: "Statistics") -> None:
        self.samples += other.samples
        for name, histogram in other.histograms.items():
            self.histograms.setdefault(name, Histogram()).merge(histogram)
        for name, values in other.uncounted.items():
            self.histograms.setdefault(name, Histogram()).add(values)
        for name, magnitude in other.magnitudes.items():
            self.magnitudes[name] = max(self.magnitudes.get(name, 0.0), magnitude)
