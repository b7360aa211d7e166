"""The rescue of a poor result: the few layers that do most of the harm for their compute are left in float."""

from dataclasses import dataclass

import numpy as np

from onnxq.numerics.arrays import Array
from onnxq.passes.layer_groups import layer_groups
from onnxq.refine.measuring.group_costs import float_costs, has_integer_convolutions
from onnxq.refine.measuring.group_errors import group_errors
from onnxq.refine.measuring.harm import HarmMeter
from onnxq.refine.step import Context, Step
from onnxq.refine.trials import ENOUGH_DB, Scored
from onnxq.results.summary import FAR_DB, RESCUED
from onnxq.targets import target_named


@dataclass(frozen=True)
class RescueConstants:
    """The tuned constants of the rescue."""

    multiply_adds: float = 4e9
    """Harm is measured on as many samples as this allows for one pass, which is never fewer than its equations need."""
    most_samples: int = 64
    least_harm: float = 0.01
    """A choice must remove this share of the noise that is left. Smaller measured shares are mostly chance."""
    layer_overhead_percent: float = 0.05
    """Added to each group's percentage of the multiply-adds, as even a tiny float layer costs a change of format."""
    least_gain_db: float = 0.25
    """What the float layers must gain together."""
    least_gain_between_integer_kernels_db: float = 2.0
    """The same where outputs are quantized too: a float layer then costs two conversions and two layout changes."""


CONSTANTS = RescueConstants()


def _rescue(poor: Scored, context: Context) -> Scored:
    planned = context.planned
    has_saved_ranges = not planned.frozen.ranges_are_free
    if poor.sqnr_db >= _enough_db(poor) or not planned.settings.max_float or has_saved_ranges:
        return poor
    harmful = _harmful_layers(poor, context)
    if not harmful:
        return poor
    candidate = poor.candidate.with_float_layers({**poor.candidate.float_layers, **dict.fromkeys(harmful, RESCUED)})
    rescued = context.trials.score("harmful layers in float", candidate, built_on=poor.techniques)
    return rescued if rescued.sqnr_db >= poor.sqnr_db + _least_gain_db(context) else poor


STEP = Step(_rescue)


def _enough_db(result: Scored) -> float:
    """Among integer convolutions, a few float layers cost a tenth of the speed, which only a poor result is worth."""
    return FAR_DB if has_integer_convolutions(result.candidate) else ENOUGH_DB


def _least_gain_db(context: Context) -> float:
    if target_named(context.planned.settings.target).quantizes_outputs:
        return CONSTANTS.least_gain_between_integer_kernels_db
    return CONSTANTS.least_gain_db


def _harmful_layers(poor: Scored, context: Context) -> list[str]:
    """The layers to leave in float. Their groups are chosen greedily, by the noise that they remove for their cost."""
    candidate = poor.candidate.with_float_layers_planned()
    most_percent = candidate.settings.max_float
    groups = layer_groups(candidate)
    costs = float_costs(candidate, groups, context.multiply_adds)
    if len(groups) < 2 or costs.min() > most_percent:
        return []

    sources = group_errors(candidate, groups)
    # [sources, groups]: the groups that must all be float for a source's noise to go.
    needs = np.array([[index in source.groups for index in range(len(groups))] for source in sources])
    meter = HarmMeter(candidate.model, [source.errors for source in sources], context.evaluator)
    affordable = int(CONSTANTS.multiply_adds / max(sum(context.multiply_adds.values()), 1))
    harms = meter.measure(min(affordable, CONSTANTS.most_samples), sample_noises=poor.noises).noises
    acceptable_noise = harms.sum() * 10 ** ((poor.sqnr_db - _enough_db(poor)) / 10)

    is_float = np.zeros(len(groups), bool)
    while harms.sum() > acceptable_noise:
        choice = _next_choice(harms / harms.sum(), needs & ~is_float, costs, most_percent - costs[is_float].sum())
        if choice is None or (is_float | choice).all():
            break
        is_float |= choice
        harms[~needs[:, ~is_float].any(1)] = 0
    return [name for index in np.flatnonzero(is_float) for name in groups[index].names]


def _next_choice(shares: Array, needs: Array, costs: Array, spare_percent: float) -> Array | None:
    """The row of `needs` that removes the most noise for its cost, among those that are affordable and matter."""
    includes = ~(~needs @ needs.T)  # [i, j]: whether source i's groups include all of source j's
    gains = includes @ shares
    prices = np.where(needs, costs, 0).sum(1)
    overheads = CONSTANTS.layer_overhead_percent * np.maximum(needs.sum(1), 1)
    is_eligible = (prices <= spare_percent) & (gains > CONSTANTS.least_harm)
    worth = np.where(is_eligible, gains / (prices + overheads), 0)
    return needs[worth.argmax()] if worth.any() else None
