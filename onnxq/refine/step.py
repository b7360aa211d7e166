"""The three shapes that a technique can take, and what each is given.

A `RewriteTechnique` and a `LayerTechnique` go by each layer's own error on all the data, and are never put to a vote.
A `Step` decides by the error at the model's outputs.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from onnxq.evaluation.evaluator import Evaluator
from onnxq.passes.candidate import Candidate, PlannedModel
from onnxq.refine.measurements import Measurements
from onnxq.refine.measuring.statistics import RefinementStatistics
from onnxq.refine.rewrites.choice import RewriteChoice
from onnxq.refine.trials import Scored, Trials
from onnxq.storage.table import Rewrite


@dataclass(frozen=True)
class RewriteTechnique:
    """A technique that changes the float model, and not its outputs."""

    name: str
    choose: Callable[[RewriteChoice], list[Rewrite]]
    """Gives no rewrites if it pays nowhere."""


@dataclass(frozen=True)
class LayerTechnique:
    """A technique that fits weights or biases to what their layers read."""

    name: str
    apply: Callable[[Candidate, RefinementStatistics], Candidate | None]
    """Is given one section's layers at a time, with their inputs' statistics. Gives None if it applies to none."""


@dataclass(frozen=True)
class Context:
    """What all the steps of one refinement share."""

    planned: PlannedModel
    """The model before any technique."""
    evaluator: Evaluator
    """The samples that score the trials. They also calibrate."""
    multiply_adds: Mapping[str, float]
    """By layer."""
    measurements: Measurements
    trials: Trials
    rewrites: Sequence[RewriteTechnique]
    layer_techniques: Sequence[LayerTechnique]

    def textbook(self) -> Candidate:
        """Textbook calibration. It is made again when needed, as its weights are too large to keep."""
        return self.planned.solved(self.measurements.first.at_all_positions)


def _unchanged(planned: PlannedModel) -> PlannedModel:
    return planned


@dataclass(frozen=True)
class Step:
    """One entry of refinement's list."""

    run: Callable[[Scored, Context], Scored]
    """Takes the best result so far, and gives it back if the technique does not apply or does not help."""
    prepare: Callable[[PlannedModel], PlannedModel] = _unchanged
    """Runs before the first trial, so that a step can change what all the earlier steps start from."""
