"""Trying refinement's steps in order, and keeping those that the model's outputs bear out.

A technique that lowers a layer's own error can raise the model's, so each is judged on samples set aside.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from onnxq.evaluation.evaluator import Evaluator
from onnxq.graph.attention import attention_of
from onnxq.numerics.arrays import Array
from onnxq.numerics.metrics import is_worse, sqnr_of_noises
from onnxq.passes.collect import collect
from onnxq.passes.plan.selection import user_choices
from onnxq.passes.refine.relevance import padding_mask
from onnxq.progress import bar
from onnxq.results.summary import Trial
from onnxq.runtime.executor import CalibrationData
from onnxq.search.candidate import Candidate, PlannedModel
from onnxq.search.steps import STEPS, Measurements, Step, search_ranges
from onnxq.targets import target_named

Observer = Callable[[str, Candidate], None]
_ALLOWANCE_DB = 0.3  # each technique helps far more often than it hurts
_ATTENTION_ALLOWANCE_DB = 1.0
_ATTENTION_REASON = f"INT8 attention costs over {_ATTENTION_ALLOWANCE_DB:g} dB here; --include forces it"


@dataclass(frozen=True)
class _Scored:
    candidate: Candidate
    noises: Array
    """Each sample's noise, relative to the whole signal."""
    techniques: tuple[str, ...]
    """The trials that it is built from."""

    @property
    def sqnr_db(self) -> float:
        return sqnr_of_noises(self.noises)

    def loses_to(self, other: "_Scored") -> bool:
        return is_worse(self.noises, other.noises, _ALLOWANCE_DB)


def refine(
    planned: PlannedModel, data: CalibrationData, evaluator: Evaluator, observer: Observer | None = None
) -> tuple[Candidate, list[Trial]]:
    """The best candidate, and all the trials. `observer` sees each, so that a benchmark can score it on other data."""
    mask = evaluator.criteria.output_mask or padding_mask(planned.model, list(evaluator.batches()), evaluator.runtime)
    measured = Measurements(planned, data, mask)
    first, recipe = measured.first, planned.recipe
    planned = planned.without_unusable(first.statistics)
    attention = _optional_attention(planned)
    scores: dict[str, float] = {}
    progress = bar("refining", "trials")

    def score(name: str, candidate: Candidate, base: _Scored | None = None, in_float: bool = True) -> _Scored:
        judged = candidate.keeping_float(attention if in_float else {})
        if observer is not None:
            observer(name, judged)
        noises = evaluator.noises(judged.emit()[0])
        progress.update()
        scores[name] = sqnr_of_noises(noises)
        return _Scored(candidate, noises, (*(base.techniques if base else ()), name))

    # The ranges come first, as every step builds on them.
    everywhere = first.everywhere or first.statistics
    best = textbook = score("textbook calibration", planned.solved(everywhere), in_float=False)
    if planned.uncalibrated and (recipe.method == "auto" or attention or first.everywhere):
        # Where the bias is quantized, a weight's scale also depends on its input's.
        weights = None if target_named(recipe.target).quantizes_bias else textbook.candidate.solution.weights
        best = score("ranges", search_ranges(planned, first, weights=weights))
    # Squared error protects huge outliers, also those that the model's outputs do not depend on.
    if recipe.method == "auto" and best.loses_to(textbook):
        best = score("percentile ranges", textbook.candidate)

    best = _take_steps(STEPS, best, measured, score)

    whole = score("INT8 attention", best.candidate, best, in_float=False) if attention else best
    if whole.sqnr_db >= max(best.sqnr_db - _ATTENTION_ALLOWANCE_DB, textbook.sqnr_db):
        winner, candidate = whole, whole.candidate
    elif best.sqnr_db >= textbook.sqnr_db:
        winner, candidate = best, best.candidate.keeping_float(attention)
    else:
        winner, candidate = textbook, _with_magnitudes(textbook.candidate, data)
    progress.close()
    return candidate, [Trial(name, sqnr_db, name in winner.techniques) for name, sqnr_db in scores.items()]


def _take_steps(
    steps: Sequence[Step], best: _Scored, measured: Measurements, score: Callable[..., _Scored], label: str = ""
) -> _Scored:
    """Keep each step unless it is clearly worse than the best so far."""
    for index, step in enumerate(steps):
        if (proposal := step.propose(best.candidate, measured)) is not None:
            tried = score(step.name + label, proposal, best)
            if not tried.loses_to(best):
                best = tried
            elif step.without:
                rest = steps[index + 1 :]
                with_it = _take_steps(rest, tried, measured, score, label)
                without_it = _take_steps(rest, best, measured, score, f"{label}, {step.without}")
                return max(with_it, without_it, key=lambda one: one.sqnr_db)
    # Only the later pass has the magnitudes that the FP16 remainder needs.
    return replace(best, candidate=replace(best.candidate, statistics=measured.layer_inputs(best.candidate).statistics))


def _with_magnitudes(candidate: Candidate, data: CalibrationData) -> Candidate:
    if candidate.recipe.remainder != "fp16":
        return candidate
    magnitudes = data.run_pass(partial(collect, candidate.model, {}, True)).magnitudes
    return replace(candidate, statistics=replace(candidate.statistics, magnitudes=magnitudes))


def _optional_attention(planned: PlannedModel) -> dict[str, str]:
    """Attention's products, which the steps judge in float. Its probabilities are mostly under one step of 1/127."""
    asked, uncalibrated = user_choices(planned.model, planned.recipe).nodes, set(planned.uncalibrated)
    layers = [x for x in planned.plan.int8_layers(planned.model) if x.weight_index is None and x.node not in asked]
    optional = [x.node for x in layers if attention_of(x.node) and all(y.name in uncalibrated for y in x.node.inputs)]
    others = sum(layer.int8 for layer in planned.plan.layers) - len(optional)
    return {node.name: _ATTENTION_REASON for node in optional} if others else {}
