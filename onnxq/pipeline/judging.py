"""Judging a finished model: its figures on held-out samples, a second opinion from more data, and the verdict."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from onnxq.data.samples import Selection, spread
from onnxq.errors import BudgetNotMet
from onnxq.evaluation.evaluator import Evaluator
from onnxq.evaluation.gates import Gates, without_task
from onnxq.evaluation.input_checks import with_inputs
from onnxq.evaluation.second_opinion import growing_opinions, with_second_opinion
from onnxq.evaluation.stress import StressSource
from onnxq.evaluation.verdict import needs_more_samples, with_verdict
from onnxq.graph.ir import Model
from onnxq.graph.quantizers import model_encodings
from onnxq.passes.overflow import overflowing_tensors
from onnxq.pipeline.data_split import DataSplit
from onnxq.results.comparison import Comparison
from onnxq.search.budget import require_enough_samples

MOST_MEASURED_RUNS = 1024
_SMALL_JOB = 5e9  # multiply-adds in one pass over the data, which then takes a second or so
_MOST_STRESSED_RUNS = 256
_CONFIRMING_RUNS = 256
_MOST_GROWING_RUNS = 128
_GROWING_STRETCHES = 8
_LEAST_GROWING_STEP = 16


@dataclass(frozen=True)
class Judges:
    """The samples that finished models are judged on, with FP32's outputs for them."""

    split: DataSplit
    evaluator: Evaluator
    """The first opinion, from the evaluation samples or those set aside."""
    confirming: Evaluator | None
    """A budget's second opinion, from more of the calibration data."""
    gates: Gates
    is_small_job: bool
    """Whether further passes over all the data cost next to nothing."""

    def judge(self, model: Model, unjudged_ops: Sequence[str]) -> Comparison:
        """A finished model's figures and verdict. A model that misses the budget is refused."""
        evaluator = self.evaluator
        result = replace(self._scored(model), unjudged_ops=list(unjudged_ops))
        example = next(evaluator.batches())
        result = with_inputs(result, self.split.fp32, self.split.all_samples, example, evaluator.runtime)
        result = with_verdict(result, self.gates, evaluator.origin)
        if risks := self.gates.risks(result):
            fix = result.next_step if result.overflows else "Loosen the budget."
            raise BudgetNotMet(f"the budget is not met: {'; '.join(risks)}. No model was written. {fix}")
        return result

    def _scored(self, model: Model) -> Comparison:
        """The figures, with a second opinion where a budget needs it, where it is cheap, or where it may decide."""
        evaluator = self.evaluator
        second = self.confirming
        if second is None and self.is_small_job:
            second = _second_opinion(self.split, evaluator, _CONFIRMING_RUNS)
        is_unfitted = evaluator.origin == "calibration" and not model_encodings(model)
        if second is not None and is_unfitted and evaluator.criteria.metric is None:
            return second.score(model)  # plain FP16 is fitted to no sample, so all of them judge
        result = evaluator.score(model)
        if evaluator.origin == "evaluation":  # the FP16 conversion has seen all other samples
            overflows = overflowing_tensors(model, evaluator.batches(), evaluator.runtime)
            return replace(result, overflows=list(overflows))
        if second is not None:
            return with_second_opinion(result, model, second)
        return self._with_enough_samples(result, model)

    def _with_enough_samples(self, first: Comparison, model: Model) -> Comparison:
        """The result with more and more of the calibration data, for as long as that may change its verdict."""
        if not self.split.can_reread or not self._needs_more(first):
            return first
        step = max(sum(1 for _ in self.evaluator.runs), _LEAST_GROWING_STEP)
        result = first
        for result in growing_opinions(first, model, self._growing(), step):
            if not self._needs_more(result):
                break
        return result

    def _needs_more(self, result: Comparison) -> bool:
        return needs_more_samples(result, self.evaluator.task, sets_aside=self.split.sets_aside)

    def _growing(self) -> Evaluator:
        """A second opinion that costs only as far as it is read. Each stretch of it is from all over the data."""
        samples = self.split.all_samples[0]
        known = {batch.first for batch in self.evaluator.batches()}
        runs = spread(samples.run_count(), _MOST_GROWING_RUNS, seed=1)
        starts = range(min(_GROWING_STRETCHES, len(runs)))
        stretches = (samples.selected(Selection(runs[start::_GROWING_STRETCHES])) for start in starts)
        others = (batch for batch in chain.from_iterable(stretches) if batch.first not in known)
        return self.evaluator.followed_by(self.split.fp32, others)


def require_provable(gates: Gates, split: DataSplit) -> None:
    """Refuse, before the work is done, a budget that not even a perfect model could prove on these samples."""
    if not gates or split.judging is None:
        return
    if gates.min_score is not None:
        require_task("--min-score", split)
    if shares := _limits_on_shares(gates):
        confirming = _confirming(gates, split, split.judging)
        option = "--eval-data" if confirming is None else "--data"
        require_enough_samples(shares, confirming or split.judging, option)


def require_task(option: str, split: DataSplit) -> None:
    """Refuse an option that needs a task's score, if the model's outputs fit no task."""
    if split.judging is not None and isinstance(split.judging.task, str):
        raise without_task(option, split.judging.task)


def judges_for(split: DataSplit, gates: Gates, multiply_adds: Mapping[str, float]) -> Judges | None:
    """The judges, or None without samples.

    Call it after calibration: of data that is read only once, the samples that judge are picked during that pass.
    """
    evaluator = split.judging
    if evaluator is None:
        return None
    if split.evaluation is None and not split.can_reread:
        drawn = split.all_samples[0].few()
        evaluator = Evaluator.of(split.fp32, drawn, evaluator.runtime, evaluator.criteria, evaluator.origin)
    evaluator = _with_stress(evaluator, split)
    confirming = _confirming(gates, split, evaluator) if gates else None
    return Judges(split, evaluator, confirming, gates, _is_small_job(split, multiply_adds))


def _with_stress(evaluator: Evaluator, split: DataSplit) -> Evaluator:
    """With the made-up samples that the lower bound on SQNR needs. Media are bounded, and steps cannot be mixed."""
    if any(samples.kind in ("images", "audio") or samples.state for samples in split.all_samples):
        return evaluator
    if split.can_reread and split.evaluation is None:
        batches = split.spread_batches(_MOST_STRESSED_RUNS)
    else:
        batches = evaluator.batches()
    return evaluator.with_stress(split.fp32, StressSource(batches))


def _is_small_job(split: DataSplit, multiply_adds: Mapping[str, float]) -> bool:
    if not split.can_reread:
        return False
    samples = split.all_samples[0]
    batches = samples.batch_count() * min(MOST_MEASURED_RUNS / samples.run_count(), 1)
    return sum(multiply_adds.values()) * batches <= _SMALL_JOB


def _limits_on_shares(gates: Gates) -> Gates:
    """The limits on a share of the answers, which take many samples to prove."""
    return replace(gates, min_sqnr=None, min_metric=None)


def _confirming(gates: Gates, split: DataSplit, first: Evaluator) -> Evaluator | None:
    """The second opinion for a budget. It has all the data, if fewer samples could not prove the budget."""
    confirming = _second_opinion(split, first, _CONFIRMING_RUNS)
    shares = _limits_on_shares(gates)
    if confirming is not None and shares and shares.samples_needed(confirming.best_possible()):
        return _second_opinion(split, first, sys.maxsize)
    return confirming


def _second_opinion(split: DataSplit, first: Evaluator, most_runs: int) -> Evaluator | None:
    """An evaluator like `first`, of samples from all over the data. Evaluation samples need none."""
    wider = split.spread_evaluator(most_runs) if split.evaluation is None else None
    if wider is None:
        return None
    return replace(wider, criteria=replace(first.criteria, metric=None), task=first.task, stress=first.stress)
