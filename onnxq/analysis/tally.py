"""Adding up, one batch at a time, how far a model's outputs are from the reference's."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxq.analysis.comparison import Accuracy, Comparison, OutputError
from onnxq.data.batch import Batch
from onnxq.data.samples import Samples
from onnxq.errors import Error, one_line
from onnxq.numerics.arrays import Array
from onnxq.numerics.metrics import Difference, Share, assured_decibels

Outputs = dict[str, Any]
Metric = Callable[[list[Outputs], list[Outputs]], float]
"""Given the FP32 model's outputs and the other's, one dict for each run: a score, where higher is better."""


@dataclass(frozen=True)
class Judging:
    labels: Array | None = None
    output_mask: str | None = None
    metric: Metric | None = None

    def require_label_count(self, samples: Samples) -> None:
        """Once the data has been read. Labels that outnumber it most likely belong to other data."""
        count = samples.reading.used + samples.reading.left_over
        if self.labels is not None and count and samples.data.max_samples is None and len(self.labels) != count:
            raise Error(f"labels: got {len(self.labels)}, expected {count}, one for each sample")


@dataclass(frozen=True)
class Expected:
    """What the reference gave for one batch."""

    batch: Batch
    outputs: Outputs
    owners: Mapping[str, Array | None]
    """For each output, the part that each element belongs to."""


def unmasked(values: Array, mask: Array | None) -> Array:
    """The positions where the mask is not 0, of values whose leading axes are the mask's. Others stay whole."""
    return values[mask != 0] if mask is not None and values.shape[: mask.ndim] == mask.shape else values


def at_real_tokens(values: Array, mask: Array | None) -> Array:
    """For a layer's output. Inside attention the heads come before the tokens, and the scores have the tokens twice."""
    if mask is None or values.ndim != 4 or (len(values), values.shape[2]) != mask.shape:
        return unmasked(values, mask)
    real = mask != 0
    keys = real[:, None, None, :] if values.shape[3] == real.shape[1] else True
    return values[np.broadcast_to(real[:, None, :, None] & keys, values.shape)]


@dataclass
class _Sums:
    difference: Difference = field(default_factory=Difference)
    agreement: Share = field(default_factory=Share)
    is_float: bool = True
    mismatches: int = 0

    def add_mismatch(self, has_agreement: bool) -> None:
        self.mismatches += 1
        self.difference.noise = self.difference.largest = math.inf
        self.agreement.add(np.zeros(int(has_agreement), bool))

    def result(self, name: str, parts: list[OutputError]) -> OutputError:
        sums = self.difference
        figures = (sums.sqnr_db, sums.cosine, sums.largest, self.agreement.percent)
        return OutputError(name, *figures, parts, self.is_float, self.mismatches)


class Tally:
    def __init__(self, part_names: Mapping[str, Sequence[str]], judging: Judging, by_run: bool = False) -> None:
        self._judging = judging
        self._sums = {name: _Sums() for name in part_names}
        self._parts = {name: [(part, _Sums()) for part in parts] for name, parts in part_names.items()}
        self._hits = (Share(), Share())
        self._kept: tuple[list[Outputs], list[Outputs]] = ([], [])
        self._samples = 0
        self._running_sums: list[list[tuple[float, float]]] | None = [] if by_run else None

    def add(self, expected: Expected, outputs: Outputs) -> None:
        batch = expected.batch
        self._samples += batch.count
        mask = None if self._judging.output_mask is None else batch.feed[self._judging.output_mask]
        pairs = {name: (_as_array(expected.outputs[name]), _as_array(outputs[name])) for name in self._sums}
        for name, (want, got) in pairs.items():
            self._add_output(name, want, got, expected.owners.get(name), mask)
        if self._running_sums is not None:
            self._running_sums.append([(sums.difference.noise, sums.difference.signal) for sums in self._judged()])
        if self._judging.labels is not None:
            self._add_hits(batch, list(pairs.values()), self._judging.labels, mask)
        if self._judging.metric is not None:
            self._kept[0].append(expected.outputs)
            self._kept[1].append(outputs)

    def result(self) -> Comparison:
        outputs = [
            sums.result(name, [one.result(part, []) for part, one in self._parts[name] if one.difference.count])
            for name, sums in self._sums.items()
        ]
        fp32, quantized = (share.percent for share in self._hits)
        accuracy = None if fp32 is None or quantized is None else Accuracy(fp32, quantized)
        return Comparison(self._samples, outputs, accuracy=accuracy, metric=self._measure())

    def run_noises(self) -> Array:
        """Each run's share of the worst output's or part's noise, relative to its whole signal."""
        differences = [sums.difference for sums in self._judged()]
        worst = min(range(len(differences)), key=lambda index: differences[index].sqnr_db)
        with np.errstate(all="ignore"):
            return self._by_run(worst)[0] / differences[worst].signal

    def assured_sqnr_db(self) -> float:
        """The worst output's or part's SQNR, with a margin for how much the runs differ."""
        return min(assured_decibels(*self._by_run(index)) for index in range(len(self._judged())))

    def _by_run(self, index: int) -> tuple[Array, Array]:
        """The noise and the signal that each run added to one output or part."""
        with np.errstate(all="ignore"):
            added = np.diff([(0, 0), *(sums[index] for sums in self._running_sums or ())], axis=0)
        return added[:, 0], added[:, 1]

    def _judged(self) -> list[_Sums]:
        names = [name for name, sums in self._sums.items() if sums.is_float] or self._sums
        return [sums for name in names for sums in (self._sums[name], *(part for _, part in self._parts[name]))]

    def _add_output(self, name: str, want: Array, got: Array, owners: Array | None, mask: Array | None) -> None:
        sums = self._sums[name]
        sums.is_float = want.dtype.kind == "f"
        has_classes = want.ndim > 1 or (want.ndim == 1 and mask is None)
        has_classes = has_classes and want.shape[-1] > 1 and (mask is None or want.shape != mask.shape)
        if want.shape != got.shape:
            sums.add_mismatch(has_classes or not sums.is_float)
            return
        want, got = unmasked(want, mask), unmasked(got, mask)
        if want.dtype.kind in "biuf":
            sums.difference.add(want, got)
        else:
            sums.difference.add(np.ones(want.shape), want == got)
        if not sums.is_float:
            sums.agreement.add(want == got)
            return
        if has_classes:
            sums.agreement.add(want.argmax(-1) == got.argmax(-1))
        if owners is not None:
            owners = unmasked(owners, mask)
            for index, (_, part) in enumerate(self._parts[name]):
                inside = owners == index
                part.difference.add(want[inside], got[inside])
                if has_classes and (rows := inside.sum(-1) > 1).any():
                    best = [np.where(inside, values, -np.inf).argmax(-1)[rows] for values in (want, got)]
                    part.agreement.add(best[0] == best[1])

    def _add_hits(self, batch: Batch, pairs: list[tuple[Array, Array]], every: Array, mask: Array | None) -> None:
        labels = every[batch.first : batch.first + batch.count]
        if len(labels) < batch.count:
            raise Error(f"labels: got {len(every)}, expected one for each sample, and there is a {batch.label}")
        for pair in pairs:
            is_scores = pair[0].dtype.kind == "f" and pair[0].size > labels.size
            if is_scores and labels.size == len(labels):  # a classifier may end in [N, classes, 1, 1]
                pair = tuple(x.reshape(len(labels), -1) if x.size == len(labels) * max(x.shape) else x for x in pair)  # type: ignore[assignment]
            guesses = [values.argmax(-1) if is_scores else values for values in pair]
            if (is_scores or pair[0].dtype.kind in "iu") and guesses[0].size == guesses[1].size == labels.size:
                if is_scores and labels.max() >= pair[0].shape[-1]:
                    raise Error(f"labels: got class {labels.max()}, expected one from 0 to {pair[0].shape[-1] - 1}")
                for share, guess in zip(self._hits, guesses, strict=True):
                    share.add(unmasked(guess.reshape(labels.shape) == labels, mask))
                return
        shapes = ", ".join(str(list(want.shape)) for want, _ in pairs)
        raise Error(f"labels: got {list(labels.shape)} for {batch.label}, expected them to fit an output: {shapes}")

    def _measure(self) -> float | None:
        if self._judging.metric is None:
            return None
        score = self._judging.metric(*self._kept)
        try:
            return float(score)
        except (TypeError, ValueError) as cause:
            raise Error(f"metric: got {one_line(repr(score))} from it, expected one number") from cause


def _as_array(value: Any) -> Array:
    """Sequences and maps as plain arrays. A classifier's list of maps becomes a row of scores for each."""
    if isinstance(value, list):
        if value and isinstance(value[0], dict):
            return np.array([list(entry.values()) for entry in value])
        alike = len({entry.shape for entry in value}) <= 1
        return np.array(value) if alike else np.concatenate([entry.reshape(-1) for entry in value])
    return np.asarray(() if value is None else list(value.values()) if isinstance(value, dict) else value)
