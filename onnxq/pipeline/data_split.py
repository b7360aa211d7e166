"""Dividing the user's samples into those that calibrate and those that judge."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

from onnxq.data.batch import Batch
from onnxq.data.samples import FEW, Samples, Selection, spread
from onnxq.evaluation.criteria import Criteria
from onnxq.evaluation.evaluator import Evaluator
from onnxq.evaluation.stress import StressSource
from onnxq.graph.ir import Model
from onnxq.options.recipe import Recipe
from onnxq.passes.prepare import runnable
from onnxq.runtime.executor import CalibrationData, Executor
from onnxq.runtime.opening import open_samples

_ONE_IN, _MOST_SET_ASIDE = 8, 64
_ONE_IN_FEW, _LEAST_SET_ASIDE = 4, 6  # of little data a larger share is set aside, or no figure would be honest
_MOST_STRESSED, _MOST_GROWN = 256, 128
_FOR_RESCUE = 16


@dataclass(frozen=True)
class DataSplit:
    """The samples, by what they are used for. Each is None where there are none for that."""

    source: Model
    """The FP32 model, in a form that runs."""
    calibration: CalibrationData | None
    evaluation: Samples | None
    tuning: Evaluator | None
    """For refinement. It never holds the evaluation samples, which so stay a fair test."""
    first: Evaluator | None
    """The samples that can be judged on before calibration starts."""
    is_first_final: bool
    """Not so for a stream that is read only once: its samples are drawn as calibration goes by."""
    executor: Executor
    files: Sequence[Path]
    _opened: dict[int, Evaluator] = field(default_factory=dict)

    @cached_property
    def evaluator(self) -> Evaluator | None:
        """For the summary, rankings and budgets. Ask for it after calibration, which a stream must go through first."""
        if self.first is None:
            return None
        chosen = self.first
        if not self.is_first_final and self.calibration is not None:
            chosen = Evaluator.of(
                self.source, self.calibration.samples.few(), chosen.runtime, chosen.criteria, chosen.origin
            )
        is_rereadable = self.calibration is not None and self.calibration.samples.can_repeat
        is_bounded = any(samples.holds_images or samples.state for samples in self.sources)
        batches = self._spread() if is_rereadable and self.evaluation is None else chosen.batches()
        return chosen if is_bounded else chosen.with_stress(self.source, StressSource(batches))

    @property
    def sources(self) -> list[Samples]:
        return [x for x in (self.calibration.samples if self.calibration else None, self.evaluation) if x is not None]

    @property
    def sets_aside(self) -> bool:
        return self.calibration is not None and bool(self.calibration.selection.without)

    def set_aside(self) -> Iterable[Batch]:
        assert self.calibration is not None
        return self.calibration.samples.selected(Selection(sorted(self.calibration.selection.without)))

    def wider(self, most: int) -> Evaluator | None:
        """A second opinion, from up to `most` runs of all the data. None where it could add nothing."""
        first = self.evaluator
        if first is None or self.evaluation is not None or (more := self._of_all_data(most)) is None:
            return None
        return replace(more, criteria=replace(first.criteria, metric=None), task=first.task, stress=first.stress)

    def growing(self) -> Evaluator | None:
        """A second opinion that costs only as far as it is read. Each stretch of it is from all over the data."""
        first = self.evaluator
        if first is None or self.evaluation is not None or not (samples := self.sources[0]).can_repeat:
            return None
        known = {batch.first for batch in first.batches()}
        runs = spread(samples.run_count(), _MOST_GROWN, seed=1)
        stretches = (samples.selected(Selection(runs[start::_ONE_IN])) for start in range(min(_ONE_IN, len(runs))))
        others = (batch for batch in chain.from_iterable(stretches) if batch.first not in known)
        return first.followed_by(self.source, others)

    def for_rounding(self, most: int | None) -> Evaluator | None:
        """What FP16's rounding is measured on: up to `most` runs of all the data, or with None only a few.

        Evaluation samples serve only where there are no others, so that they stay a fair test.
        """
        if most is not None and (more := self._of_all_data(most)) is not None:
            return more
        if self.tuning is not None:
            return self.tuning
        if self.evaluation is not None and (more := self._of_all_data(FEW)) is not None:
            return more
        return None if self.evaluator is None else self.evaluator.only_sqnr()

    def more_for_rescue(self) -> Evaluator | None:
        """Samples of all the calibration data to measure harm on, if fewer than that are set aside."""
        set_aside = len(self.calibration.selection.without) if self.calibration else 0
        if self.tuning is None or not 0 < set_aside < _FOR_RESCUE:
            return None
        return self._of_all_data(_FOR_RESCUE)

    def require_label_count(self) -> None:
        """Check the labels against the calibration data, if they belong to it, once that has been read."""
        if self.calibration is not None and self.first is not None and self.evaluation is None:
            self.first.criteria.require_label_count(self.calibration.samples)

    def _of_all_data(self, most: int) -> Evaluator | None:
        """Up to `most` runs of the calibration data, with those set aside, unless it can be read only once."""
        if self.calibration is None or self.first is None or not self.calibration.samples.can_repeat:
            return None
        count = min(most, self.calibration.samples.run_count())
        if count not in self._opened:
            criteria = self.first.criteria.only_mask()
            self._opened[count] = Evaluator.of(
                self.source, self._spread(count), self.first.runtime, criteria, "calibration"
            )
        return self._opened[count]

    def _spread(self, most: int = _MOST_STRESSED) -> Iterable[Batch]:
        samples = self.sources[0]
        return samples.selected(Selection(spread(samples.run_count(), most, seed=1)))


def split_data(
    source: Model, recipe: Recipe, data: Any, eval_data: Any, criteria: Criteria, executor: Executor, searching: bool
) -> DataSplit:
    """Open the samples, and run FP32 on those that judge. A search is never judged on samples that calibrate."""
    calibration = evaluation = tuning = first = None
    source, runtime, refining = runnable(source), executor.runtime, recipe.refine != "none"
    is_final = eval_data is not None
    if data is not None:
        sets_aside = refining or recipe.set_aside or (searching and eval_data is None)
        samples = open_samples(data, source, runtime, sets_aside or recipe.all_tensors, criteria.label_files)
        criteria = replace(criteria, state=tuple(samples.state.values()))
        is_final = is_final or samples.can_repeat
        if sets_aside:
            judged, selection = _set_aside(samples)
        else:
            judged, selection = samples.few() if samples.can_repeat else samples.peek(2), Selection()
        calibration = CalibrationData(samples, selection, executor)
        if refining or eval_data is None:
            origin = "set aside" if selection.without else "calibration"
            own = criteria if eval_data is None else replace(criteria.only_mask(), task=criteria.task)
            first = Evaluator.of(source, judged, runtime, own, origin)
            tuning = first.only_sqnr()
    if eval_data is not None:
        evaluation = open_samples(eval_data, source, runtime, False, criteria.label_files)
        criteria = replace(criteria, state=(*criteria.state, *evaluation.state.values()))
        first = Evaluator.of(source, evaluation, runtime, criteria, "evaluation")
        criteria.require_label_count(evaluation)
    files = [
        *criteria.label_files,
        *(calibration.samples.files if calibration else ()),
        *(evaluation.files if evaluation else ()),
    ]
    return DataSplit(source, calibration, evaluation, tuning, first, is_final, executor, files)


def timing_batches(samples: Samples) -> list[Batch]:
    """A few runs from all over the data, each of the batch size that the user asked for where the data allows it."""
    size, total = samples.data.batch_size or 1, samples.run_count()
    starts = spread(max(total // size, 1), FEW)
    runs = [run for start in starts for run in range(start * size, (start + 1) * size)]
    return list(islice(samples.batched(samples.selected(Selection(runs))), FEW))


def _set_aside(samples: Samples) -> tuple[Iterable[Batch], Selection]:
    total = samples.run_count()
    wanted = max(total // _ONE_IN, min(total // _ONE_IN_FEW, _LEAST_SET_ASIDE))
    aside = spread(total, min(wanted, _MOST_SET_ASIDE))
    if len(aside) < 2:  # so few that calibration needs them all
        return samples, Selection()
    return samples.selected(Selection(aside)), Selection(without=frozenset(aside))
