"""Adding up, one batch at a time, how far a model's outputs are from the reference's."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import numpy as np

from onnxq.errors import Error
from onnxq.evaluation.contender import Observed
from onnxq.evaluation.criteria import Criteria, unmasked
from onnxq.evaluation.output_sums import TensorSums
from onnxq.evaluation.reference import ChoiceSpec, OutputLayout, ReferenceRun, examples_of, sample_rows
from onnxq.evaluation.stress import Stress
from onnxq.evaluation.tasks.base import Task
from onnxq.evaluation.top_one import TopOne
from onnxq.evaluation.user_metric import UserMetric
from onnxq.graph.layers import RANDOM_OPS
from onnxq.numerics.arrays import Array, as_array
from onnxq.numerics.hits import Hits
from onnxq.numerics.signal import SignalAndNoise
from onnxq.results.comparison import ChoiceError, Comparison, TaskScore


class ErrorAccumulator:
    """Running sums of one model's error against the reference: at its outputs, at its choices, and on its task."""

    def __init__(self, layout: OutputLayout, criteria: Criteria, task: Task | str = "") -> None:
        self._layout, self._criteria, self._task, self._samples = layout, criteria, task, 0
        self._bounds_agreement = criteria.gates.min_agreement is not None
        sums_for = partial(TensorSums, bounds_agreement=self._bounds_agreement)
        self._outputs = {
            name: sums_for(name, list(map(sums_for, parts)), name not in layout.state | layout.decided)
            for name, parts in layout.part_names.items()
        }
        self._before = [{at: TensorSums(name) for at, name in choice.inputs.items()} for choice in layout.choices]
        self._has_real_position = False
        self._same_choices = [Hits() for _ in layout.choices]
        self._scorer = task.scorer() if isinstance(task, Task) else None
        self._top_one = None if criteria.labels is None else TopOne(criteria.labels, criteria, layout.answers)
        self._metric = None if criteria.metric is None else UserMetric(criteria.metric)

    def add(self, expected: ReferenceRun, observed: Observed) -> None:
        self._samples += expected.batch.samples
        self._has_real_position |= bool(np.any(self._criteria.mask_of(expected.batch)))
        self._add_errors(expected, observed)
        for index, got in observed.choices.items():
            spec = self._layout.choices[index]
            for want, made in zip(expected.choices[index].results, got.results, strict=False):
                # Only a rounding gives floats that can be equal.
                if spec.op not in RANDOM_OPS and (want.dtype.kind != "f" or spec.op not in ("If", "Loop", "Scan")):
                    self._same_choices[index].add(_same_choices(spec, want, made), not expected.batch.samples)
        if self._scorer is not None:
            answers = {name: as_array(observed.free[name]) for name in self._layout.answers}
            for example, rows in examples_of(expected, list(answers), self._criteria):
                self._scorer.add(example, {name: values[rows] for name, values in answers.items()})
        for metric in (self._top_one, self._metric):
            if metric is not None:
                metric.add(expected, observed.free)

    def add_stress(self, stress: Stress, observed: Iterator[Observed]) -> None:
        """Take in the model's outputs for the peak and then for the blends, which only move the lower bounds."""
        peak, blends = (ErrorAccumulator(self._layout, self._criteria.only_mask()) for _ in range(2))
        with suppress(Error, MemoryError):  # a model may fail on values that no sample has
            for errors, runs in ((peak, stress.peaks), (blends, stress.blends)):
                for expected in runs:
                    errors._add_errors(expected, next(observed))
        for own, *others in zip(self._tensors(), peak._tensors(), blends._tensors(), strict=True):
            own.set_stress(stress.tail_exponent, *others)

    def result(self) -> Comparison:
        choices = [
            ChoiceError(spec.node, spec.op, same.percent, [sums.result() for sums in before.values() if sums.is_seen])
            for spec, same, before in zip(self._layout.choices, self._same_choices, self._before, strict=True)
            if same.tries or any(sums.is_seen for sums in before.values())
        ]
        if (mask := self._criteria.output_mask) and self._samples and not self._has_real_position:
            raise Error(
                f"--output-mask {mask!r} is 0 at every position, so nothing is judged. It must be 0 only at padding"
            )
        score = self._task if self._scorer is None else self._scorer.result()
        result = Comparison(
            self._samples,
            [sums.result() for sums in self._outputs.values()],
            task=score if isinstance(score, TaskScore) else None,
            raw_because=score if isinstance(score, str) else "",
            choices=choices,
            output_mask=self._criteria.output_mask,
            agreement_low=self._agreement_low() if self._bounds_agreement else None,
        )
        if self._metric is not None:
            result = self._metric.fill(result, with_bound=self._criteria.gates.min_metric is not None)
        return result if self._top_one is None else self._top_one.fill(result)

    def sample_noises(self) -> Array:
        """Each sample's share of the worst output's or part's noise, relative to its whole signal."""
        worst = min((sums.error for sums in _judged(self._tensors())), key=lambda error: error.sqnr_db)
        with np.errstate(all="ignore"):
            return worst.noises / worst.signals.sum() if worst.sums.noise else worst.noises

    def worst_output_by_energy(self) -> tuple[str, float]:
        """Its name, and its whole energy over its noise in dB. Float rounding grows with that, offsets and all."""
        worst = min(_judged(list(self._outputs.values())), key=lambda sums: sums.error.sums.sqnr_db)
        return worst.name, worst.error.sums.sqnr_db

    def by_tensor(self) -> dict[str, SignalAndNoise]:
        """Each tensor's and each part's sums, under the names that `judged_values` gives."""
        found = {}
        for sums in self._tensors():
            found[sums.name] = sums.error
            found |= {
                key: part.error for key, part in zip(_part_keys(sums.name, self._layout), sums.parts, strict=False)
            }
        return found

    def _agreement_low(self) -> float | None:
        """The lower bound on `Comparison.agreement`."""
        outputs = [sums for sums in self._outputs.values() if sums.counts or not sums.is_float]
        counts = [one.agreement for sums in outputs for one in (sums, *sums.parts)]
        choices = zip(self._layout.choices, self._same_choices, strict=True)
        counts += [same for spec, same in choices if spec.op in ("ArgMax", "ArgMin")]
        return min((100 * hits.interval().low for hits in counts if hits.tries), default=None)

    def _tensors(self) -> list[TensorSums]:
        return [*self._outputs.values(), *(sums for before in self._before for sums in before.values())]

    def _add_errors(self, expected: ReferenceRun, observed: Observed) -> None:
        triples = []
        for name, sums in self._outputs.items():
            got = (observed.free if name in self._layout.decided else observed.held)[name]
            triples.append((sums, as_array(expected.outputs[name]), as_array(got)))
        for index, choice in observed.choices.items():
            wanted = expected.choices[index].inputs
            if len(wanted) == len(choice.inputs):
                triples += [(sums, wanted[at], choice.inputs[at]) for at, sums in self._before[index].items()]
        # The tensors that count share one division into samples, so that searches can pair their noises.
        samples = sample_rows((want for sums, want, _ in triples if sums.counts), expected.batch.count)
        mask = self._criteria.mask_of(expected.batch)
        for sums, want, got in triples:
            rows = samples if sums.counts else [...]
            sums.add(want, got, expected.owners.get(sums.name), mask, rows, not expected.batch.samples)


def judged_values(
    layout: OutputLayout, criteria: Criteria, expected: ReferenceRun, observed: Observed
) -> dict[str, Array]:
    """A model's values in each float output, part and choice's input that counts, flat and without padding."""
    pairs = {x: (expected.outputs[x], observed.held[x]) for x in layout.answers if x not in layout.decided}
    for index, choice in observed.choices.items():
        if len(wanted := expected.choices[index].inputs) == len(choice.inputs):
            pairs |= {name: (wanted[at], choice.inputs[at]) for at, name in layout.choices[index].inputs.items()}
    found, mask = {}, criteria.mask_of(expected.batch)
    for name, pair in pairs.items():
        want, got = map(as_array, pair)
        if want.dtype.kind == "f" and want.shape == got.shape:
            found[name] = unmasked(got, mask).reshape(-1)
            if (owners := expected.owners.get(name)) is not None:
                owners = unmasked(owners, mask).reshape(-1)
                found |= {part: found[name][owners == i] for i, part in enumerate(_part_keys(name, layout))}
    return found


def _judged(tensors: list[TensorSums]) -> list[TensorSums]:
    """Those whose SQNR counts, with their parts, as `Comparison.judged` picks them."""
    counted = [sums for sums in tensors if sums.counts and sums.is_seen] or tensors
    floats = [sums for sums in counted if sums.is_float] or counted
    return [one for sums in floats for one in (sums, *sums.parts) if one.is_seen]


def _part_keys(output: str, layout: OutputLayout) -> list[str]:
    return [f"{output}, part {index}" for index in range(len(layout.part_names.get(output, ())))]


def _same_choices(choice: ChoiceSpec, want: Array, got: Array) -> Array:
    """For each thing that was chosen, whether both models chose it. The order of a selection does not matter."""
    if want.shape != got.shape or choice.op == "NonMaxSuppression":
        first, second = ({row.tobytes() for row in np.atleast_1d(side)} for side in (want, got))
        return np.array([row in first and row in second for row in first | second], bool)
    if choice.op == "TopK":
        both = np.sort(np.concatenate([want, got], choice.axis), choice.axis)
        return np.arange(want.size) < np.count_nonzero(np.diff(both, axis=choice.axis) == 0)
    return (want == got)[want | got] if want.dtype == bool else np.asarray(want == got)
