"""Adding up, one batch at a time, how far a model's outputs are from the reference's."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onnxq.errors import Error
from onnxq.evaluation.choice_sums import ChoiceSums, judged_inputs
from onnxq.evaluation.contender import Observed
from onnxq.evaluation.criteria import Criteria, unmasked
from onnxq.evaluation.output_sums import TensorSums
from onnxq.evaluation.reference import OutputLayout, ReferenceRun, examples_of, sample_rows
from onnxq.evaluation.stress import Stress
from onnxq.evaluation.tasks.base import Example, Task
from onnxq.evaluation.top_one import TopOne
from onnxq.evaluation.user_metric import UserMetric
from onnxq.numerics.arrays import Array, as_array
from onnxq.numerics.signal import SignalAndNoise
from onnxq.results.comparison import Comparison, TaskScore


class _Pair(NamedTuple):
    """Both models' values of one tensor, and the sums that they go into."""

    sums: TensorSums
    want: Array
    got: Array


class ErrorAccumulator:
    """Running sums of one model's error against the reference: at its outputs, at its choices, and on its task."""

    def __init__(self, layout: OutputLayout, criteria: Criteria, task: Task | str = "") -> None:
        """A string for `task` is the reason why there is none."""
        self._layout = layout
        self._criteria = criteria
        self._task = task
        self._samples = 0
        self._has_real_position = False
        self._bounds_agreement = criteria.gates.min_agreement is not None
        self._outputs = {name: self._output_sums(name) for name in layout.part_names}
        self._choices = [ChoiceSums(spec) for spec in layout.choices]
        self._scorer = task.scorer() if isinstance(task, Task) else None
        self._top_one = None if criteria.labels is None else TopOne(criteria.labels, criteria, layout.answers)
        self._metric = None if criteria.metric is None else UserMetric(criteria.metric)

    def add(self, expected: ReferenceRun, observed: Observed) -> None:
        """Take in both models' results for one batch."""
        self._samples += expected.batch.samples
        self._has_real_position |= bool(np.any(self._criteria.mask_of(expected.batch)))
        self._add_errors(expected, observed)
        for index, got in observed.choices.items():
            self._choices[index].add_results(expected.choices[index], got, continues=not expected.batch.samples)
        if self._scorer is not None:
            answers = {name: as_array(observed.free[name]) for name in self._layout.answers}
            for example, rows in examples_of(expected, list(answers), self._criteria):
                own_answers = {name: values[rows] for name, values in answers.items()}
                self._scorer.add(self._masked_for_task(example), own_answers)
        if self._top_one is not None:
            self._top_one.add(expected, observed.free)
        if self._metric is not None:
            self._metric.add(expected, observed.free)

    def add_stress(self, stress: Stress, observed: Iterator[Observed]) -> None:
        """Take in the model's outputs for `stress.runs`, which only move the lower bounds."""
        at_peak = ErrorAccumulator(self._layout, self._criteria.only_mask())
        in_blends = ErrorAccumulator(self._layout, self._criteria.only_mask())
        with suppress(Error, MemoryError):  # a model may fail on values that no sample has
            for expected in stress.peaks:
                at_peak._add_errors(expected, next(observed))
            for expected in stress.blends:
                in_blends._add_errors(expected, next(observed))
        for own, peak, blends in zip(self._tensors(), at_peak._tensors(), in_blends._tensors(), strict=True):
            own.set_stress(stress.tail_exponent, peak, blends)

    def result(self) -> Comparison:
        """The figures of all that has been added. They have no verdict yet."""
        mask = self._criteria.output_mask
        if mask and self._samples and not self._has_real_position:
            raise Error(
                f"--output-mask {mask!r} is 0 at every position, so nothing is judged. It must be 0 only at padding"
            )
        score = self._task if self._scorer is None else self._scorer.result()
        result = Comparison(
            self._samples,
            [sums.result() for sums in self._outputs.values()],
            task=score if isinstance(score, TaskScore) else None,
            raw_because=score if isinstance(score, str) else "",
            choices=[choice.result() for choice in self._choices if choice.is_seen],
            output_mask=mask,
            agreement_low=self._agreement_low() if self._bounds_agreement else None,
        )
        if self._metric is not None:
            result = self._metric.fill(result, with_bound=self._criteria.gates.min_metric is not None)
        if self._top_one is not None:
            result = self._top_one.fill(result)
        return result

    def sample_noises(self) -> Array:
        """Each sample's share of the worst output's or part's noise, relative to its whole signal."""
        errors = [sums.error for sums in _judged(self._tensors())]
        worst = min(errors, key=lambda error: error.sqnr_db)
        with np.errstate(all="ignore"):
            return worst.noises / worst.signals.sum() if worst.sums.noise else worst.noises

    def worst_output_by_energy(self) -> tuple[str, float]:
        """The worst output's name and SQNR in dB, with its whole energy as the signal.

        That suits float rounding, which grows with an output's offsets too.
        """
        worst = min(_judged(list(self._outputs.values())), key=lambda sums: sums.error.sums.sqnr_db)
        return worst.name, worst.error.sums.sqnr_db

    def by_tensor(self) -> dict[str, SignalAndNoise]:
        """Each tensor's and each part's sums, under the names that `judged_values` gives."""
        found = {}
        for sums in self._tensors():
            found[sums.name] = sums.error
            for key, part in zip(_part_keys(sums.name, self._layout), sums.parts, strict=False):
                found[key] = part.error
        return found

    def _masked_for_task(self, example: Example) -> Example:
        """The example, without its mask if that covers none of the outputs that the task reads."""
        assert isinstance(self._task, Task)
        masks = [self._layout.mask_for(name, example.outputs[name], example.mask) for name in self._task.outputs]
        return example if any(mask is not None for mask in masks) else replace(example, mask=None)

    def _output_sums(self, name: str) -> TensorSums:
        bounds_agreement = self._bounds_agreement
        parts = [TensorSums(part, bounds_agreement=bounds_agreement) for part in self._layout.part_names[name]]
        counts = name not in self._layout.state | self._layout.decided
        return TensorSums(name, parts, counts=counts, bounds_agreement=bounds_agreement)

    def _agreement_low(self) -> float | None:
        """The lower bound on `Comparison.agreement`."""
        outputs = [sums for sums in self._outputs.values() if sums.counts or not sums.is_float]
        agreements = [sums.agreement for output in outputs for sums in output.with_parts]
        agreements += [choice.agreement for choice in self._choices if choice.spec.op in ("ArgMax", "ArgMin")]
        return min((100 * hits.interval().low for hits in agreements if hits.tries), default=None)

    def _tensors(self) -> list[TensorSums]:
        choice_inputs = [sums for choice in self._choices for sums in choice.inputs.values()]
        return [*self._outputs.values(), *choice_inputs]

    def _add_errors(self, expected: ReferenceRun, observed: Observed) -> None:
        batch = expected.batch
        pairs = list(self._pairs(expected, observed))
        # The tensors that count share one division into samples, so that searches can pair their noises.
        samples = sample_rows((pair.want for pair in pairs if pair.sums.counts), batch.count)
        mask = self._criteria.mask_of(batch)
        for sums, want, got in pairs:
            sums.add(
                want,
                got,
                owners=expected.owners.get(sums.name),
                mask=self._layout.mask_for(sums.name, want, mask),
                samples=samples if sums.counts else [...],
                continues=not batch.samples,
            )

    def _pairs(self, expected: ReferenceRun, observed: Observed) -> Iterator[_Pair]:
        for name, sums in self._outputs.items():
            outputs = observed.free if name in self._layout.decided else observed.held
            yield _Pair(sums, as_array(expected.outputs[name]), as_array(outputs[name]))
        for index, values in observed.choices.items():
            choice = self._choices[index]
            for position, want, got in judged_inputs(choice.spec, expected.choices[index], values):
                yield _Pair(choice.inputs[position], want, got)


def judged_values(
    layout: OutputLayout, criteria: Criteria, expected: ReferenceRun, observed: Observed
) -> dict[str, Array]:
    """A model's values in each float output, part and choice's input that counts, flat and without padding."""
    outputs = [name for name in layout.answers if name not in layout.decided]
    pairs = {name: (expected.outputs[name], observed.held[name]) for name in outputs}
    for index, values in observed.choices.items():
        spec = layout.choices[index]
        for position, want, got in judged_inputs(spec, expected.choices[index], values):
            pairs[spec.inputs[position]] = want, got
    mask = criteria.mask_of(expected.batch)
    found = {}
    for name, pair in pairs.items():
        want, got = map(as_array, pair)
        if want.dtype.kind != "f" or want.shape != got.shape:
            continue
        own_mask = layout.mask_for(name, want, mask)
        found[name] = unmasked(got, own_mask).reshape(-1)
        owners = expected.owners.get(name)
        if owners is not None:
            owners = unmasked(owners, own_mask).reshape(-1)
            for index, key in enumerate(_part_keys(name, layout)):
                found[key] = found[name][owners == index]
    return found


def _judged(tensors: list[TensorSums]) -> list[TensorSums]:
    """The tensors whose SQNR counts, with their parts, as `Comparison.judged` picks them."""
    counted = [sums for sums in tensors if sums.counts and sums.is_seen] or tensors
    floats = [sums for sums in counted if sums.is_float] or counted
    return [sums for tensor in floats for sums in tensor.with_parts if sums.is_seen]


def _part_keys(output: str, layout: OutputLayout) -> list[str]:
    return [f"{output}, part {index}" for index in range(len(layout.part_names.get(output, ())))]
