"""Falling back to textbook calibration, if all the techniques together did worse."""

from dataclasses import replace

from onnxq.numerics.metrics import is_vague
from onnxq.refine.step import Context, State, Step
from onnxq.refine.trials import Scored


def _fall_back(state: State, context: Context) -> State:
    if not _is_worse(state.best, state.textbook):
        return state
    return replace(state, best=state.textbook)


STEP = Step(_fall_back)


def _is_worse(refined: Scored, textbook: Scored) -> bool:
    """Any loss counts, unless a few samples hold most of the noise. Then only a clear loss does."""
    if refined.loses_to(textbook):
        return True
    return refined.sqnr_db < textbook.sqnr_db and not is_vague(refined.noises)
