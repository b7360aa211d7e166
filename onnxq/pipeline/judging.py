"""Completing a comparison: what the samples look like, FP16 overflow, and the verdict."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace

from onnxq.data.batch import Batch
from onnxq.data.profile import DataProfile
from onnxq.data.samples import Samples
from onnxq.errors import BudgetNotMet
from onnxq.evaluation.evaluator import Evaluator
from onnxq.evaluation.gates import Gates
from onnxq.evaluation.input_checks import input_warnings
from onnxq.evaluation.second_opinion import growing_opinions, with_second_opinion
from onnxq.evaluation.tasks.base import Task
from onnxq.evaluation.verdict import LEAST_SAMPLES, with_verdict
from onnxq.graph.ir import Model
from onnxq.graph.quantizers import quantizer_formats
from onnxq.passes.overflow import overflowing_tensors
from onnxq.pipeline.data_split import DataSplit
from onnxq.pipeline.remainder import MOST_MEASURED_RUNS
from onnxq.results.comparison import Comparison
from onnxq.runtime.session import Runtime
from onnxq.search.budget import require_enough_samples

_CONFIRMING_RUNS = 256
_LEAST_STEP = 16
_SMALL_JOB = 5e9  # multiply-adds in one pass over the data, which then takes a second or so


def is_small_job(split: DataSplit, multiply_adds: Mapping[str, float]) -> bool:
    """Whether further passes over all the data cost next to nothing."""
    if split.calibration is None or not split.calibration.samples.can_repeat:
        return False
    samples = split.calibration.samples
    batches = samples.batch_count() * min(MOST_MEASURED_RUNS / samples.run_count(), 1)
    return sum(multiply_adds.values()) * batches <= _SMALL_JOB


def confirming_for(gates: Gates, split: DataSplit) -> Evaluator | None:
    """The second opinion for a budget. One that the samples are too few to prove is refused."""
    assert split.evaluator is not None
    shares = replace(gates, min_sqnr=None, min_metric=None)
    wider = split.wider(_CONFIRMING_RUNS)
    if not shares:
        return wider
    if wider is not None and shares.samples_needed(wider.best_possible()):
        wider = split.wider(sys.maxsize)
    require_enough_samples(shares, wider or split.evaluator, "--eval-data" if wider is None else "--data")
    return wider


def scored(model: Model, split: DataSplit, wider: Evaluator | None, is_small: bool) -> Comparison:
    """A finished model's figures. `wider` is a budget's second opinion. Without it, one is sought where it pays."""
    evaluator = split.evaluator
    assert evaluator is not None
    if wider is None and is_small:
        wider = split.wider(_CONFIRMING_RUNS)
    is_unfitted = evaluator.origin == "calibration" and not quantizer_formats(model)
    if wider is not None and is_unfitted and evaluator.criteria.metric is None:
        return wider.score(model)  # plain FP16 is fitted to no sample, so all of them judge
    first = result = evaluator.score(model)
    if evaluator.origin == "evaluation":  # the FP16 conversion has seen all other samples
        result = replace(result, overflows=list(overflowing_tensors(model, evaluator.batches(), evaluator.runtime)))
    if wider is not None:
        return with_second_opinion(result, model, wider)
    if _needs_more(result, evaluator, split.sets_aside) and (wider := split.growing()) is not None:
        step = max(sum(1 for _ in evaluator.runs), _LEAST_STEP)
        for result in growing_opinions(first, model, wider, step):
            if not _needs_more(result, evaluator, split.sets_aside):
                break
    return result


def _needs_more(result: Comparison, evaluator: Evaluator, sets_aside: bool) -> bool:
    """Whether the samples gave the task no score, or more may well show that it is good, or that it is not bad."""
    task = result.task
    if task is None:
        return isinstance(evaluator.task, Task) and not result.confirming_samples
    if task.is_vague and task.score < task.bad_under:
        return True
    is_promising = task.score >= task.good_from or task.high >= (task.good_from + 100) / 2
    is_unproven = task.low < task.good_from or task.samples < LEAST_SAMPLES
    return sets_aside and is_unproven and is_promising


def concluded(result: Comparison, split: DataSplit, gates: Gates) -> Comparison:
    """A comparison on the split's samples, with its verdict. A budget that it misses is refused."""
    evaluator = split.evaluator
    assert evaluator is not None
    result = with_inputs(result, split.source, split.sources, next(evaluator.batches()), evaluator.runtime)
    result = with_verdict(result, gates, evaluator.origin)
    if risks := gates.risks(result):
        fix = result.next_step if result.overflows else "Loosen the budget."
        raise BudgetNotMet(f"the budget is not met: {'; '.join(risks)}. No model was written. {fix}")
    return result


def with_inputs(
    result: Comparison, fp32: Model, sources: Sequence[Samples], example: Batch, runtime: Runtime
) -> Comparison:
    """The result with the range of each input, and with whatever looks wrong in the samples."""
    profile, warnings = DataProfile(), list[str]()
    for samples in sources:
        profile.merge(samples.profile)
        warnings += input_warnings(fp32, samples, example, runtime)
    notes = list(dict.fromkeys(note for samples in sources for note in samples.notes))
    if cut := sum(samples.cut_texts for samples in sources):
        notes.append(f"{cut} text(s) were too long, and were cut. --max-tokens sets the limit")
    if state := [f"{name} from {output}" for samples in sources[:1] for name, output in samples.state.items()]:
        more = f" and {len(state) - 1} more" if state[1:] else ""
        notes.append(
            f"State: {state[0]}{more}. A sample is a sequence from an empty state, and each model feeds its own"
        )
    return replace(
        result, notes=notes, input_ranges=profile.ranges, warnings=[*dict.fromkeys(warnings), *result.warnings]
    )
