"""What a step of refinement is, and what it is given.

A technique takes one of two shapes. A `Proposal` only makes a new candidate, and `in_turn` decides whether to keep it.
A `Step` scores its own trials and decides for itself.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from onnxq.evaluation.evaluator import Evaluator
from onnxq.passes.candidate import Candidate, PlannedModel
from onnxq.passes.solve import Solution
from onnxq.refine.measurements import Measurements
from onnxq.refine.trials import Scored, Trials
from onnxq.runtime.executor import CalibrationData


@dataclass(frozen=True)
class Proposal:
    """A technique that makes the next candidate from the best so far."""

    name: str
    """The name of its trial."""
    propose: Callable[[Candidate, Measurements], Candidate | None]
    """Gives the candidate with the technique applied, or None if it does not apply. It must ignore `float_layers`."""
    label_without: str | None = None
    """Set for a rewrite, which may lose at first and still win after the later techniques.

    If it loses, those are tried both with it and without it. This label marks the trials without it.
    """
    must_gain: bool = False
    """Whether any loss drops it, even one that chance could explain."""

    @property
    def is_rewrite(self) -> bool:
        return self.label_without is not None


@dataclass(frozen=True)
class State:
    """What one step hands to the next."""

    best: Scored
    textbook: Scored
    """Textbook calibration, which the result must not lose to."""
    ranged: Scored
    """The candidate that has its ranges and no other technique."""
    proposals: tuple[Proposal, ...] = ()
    """The proposals tried so far. A later step that changes their starting point tries them again."""
    is_poor: bool = False
    """Whether the `poor_result` step found the result worth the costlier remedies."""
    tried_float_layers: bool = False
    """Whether a step has looked for layers to leave in float. Only one may, as each can use all of `--max-float`."""


class ProposalCache:
    """Makes each proposal once. Scales do not depend on which layers are left in float, so a repeat can reuse them."""

    def __init__(self) -> None:
        self._made: dict[tuple[Proposal, int], Candidate | None] = {}
        self._solutions: list[Solution] = []  # keeps them alive, so that no other object takes their ids

    def apply(self, proposal: Proposal, candidate: Candidate, measurements: Measurements) -> Candidate | None:
        """What the proposal makes of the candidate, with the same layers left in float."""
        key = (proposal, id(candidate.solution))
        if key not in self._made:
            self._solutions.append(candidate.solution)
            self._made[key] = proposal.propose(candidate, measurements)
        made = self._made[key]
        return None if made is None else made.with_float_layers(candidate.float_layers)


@dataclass(frozen=True)
class Context:
    """What all the steps of one refinement share."""

    planned: PlannedModel
    """The model before any technique."""
    data: CalibrationData
    evaluator: Evaluator
    """The samples that judge the trials."""
    more_samples: Callable[[], Evaluator | None]
    """Gives a larger set of samples, if there is one."""
    multiply_adds: Mapping[str, float]
    """By layer."""
    measurements: Measurements
    trials: Trials
    proposal_cache: ProposalCache = field(default_factory=ProposalCache)

    @property
    def is_fp8(self) -> bool:
        """Whether the quantized activations are all in a floating-point format."""
        groups = self.planned.plan.groups
        return bool(groups) and all(group.spec.format.relative_noise for group in groups)

    @property
    def may_leave_float(self) -> bool:
        """Whether layers may be left in float for accuracy. With saved statistics or a table they may not."""
        return bool(self.planned.settings.max_float) and self.planned.frozen.ranges_are_free


def _unchanged(planned: PlannedModel) -> PlannedModel:
    return planned


@dataclass(frozen=True)
class Step:
    """One entry of refinement's list."""

    run: Callable[[State, Context], State]
    """Gives the state after the technique, which is the same state if it does not apply or does not help."""
    prepare: Callable[[PlannedModel], PlannedModel] = _unchanged
    """Runs before the first trial, so that a step can change what all the earlier steps start from."""
