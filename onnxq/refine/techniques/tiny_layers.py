"""Leaving an FP8 model's smallest layers in float.

No scale makes an FP8 layer finer than about 30 dB, so a model's small head can cause much of its error.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from onnxq.passes.candidate import Candidate
from onnxq.passes.layer_groups import layer_groups
from onnxq.refine.measuring.group_costs import float_costs
from onnxq.refine.step import Context, State, Step

_REASON = "adds error, and holds next to none of the compute (--max-float)"


@dataclass(frozen=True)
class TinyLayerConstants:
    """The tuned constants of leaving tiny layers in float."""

    most_percent: float = 0.1
    """The percentage of the multiply-adds that they may hold together."""
    least_gain_db: float = 0.5
    """What they must gain together, which is the same as for a rescue."""


CONSTANTS = TinyLayerConstants()


def _leave_tiny_layers_float(state: State, context: Context) -> State:
    if not context.is_fp8 or not context.may_leave_float or state.tried_float_layers:
        return state
    state = replace(state, tried_float_layers=True)
    best = state.best
    tiny = _tiny_layers(best.candidate.with_float_layers_planned(), context.multiply_adds)
    if not tiny:
        return state
    candidate = best.candidate.with_float_layers({**best.candidate.float_layers, **dict.fromkeys(tiny, _REASON)})
    tried = context.trials.score("tiny layers in float", candidate, built_on=best.techniques)
    if tried.sqnr_db >= best.sqnr_db + CONSTANTS.least_gain_db:
        return replace(state, best=tried)
    return state


STEP = Step(_leave_tiny_layers_float)


def _tiny_layers(candidate: Candidate, multiply_adds: Mapping[str, float]) -> list[str]:
    """The smallest layers, as many as fit in the allowed share of the multiply-adds."""
    groups = layer_groups(candidate)
    costs = float_costs(candidate, groups, multiply_adds)
    costs[costs == 0] = np.inf  # their multiply-adds were not counted, so they may not be small
    cheapest_first = np.argsort(costs, kind="stable")
    fits = np.cumsum(costs[cheapest_first]) <= min(CONSTANTS.most_percent, candidate.settings.max_float)
    return [name for index in cheapest_first[fits] for name in groups[index].names]
