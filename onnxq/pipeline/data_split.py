"""Dividing the user's samples into those that calibrate and those that judge."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from onnxq.data.batch import Batch
from onnxq.data.samples import Samples, Selection, spread
from onnxq.evaluation.evaluator import Evaluator
from onnxq.graph.ir import Model
from onnxq.graph.spill import spill_weights
from onnxq.options.settings import Settings
from onnxq.passes.prepare import runnable
from onnxq.pipeline.request import Request
from onnxq.runtime.executor import CalibrationData, Executor
from onnxq.runtime.opening import open_samples
from onnxq.targets import target_named

_SET_ASIDE_ONE_IN = 8
_MOST_SET_ASIDE = 64
# Of little data a larger share is set aside, or no figure would be honest.
_LEAST_SET_ASIDE = 6
_AT_MOST_ONE_IN = 4
# Refinement's trials take as many of the runs that calibrate as so many multiply-adds allow, within these limits.
_TRIAL_MULTIPLY_ADDS = 5e10
_LEAST_TRIAL_RUNS = 8
_MOST_TRIAL_RUNS = 128


@dataclass(frozen=True, kw_only=True)
class DataSplit:
    """The samples, by what they are used for. Each is None where there are none for that."""

    fp32: Model
    """The source, in a form that runs."""
    calibration: CalibrationData | None
    evaluation: Samples | None
    judging: Evaluator | None
    """The samples that the result is judged on. Of a stream that is read only once, it has just the first two."""
    own_data: Evaluator | None
    """A few samples of the calibration data, those set aside if there are any. It is never the evaluation samples."""
    mask: str | None
    """The input that marks padding, as the user named it or the samples declare it."""
    executor: Executor
    files: list[Path]
    _spread_evaluators: dict[int, Evaluator] = field(default_factory=dict)

    @property
    def all_samples(self) -> list[Samples]:
        """The calibration samples, and then the evaluation samples."""
        calibration = [self.calibration.samples] if self.calibration else []
        evaluation = [] if self.evaluation is None else [self.evaluation]
        return calibration + evaluation

    @property
    def sets_aside(self) -> bool:
        """Whether some of the calibration data is kept out of calibration."""
        return self.calibration is not None and bool(self.calibration.selection.without)

    @property
    def can_reread(self) -> bool:
        """Whether there is calibration data, and it can be read more than once."""
        return self.calibration is not None and self.calibration.samples.can_repeat

    def set_aside(self) -> Iterable[Batch]:
        """The batches that are kept out of calibration."""
        assert self.calibration is not None
        return self.calibration.samples.selected(Selection(sorted(self.calibration.selection.without)))

    def spread_batches(self, most: int) -> Iterable[Batch]:
        """Up to `most` runs from all over the calibration data, those set aside included."""
        samples = self.all_samples[0]
        return samples.selected(Selection(spread(samples.run_count(), most, seed=1)))

    def spread_evaluator(self, most: int) -> Evaluator | None:
        """An evaluator of `spread_batches`, if the data can be read again. FP32 runs once for each count of runs."""
        if self.judging is None or not self.can_reread:
            return None
        count = min(most, self.all_samples[0].run_count())
        if count not in self._spread_evaluators:
            batches = self.spread_batches(count)
            criteria = self.judging.criteria.only_mask()
            evaluator = Evaluator.of(self.fp32, batches, self.judging.runtime, criteria, "calibration")
            self._spread_evaluators[count] = evaluator
        return self._spread_evaluators[count]

    def for_trials(self, multiply_adds: Mapping[str, float]) -> Evaluator:
        """Refinement's evaluator. Its samples all calibrate, so that no choice is made on those that judge."""
        assert self.calibration is not None and self.own_data is not None
        samples = self.calibration.samples
        calibrating = [run for run in range(samples.run_count()) if run in self.calibration.selection]
        run_cost = sum(multiply_adds.values()) * samples.batch_count() / samples.run_count()
        affordable = int(_TRIAL_MULTIPLY_ADDS / max(run_cost, 1))
        count = min(max(affordable, _LEAST_TRIAL_RUNS), _MOST_TRIAL_RUNS)
        batches = samples.selected(Selection(calibrating[:count]))  # their order is as good as a shuffle
        evaluator = Evaluator.of(self.fp32, batches, self.own_data.runtime, self.own_data.criteria, "calibration")
        return evaluator.only_sqnr()


def split_data(source: Model, settings: Settings, request: Request, needs_held_out: bool) -> DataSplit:
    """Open the samples, and run FP32 on those that judge.

    `needs_held_out` is for a budget or a ranking, which must not be judged on samples that calibrate.
    """
    is_refined = settings.refine != "none"
    if is_refined:
        spill_weights(source)  # before any copy of the model shares them
    source = runnable(source)
    runtime = request.executor.runtime
    label_files = request.criteria.label_files
    sets_aside = is_refined or settings.set_aside or (needs_held_out and request.eval_data is None)
    builds = target_named(settings.target).is_tensorrt
    samples = evaluation = None
    if request.data is not None:
        is_read_again = sets_aside or settings.all_tensors
        samples = open_samples(request.data, source, runtime, is_read_again, label_files, builds=builds)
    if request.eval_data is not None:
        evaluation = open_samples(request.eval_data, source, runtime, False, label_files, builds=builds)
    opened = [one for one in (samples, evaluation) if one is not None]
    declared_mask = next((one.mask for one in opened if one.mask), None)
    mask = settings.output_mask or declared_mask
    criteria = replace(request.criteria, output_mask=mask, judged_outputs=settings.judge_output)

    calibration = judging = own_data = None
    if samples is not None:
        if sets_aside:
            samples.sort_by_content()
        criteria = criteria.for_samples(samples)
        judged, selection = _set_aside(samples) if sets_aside else _judged_in_place(samples)
        calibration = CalibrationData(samples, selection, request.executor)
        if is_refined or evaluation is None:
            origin = "set aside" if selection.without else "calibration"
            # The labels and the user's metric belong to the evaluation samples, if there are any.
            own_criteria = criteria if evaluation is None else replace(criteria.only_mask(), task=criteria.task)
            judging = Evaluator.of(source, judged, runtime, own_criteria, origin)
            own_data = judging.only_sqnr()
    if evaluation is not None:
        criteria = criteria.for_samples(evaluation)
        judging = Evaluator.of(source, evaluation, runtime, criteria, "evaluation")
        criteria.require_label_count(evaluation)
    return DataSplit(
        fp32=source,
        calibration=calibration,
        evaluation=evaluation,
        judging=judging,
        own_data=own_data,
        mask=mask,
        executor=request.executor,
        files=[*label_files, *(path for one in opened for path in one.files)],
    )


def _set_aside(samples: Samples) -> tuple[Iterable[Batch], Selection]:
    """The batches that judge, and the selection of all the others."""
    total = samples.run_count()
    wanted = max(total // _SET_ASIDE_ONE_IN, min(total // _AT_MOST_ONE_IN, _LEAST_SET_ASIDE))
    aside = spread(total, min(wanted, _MOST_SET_ASIDE))
    if len(aside) < 2:  # so few that calibration needs them all
        return samples, Selection()
    return samples.selected(Selection(aside)), Selection(without=frozenset(aside))


def _judged_in_place(samples: Samples) -> tuple[Iterable[Batch], Selection]:
    """A few batches that judge and also calibrate, and the selection of everything."""
    judged = samples.few() if samples.can_repeat else samples.peek(2)
    return judged, Selection()
