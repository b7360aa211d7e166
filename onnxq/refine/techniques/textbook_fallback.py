"""Falling back to textbook calibration, if all the techniques together did worse."""

from dataclasses import replace
from functools import partial

from onnxq.numerics.metrics import is_vague
from onnxq.passes.candidate import Candidate
from onnxq.passes.collect import collect
from onnxq.refine.step import Context, State, Step
from onnxq.refine.trials import Scored
from onnxq.runtime.executor import CalibrationData


def _fall_back(state: State, context: Context) -> State:
    if not _is_worse(state.best, state.textbook):
        return state
    candidate = _with_magnitudes(state.textbook.candidate, context.data)
    return replace(state, best=replace(state.textbook, candidate=candidate))


STEP = Step(_fall_back)


def _is_worse(refined: Scored, textbook: Scored) -> bool:
    """Any loss counts, unless a few samples hold most of the noise. Then only a clear loss does."""
    if refined.loses_to(textbook):
        return True
    return refined.sqnr_db < textbook.sqnr_db and not is_vague(refined.noises)


def _with_magnitudes(candidate: Candidate, data: CalibrationData) -> Candidate:
    """With each tensor's largest magnitude, if the remainder is FP16 and so needs them."""
    if candidate.settings.remainder != "fp16":
        return candidate
    magnitudes = data.run_pass(partial(collect, candidate.model, {}, True)).magnitudes
    return replace(candidate, statistics=replace(candidate.statistics, magnitudes=magnitudes))
