"""Made-up samples that show what clipping will cost on fresh data. They only ever lower the bound on SQNR.

The few samples that judge a model seldom leave the calibrated ranges, and a thousand fresh ones will. Two kinds of
sample stand in for those. The *peak* is the largest sample, scaled up by as much as the data's tail suggests. *Blends*
are new combinations of two samples, with the data's mean and covariance, which reach new extremes in inner tensors.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from onnxq.data.batch import Batch, can_join, joined
from onnxq.errors import Error
from onnxq.evaluation.reference import Reference, ReferenceRun
from onnxq.numerics.arrays import Array, as_array, largest_magnitude
from onnxq.numerics.sqnr_bound import peak_growth, tail_exponent
from onnxq.runtime.runner import Runner

_LEAST_VALUES = 8  # a smaller input is a setting, such as a threshold or a length
_MOST_BLENDED_VALUES = 4096  # a larger sample has so many values that its clipping is much like any other's
_BLENDS = 256
_UNJOINED_BLENDS = 64  # where each takes a run of its own
_LEAST_BLENDED = 4  # samples to blend from
_LEAST_LEVELS = 16  # an input with fewer is a mask or a code
_LEAST_GROWTH = 1.05
_LEAST_OFFSET = 4  # standard deviations


@dataclass(frozen=True)
class Stress:
    """The reference's results for the made-up samples."""

    tail_exponent: float = 0.0
    peaks: Sequence[ReferenceRun] = ()
    blends: Sequence[ReferenceRun] = ()

    @property
    def runs(self) -> list[ReferenceRun]:
        return [*self.peaks, *self.blends]


class StressSource:
    """What the made-up samples are made from: each float input's peaks, its largest run, and some small runs."""

    def __init__(self, batches: Iterable[Batch] = ()) -> None:
        self._peaks: dict[str, list[float]] = {}
        self._largest_peak: dict[str, float] = {}
        self._largest_batch: dict[str, Batch] = {}
        self._offsets: dict[str, float] = {}
        self._small: list[Batch] = []
        for batch in batches:
            self.add(batch)

    def __bool__(self) -> bool:
        return bool(self._peaks)

    def add(self, batch: Batch) -> None:
        for part in batch.joined_from or [batch]:
            arrays = {name: values for name, values in part.feed.items() if isinstance(values, np.ndarray)}
            for name, values in arrays.items():
                if values.dtype.kind == "f" and values.size >= _LEAST_VALUES:
                    self._add_peak(name, part)
            size = sum(values.size for values in arrays.values())
            is_small = arrays.keys() == part.feed.keys() and size <= _MOST_BLENDED_VALUES
            if is_small and len(self._small) < _BLENDS:
                self._small.append(part)

    def stress(self, reference: Reference, get_runner: Callable[[], Runner], mask: str | None) -> Stress:
        """The reference's results for those of the made-up samples that it can take."""
        exponents = {name: tail_exponent(np.array(peaks)) for name, peaks in self._peaks.items()}
        if not exponents:
            return Stress()
        heaviest = max(exponents, key=exponents.__getitem__)
        blends = self._blends(mask)
        blend_runs = []
        if blends and all(can_join(blends[0], other) for other in blends):
            # One run is far quicker, and only their total error is needed.
            blend_runs = _usable_runs(reference, get_runner, [replace(joined(blends), count=1)])
        peak_runs = []
        growth = peak_growth(exponents[heaviest], len(self._peaks[heaviest]))
        if growth >= _LEAST_GROWTH:
            peak_runs = _usable_runs(reference, get_runner, [self._grown_peak(heaviest, growth)])
        if not blend_runs:
            blend_runs = _usable_runs(reference, get_runner, blends[:_UNJOINED_BLENDS])
        return Stress(exponents[heaviest], peak_runs, blend_runs)

    def _add_peak(self, name: str, batch: Batch) -> None:
        values = batch.feed[name]
        offset = self._offsets.setdefault(name, _offset(values))
        peak = float(largest_magnitude(values - offset))
        self._peaks.setdefault(name, []).append(peak)
        if name not in self._largest_peak or peak > self._largest_peak[name]:
            self._largest_peak[name] = peak
            self._largest_batch[name] = batch

    def _grown_peak(self, name: str, growth: float) -> Batch:
        """The batch in which an input is largest, with that input scaled up about its offset."""
        largest = self._largest_batch[name]
        offset = self._offsets[name]
        with np.errstate(over="ignore"):
            grown = offset + (largest.feed[name] - offset) * growth
        return replace(largest, feed=largest.feed | {name: grown})

    def _blends(self, mask: str | None) -> list[Batch]:
        """Blends of random pairs of the small samples.

        An input that cannot be blended, such as a code, is that of the first of the pair. There are no blends where
        padding differs, as one sample's padding would be blended into another's tokens.
        """
        count = len(self._small)
        shapes = {tuple(values.shape for values in batch.feed.values()) for batch in self._small}
        if count < _LEAST_BLENDED or len(shapes) > 1:
            return []
        generator = np.random.default_rng(0)
        first = generator.integers(count, size=_BLENDS)
        second = (first + generator.integers(1, count, size=_BLENDS)) % count
        blended = {}
        for name in self._small[0].feed:
            values = np.stack([batch.feed[name] for batch in self._small])
            varies = (values != values[0]).any()
            if not varies:
                continue
            if name == mask:
                return []
            if values.dtype.kind == "f" and len(np.unique(values)) >= _LEAST_LEVELS:
                blended[name] = _blended(values, first, second, generator)
        if not blended:
            return []
        parents = [self._small[index] for index in first]
        feeds = [{name: np.asarray(values[index]) for name, values in blended.items()} for index in range(_BLENDS)]
        return [replace(parent, feed=parent.feed | feed) for parent, feed in zip(parents, feeds, strict=True)]


def _usable_runs(
    reference: Reference, get_runner: Callable[[], Runner], batches: Iterable[Batch]
) -> list[ReferenceRun]:
    """The reference's results for the batches on which it neither fails nor gives NaN."""
    runs = []
    for batch in batches:
        with suppress(Error, MemoryError):  # made-up values may ask for any size
            run = reference.run_on(get_runner(), batch)
            outputs = map(as_array, run.outputs.values())
            if not any(values.dtype.kind == "f" and np.isnan(values).any() for values in outputs):
                runs.append(run)
    return runs


def _blended(values: Array, first: Array, second: Array, generator: np.random.Generator) -> Array:
    """New samples with the mean and the covariance of `values`.

    Few samples span few directions, and fresh ones will take others. So each position also gets a part of its own, by
    as much as the correlations between the positions could be chance (Schäfer and Strimmer's shrinkage).
    """
    count = len(values)
    mean = values.mean(0, np.float64)
    deviations = (values - mean).reshape(count, -1)
    sizes = np.linalg.norm(deviations, axis=0)
    units = deviations[:, sizes > 0] / sizes[sizes > 0]
    positions = units.shape[1]
    correlations = np.square(units @ units.T).sum() - positions
    shrinkage = min(positions * (positions - 1) / (count - 1) / max(correlations, 1e-9), 1)
    together = (deviations[first] + deviations[second]) / 2**0.5
    apart = np.take_along_axis(deviations, generator.integers(count, size=together.shape), 0)
    new = np.sqrt(1 - shrinkage) * together + np.sqrt(shrinkage) * apart
    new *= np.sqrt((count + 1) / (count - 1))  # fresh samples lie further from these samples' mean than they do
    return (mean + new.reshape(-1, *mean.shape)).clip(values.min(), values.max()).astype(values.dtype)


def _offset(values: Array) -> float:
    """The level that an input varies about, such as a pressure's, where that is far from zero."""
    with np.errstate(all="ignore"):
        mean = float(values.mean(dtype=np.float64))
        deviation = float(values.std(dtype=np.float64))
    is_far = deviation > 0 and abs(mean) > _LEAST_OFFSET * deviation
    return mean if is_far else 0.0
