"""Falling back to textbook calibration, if all the techniques together did worse."""

from onnxq.numerics.metrics import is_worse
from onnxq.refine.step import Context, Step
from onnxq.refine.trials import TEXTBOOK, Scored


def _fall_back(best: Scored, context: Context) -> Scored:
    """Only a loss that chance cannot explain counts. These samples calibrated, so they hide what headroom saves."""
    noises = context.trials.textbook_noises
    if not is_worse(best.noises, noises, allowance_db=0.0):
        return best
    return Scored(context.textbook(), noises, (TEXTBOOK,))


STEP = Step(_fall_back)
