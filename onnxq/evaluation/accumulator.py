"""Adding up, one batch at a time, how far a model's outputs are from the reference's."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce

import numpy as np

from onnxq.evaluation.criteria import Criteria, Outputs, unmasked
from onnxq.evaluation.reference import ReferenceRun
from onnxq.evaluation.task_metrics import task_metrics
from onnxq.numerics.arrays import Array, as_array
from onnxq.numerics.metrics import ErrorSums, HitRate, sqnr_lower_bound
from onnxq.results.comparison import Comparison, OutputError


@dataclass
class _Sums:
    difference: ErrorSums = field(default_factory=ErrorSums)
    agreement: HitRate = field(default_factory=HitRate)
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


class ErrorAccumulator:
    """Running sums of one model's error against the reference, for each output and part."""

    def __init__(self, part_names: Mapping[str, Sequence[str]], criteria: Criteria, by_run: bool = False) -> None:
        self._criteria = criteria
        self._sums = {name: _Sums() for name in part_names}
        self._parts = {name: [(part, _Sums()) for part in parts] for name, parts in part_names.items()}
        self._metrics = task_metrics(criteria)
        self._samples = 0
        self._running_sums: list[list[tuple[float, float]]] | None = [] if by_run else None

    def add(self, expected: ReferenceRun, outputs: Outputs) -> None:
        self._samples += expected.batch.count
        mask = self._criteria.mask_of(expected.batch)
        for name, want in expected.outputs.items():
            self._add_output(name, as_array(want), as_array(outputs[name]), expected.owners.get(name), mask)
        if self._running_sums is not None:
            self._running_sums.append([(sums.difference.noise, sums.difference.signal) for sums in self._judged()])
        for metric in self._metrics:
            metric.add(expected, outputs)

    def result(self) -> Comparison:
        outputs = [
            sums.result(name, [one.result(part, []) for part, one in self._parts[name] if one.difference.count])
            for name, sums in self._sums.items()
        ]
        return reduce(lambda result, metric: metric.fill(result), self._metrics, Comparison(self._samples, outputs))

    def run_noises(self) -> Array:
        """Each run's share of the worst output's or part's noise, relative to its whole signal."""
        differences = [sums.difference for sums in self._judged()]
        worst = min(range(len(differences)), key=lambda index: differences[index].sqnr_db)
        with np.errstate(all="ignore"):
            return self._by_run(worst)[0] / differences[worst].signal

    def assured_sqnr_db(self) -> float:
        """The worst output's or part's SQNR, with a margin for how much the runs differ."""
        return min(sqnr_lower_bound(*self._by_run(index)) for index in range(len(self._judged())))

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
