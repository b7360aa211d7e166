"""Deciding whether the result so far is poor. Only then are outlier clipping and the rescue worth their time."""

from dataclasses import dataclass, replace

from onnxq.evaluation.evaluator import Evaluator
from onnxq.evaluation.tasks.classify import Classify
from onnxq.refine.step import Context, State, Step
from onnxq.refine.trials import Scored


@dataclass(frozen=True)
class PoorResultConstants:
    """The tuned constants that say what is poor."""

    poor_db: float = 26.0
    """A result with a lower SQNR is poor."""
    least_kept_classes: float = 85.0
    """The percentage of FP32's classes that spares a classifier, as a lower bound.

    It is the bound that 15 samples give for a model that keeps about 96%.
    """


CONSTANTS = PoorResultConstants()


def _note_poor_result(state: State, context: Context) -> State:
    return replace(state, is_poor=_is_poor(state.best, context.evaluator))


STEP = Step(_note_poor_result)


def _is_poor(result: Scored, evaluator: Evaluator) -> bool:
    """Whether the SQNR is low, with one exception for classifiers.

    Training may push all of a classifier's logits but one to a common level. Error at that level is large beside the
    signal, and changes no answer. So such a model is poor only if it may also lose its classes.
    """
    if result.sqnr_db >= CONSTANTS.poor_db:
        return False
    task = evaluator.logits_task
    if not isinstance(task, Classify) or task.output not in evaluator.signals:
        return True
    logits = evaluator.signals[task.output]
    shortfall = 10 ** ((CONSTANTS.poor_db - max(result.sqnr_db, 0)) / 10)
    if logits.sums.signal <= logits.signals.sum() * shortfall:  # it is poor even with the common level as signal
        return True
    score = replace(evaluator, task=task).score(result.candidate.emit()[0]).task
    return score is None or score.low < CONSTANTS.least_kept_classes
