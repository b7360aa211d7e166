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
from onnxq.numerics.intervals import peak_growth, tail_exponent
from onnxq.runtime.session import Session

_LEAST_VALUES = 8  # a smaller input is a setting, such as a threshold or a length
_MOST_BLENDED_VALUES = 4096  # a larger sample has so many values that its clipping is much like any other's
_BLENDS, _UNJOINED_BLENDS, _LEAST_BLENDED = 256, 64, 4
_LEAST_LEVELS = 16  # an input with fewer is a mask or a code
_LEAST_GROWTH = 1.05
_LEAST_OFFSET = 4  # standard deviations


@dataclass(frozen=True)
class Stress:
    """The reference's results for the made-up samples."""

    tail_exponent: float = 0.0
    peaks: Sequence[ReferenceRun] = ()
    blends: Sequence[ReferenceRun] = ()


class StressSource:
    """What the made-up samples are made from: each float input's peaks, its largest run, and some small runs."""

    def __init__(self, batches: Iterable[Batch] = ()) -> None:
        self._peaks: dict[str, list[float]] = {}
        self._largest: dict[str, tuple[float, Batch]] = {}
        self._offsets: dict[str, float] = {}
        self._small: list[Batch] = []
        for batch in batches:
            self.add(batch)

    def __bool__(self) -> bool:
        return bool(self._peaks)

    def add(self, batch: Batch) -> None:
        for one in batch.joined_from or [batch]:
            arrays = {name: values for name, values in one.feed.items() if isinstance(values, np.ndarray)}
            for name, values in arrays.items():
                if values.dtype.kind == "f" and values.size >= _LEAST_VALUES:
                    offset = self._offsets.setdefault(name, _offset(values))
                    peak = float(largest_magnitude(values - offset))
                    self._peaks.setdefault(name, []).append(peak)
                    if name not in self._largest or peak > self._largest[name][0]:
                        self._largest[name] = peak, one
            is_small = arrays.keys() == one.feed.keys() and sum(map(np.size, arrays.values())) <= _MOST_BLENDED_VALUES
            self._small += [one] if is_small and len(self._small) < _BLENDS else []

    def stress(self, reference: Reference, open_session: Callable[[], Session], mask: str | None) -> Stress:
        """The reference's results for those of the made-up samples that it can take."""

        def runs(batches: Iterable[Batch]) -> list[ReferenceRun]:
            found = []
            for batch in batches:
                with suppress(Error, MemoryError):  # made-up values may ask for any size
                    run = reference.run_of(batch, reference.picked(open_session().run(batch.feed)))
                    if not any(x.dtype.kind == "f" and np.isnan(x).any() for x in map(as_array, run.outputs.values())):
                        found.append(run)
            return found

        exponents = {name: tail_exponent(np.array(peaks)) for name, peaks in self._peaks.items()}
        if not exponents:
            return Stress()
        name = max(exponents, key=exponents.__getitem__)
        growth, largest = peak_growth(exponents[name], len(self._peaks[name])), self._largest[name][1]
        offset = self._offsets[name]
        with np.errstate(over="ignore"):
            peak = replace(largest, feed=largest.feed | {name: offset + (largest.feed[name] - offset) * growth})
        blends = self._blends(mask)
        # As one run where the model takes that, which is far quicker. Only their total error is needed.
        is_joinable = bool(blends) and all(can_join(blends[0], other) for other in blends)
        together = runs([replace(joined(blends), count=1)] if is_joinable else [])
        return Stress(
            exponents[name], runs([peak] * (growth >= _LEAST_GROWTH)), together or runs(blends[:_UNJOINED_BLENDS])
        )

    def _blends(self, mask: str | None) -> list[Batch]:
        """An input that cannot be blended, such as a code, is that of the first of the two samples.

        There are none where padding differs, as one sample's padding would be blended into another's tokens.
        """
        count = len(self._small)
        if count < _LEAST_BLENDED or len({tuple(x.shape for x in one.feed.values()) for one in self._small}) > 1:
            return []
        generator = np.random.default_rng(0)
        first = generator.integers(count, size=_BLENDS)
        second = (first + generator.integers(1, count, size=_BLENDS)) % count
        blended = {}
        for name in self._small[0].feed:
            values = np.stack([one.feed[name] for one in self._small])
            if not (values != values[0]).any():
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
        return mean if abs(mean) > _LEAST_OFFSET * float(values.std(dtype=np.float64)) > 0 else 0.0
