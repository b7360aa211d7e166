"""A logarithmic histogram of a tensor's magnitudes, which merges exactly.

A magnitude's bin is the top bits of its float32 form, so the bins are fixed before any value is seen, and no bin is
wider than 0.2% of the values in it. Counts are integers: any order, batching or sharding gives the same histogram.

Binning every value would cost more than running the model. So a large sample is split in two. Its tail, the largest
values, is counted in full, as it decides the range. Of the bulk, about every eleventh value is counted eleven times.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from onnxq.numerics.arrays import Array, prefix_sums

_MANTISSA_BITS = 9
_SHIFT = 23 - _MANTISSA_BITS  # from a float32's bits to its bin
_WITHOUT_SIGN = np.int32(0x7FFFFFFF)
_MOST_BINS = 24 << _MANTISSA_BITS  # 24 octaves. Magnitudes further under the largest are pooled in the first bin
FEW = 1024
"""Up to so many values are counted one by one, which is quicker than making the thousands of bins that they span."""
_LARGE_SAMPLE = 1 << 16  # values. A sample with more is split into a tail and a bulk
_TAIL_ONE_IN = 128  # the tail is about one value in so many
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
    """[bins], from `first_bin` on."""

    @property
    def amax(self) -> float:
        return max(-self.low, self.high, 0.0)

    @property
    def total(self) -> int:
        return self.zeros + int(self.counts.sum())

    @property
    def edges(self) -> Array:
        """[bins + 1]: the magnitude at which each bin starts, and then `amax`."""
        bins = np.arange(self.first_bin, self.first_bin + len(self.counts), dtype=np.uint32)
        starts = (bins << _SHIFT).view(np.float32)
        return np.append(starts.astype(np.float64), self.amax)

    def count_below(self, limits: Array | float) -> Array:
        """How many magnitudes are under each limit, zeros aside, if they lie evenly inside each bin."""
        return np.asarray(np.interp(limits, self.edges, prefix_sums(self.counts)))

    def add(self, values: Array, samples: int = 1) -> None:
        """Count the finite ones of `values`, which come from a batch of so many samples."""
        values = np.asarray(values, np.float32)
        if values.size <= FEW:
            self._add_few(values.reshape(-1))
            return
        if values.size % samples or values.size <= _LARGE_SAMPLE * samples:
            self.merge(_histogram_of(values.reshape(-1)))
            return
        if samples > 1 and samples in values.shape:
            values = np.moveaxis(values, values.shape.index(samples), 0)  # the batch axis need not come first
        for sample in values.reshape(samples, -1):
            self._add_large(sample)

    def merge(self, other: "Histogram") -> None:
        self.low = min(self.low, other.low)
        self.high = max(self.high, other.high)
        self.zeros += other.zeros
        if len(other.counts):
            self._cover(other.first_bin, other.first_bin + len(other.counts))
            self._add_counts(other.first_bin, other.counts)

    def _cover(self, first: int, end: int) -> None:
        """Grow to include the bins from `first` up to `end`, as far as `_MOST_BINS` allows."""
        old_first = self.first_bin
        old_counts = self.counts
        old_end = old_first + len(old_counts)
        if len(old_counts):
            first = min(first, old_first)
            end = max(end, old_end)
        first = max(first, end - _MOST_BINS)
        if first != old_first or end != old_end:
            self.first_bin = first
            self.counts = np.zeros(end - first, np.int64)
            self._add_counts(old_first, old_counts)

    def _add_counts(self, first: int, counts: Array) -> None:
        """Add counts that start at the bin `first`. Those under `first_bin` are pooled in it."""
        start = first - self.first_bin
        if start < 0:
            pooled = -start
            self.counts[0] += counts[:pooled].sum()
            counts = counts[pooled:]
            start = 0
        self.counts[start : start + len(counts)] += counts

    def _add_few(self, values: Array) -> None:
        values = values[np.isfinite(values)]
        if not values.size:
            return
        self.low = min(self.low, float(values.min()))
        self.high = max(self.high, float(values.max()))
        magnitudes = np.abs(values[values != 0])
        bins = magnitudes.view(np.int32) >> _SHIFT
        self.zeros += values.size - bins.size
        if bins.size:
            self._cover(int(bins.min()), int(bins.max()) + 1)
            np.add.at(self.counts, np.maximum(bins - self.first_bin, 0), 1)

    def _add_large(self, values: Array) -> None:
        """Count one sample, [n]: its tail in full, and its bulk from a strided subsample."""
        low = float(values.min())
        if not math.isfinite(low):
            self.merge(_histogram_of(values))
            return
        stride = next((prime for prime in _STRIDES if values.size % prime), _STRIDES[-1])
        subsample = _histogram_of(np.ascontiguousarray(values[::stride]))
        bulk_bins, tail_start = _split_off_tail(subsample)

        in_tail = values >= tail_start
        if low <= -tail_start:
            in_tail |= values <= -tail_start
        tail = _histogram_of(values.compress(in_tail))
        high = tail.high
        if high <= 0:  # the tail has no positive value, so the greatest is in the bulk
            high = float(values.max(where=values < np.inf, initial=low))

        bulk_counts = subsample.counts[:bulk_bins] * stride
        bulk = Histogram(low, high, zeros=subsample.zeros * stride, first_bin=subsample.first_bin, counts=bulk_counts)
        self.merge(tail)
        self.merge(bulk)


def _split_off_tail(histogram: Histogram) -> tuple[int, np.float32]:
    """How many of the bins are the bulk, and the magnitude at which the tail starts."""
    counts_from_top = np.cumsum(histogram.counts[::-1])
    tail_bins = int(np.searchsorted(counts_from_top, histogram.total // _TAIL_ONE_IN)) + 1
    bulk_bins = max(len(histogram.counts) - tail_bins, 0)
    if not bulk_bins:  # nearly all values are zeros, and the tail is all the others
        return 0, np.finfo(np.float32).smallest_subnormal
    start_bits = (histogram.first_bin + bulk_bins) << _SHIFT
    return bulk_bins, np.uint32(start_bits).view(np.float32)


def _histogram_of(values: Array) -> Histogram:
    """The histogram of every finite one of `values`, which is [n] of float32."""
    if not values.size:
        return Histogram()
    low = float(values.min())
    high = float(values.max())
    if not math.isfinite(high - low):
        return _histogram_of(values[np.isfinite(values)])
    if low == high == 0:
        return Histogram(low, high, zeros=values.size)

    bits = values.view(np.int32) & _WITHOUT_SIGN
    amax_bits = int(np.float32(max(-low, high)).view(np.int32))
    last_bin = amax_bits >> _SHIFT
    lowest_allowed_bin = max(last_bin + 1 - _MOST_BINS, 0)
    first_bin = max(int(bits.min()) >> _SHIFT, lowest_allowed_bin)
    pools = first_bin == lowest_allowed_bin  # only then can there be zeros, or magnitudes under the first bin
    zeros = int(np.count_nonzero(bits == 0)) if pools else 0

    # In place, each value's bits become its index in `counts`.
    bits >>= _SHIFT
    bits -= first_bin
    if pools:
        bits.clip(0, _MOST_BINS, out=bits)
    counts = np.bincount(bits)
    counts[0] -= zeros  # counting the zeros and taking them out again is quicker than leaving them out
    leading_empty = int((counts != 0).argmax())
    return Histogram(low, high, zeros=zeros, first_bin=first_bin + leading_empty, counts=counts[leading_empty:])


@dataclass
class Statistics:
    """What a pass over the samples measured: a histogram for each quantized tensor, and FP16's ranges."""

    samples: int = 0
    histograms: dict[str, Histogram] = field(default_factory=dict)
    magnitudes: dict[str, float] = field(default_factory=dict)
    """The largest magnitude in each float tensor, which says whether FP16 can hold it."""
    uncounted: dict[str, Array] = field(default_factory=dict)
    """In the statistics of one batch: the values of tensors with at most `FEW`. `merge` counts them."""

    @staticmethod
    def empty(names: Iterable[str]) -> "Statistics":
        return Statistics(histograms={name: Histogram() for name in names})

    def add_tensors_of(self, other: "Statistics") -> None:
        """Take in what the same samples gave in another section of the model."""
        self.samples = other.samples
        self.histograms |= other.histograms
        self.magnitudes |= other.magnitudes

    def merge(self, other: "Statistics") -> None:
        self.samples += other.samples
        for name, histogram in other.histograms.items():
            self.histograms.setdefault(name, Histogram()).merge(histogram)
        for name, values in other.uncounted.items():
            self.histograms.setdefault(name, Histogram()).add(values)
        for name, magnitude in other.magnitudes.items():
            self.magnitudes[name] = max(self.magnitudes.get(name, 0.0), magnitude)
