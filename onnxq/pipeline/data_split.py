"""Dividing the user's samples into those that calibrate and those that judge."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from onnxq.data.batch import Batch
from onnxq.data.samples import Samples, Selection
from onnxq.evaluation.criteria import Criteria
from onnxq.evaluation.evaluator import Evaluator
from onnxq.graph.ir import Model
from onnxq.passes.prepare import runnable
from onnxq.recipe import Recipe
from onnxq.runtime.batch_axis import rows_are_samples
from onnxq.runtime.executor import CalibrationData, Executor
from onnxq.runtime.session import Runtime

_FEW = 8  # samples that the summary's error is taken on, where none are set aside
# Every eighth run, so that they come from all over data that is sorted by class.
_SET_ASIDE = range(7, 8 * 64, 8)
_CONFIRMING = range(0, _SET_ASIDE.stop, 2)


@dataclass(frozen=True)
class DataSplit:
    """The samples, by what they are used for. Each is None where there are none for that."""

    calibration: CalibrationData | None
    tuning: Evaluator | None
    """For refinement. It never holds the evaluation samples, which so stay a fair test."""
    evaluator: Evaluator | None
    """For the summary, rankings and budgets."""
    executor: Executor
    files: Sequence[Path]

    @property
    def sets_aside(self) -> bool:
        return self.calibration is not None and bool(self.calibration.selection.without)

    def confirming(self, source: Model) -> Evaluator | None:
        """A second opinion on a search that went by the samples set aside, from four times as many of the others."""
        if self.calibration is None or self.evaluator is None or self.evaluator.origin != "set aside":
            return None
        batches = self.calibration.samples.selected(Selection(only=_CONFIRMING))
        criteria = replace(self.evaluator.criteria, metric=None)
        return Evaluator.of(runnable(source), batches, self.executor.runtime, criteria, "calibration")

    def require_label_count(self) -> None:
        """Check the labels against the calibration data, if they belong to it, once that has been read."""
        if self.calibration is not None and self.evaluator is not None and self.evaluator.origin != "evaluation":
            self.evaluator.criteria.require_label_count(self.calibration.samples)


def split_data(
    source: Model, recipe: Recipe, data: Any, eval_data: Any, criteria: Criteria, executor: Executor, searching: bool
) -> DataSplit:
    """Open the samples, and run FP32 on those that judge. A search is never judged on samples that calibrate."""
    calibration = tuning = evaluator = None
    files, runtime, refining = [*criteria.label_files], executor.runtime, recipe.refine != "none"
    if data is not None:
        sets_aside = refining or recipe.set_aside or (searching and eval_data is None)
        samples = open_samples(data, runnable(source), runtime, sets_aside or recipe.all_tensors, criteria.label_files)
        judged, selection = _set_aside(samples) if sets_aside else (samples.peek(_FEW), Selection())
        calibration, files = CalibrationData(samples, selection, executor), [*files, *samples.files]
        if refining or eval_data is None:
            origin = "set aside" if selection.without else "calibration"
            evaluator = Evaluator.of(runnable(source), judged, runtime, criteria, origin)
            tuning = replace(evaluator, criteria=criteria.only_mask())
    if eval_data is not None:
        samples = open_samples(eval_data, runnable(source), runtime, False, criteria.label_files)
        evaluator = Evaluator.of(runnable(source), samples, runtime, criteria, "evaluation")
        files += samples.files
        criteria.require_label_count(samples)
    return DataSplit(calibration, tuning, evaluator, executor, files)


def open_samples(data: Any, model: Model, runtime: Runtime, repeated: bool, ignored: Sequence[Path] = ()) -> Samples:
    """The user's data, fitted to a model's inputs."""
    return Samples(data, model.graph.inputs, partial(rows_are_samples, model, runtime), repeated, ignored)


def _set_aside(samples: Samples) -> tuple[Iterable[Batch], Selection]:
    aside = samples.selected(Selection(only=_SET_ASIDE))
    head = list(islice(aside, 2))
    if len(head) < 2:  # so few that calibration needs them all
        return samples, Selection()
    return chain(head, aside), Selection(without=_SET_ASIDE)
