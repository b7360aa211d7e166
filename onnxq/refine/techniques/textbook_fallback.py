"""Falling back to textbook calibration, if all the techniques together did worse."""

from onnxq.numerics.metrics import is_worse
from onnxq.refine.step import Context, Step
from onnxq.refine.trials import TEXTBOOK, Scored

_ALLOWED_LOSS_DB = 0.25  # these samples calibrated, so they show what headroom costs and not what it saves


def _fall_back(best: Scored, context: Context) -> Scored:
    """Only a loss that chance cannot explain counts."""
    noises = context.trials.textbook_noises
    if not is_worse(best.noises, noises, _ALLOWED_LOSS_DB):
        return best
    return Scored(context.textbook(), noises, (TEXTBOOK,))


STEP = Step(_fall_back)
