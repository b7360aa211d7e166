"""The rescue of a poor result: the few layers that do most of the harm for their compute are left in float."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from onnxq.evaluation.evaluator import Evaluator
from onnxq.numerics.arrays import Array
from onnxq.numerics.metrics import is_vague
from onnxq.passes.layer_groups import layer_groups
from onnxq.refine.in_turn import try_in_turn
from onnxq.refine.measuring.group_costs import float_costs
from onnxq.refine.measuring.group_errors import group_errors
from onnxq.refine.measuring.harm import HarmMeter
from onnxq.refine.step import Context, State, Step
from onnxq.refine.techniques import poor_result
from onnxq.refine.trials import Scored, better_of
from onnxq.results.summary import RESCUED
from onnxq.targets import target_named

_TRIAL = "harmful layers in float"


@dataclass(frozen=True)
class RescueConstants:
    """The tuned constants of the rescue."""

    enough_db: float = 30.0
    """No more layers are chosen once the SQNR is expected to reach this."""
    samples: int = 8
    """How many of the samples set aside harm is measured on."""
    samples_from_all_data: int = 16
    """The same where the samples are from all the data, as when a few of those set aside hold most of the noise."""
    least_harm: float = 0.02
    """A choice must remove this share of the noise that is left. Measured shares under a few percent are rough."""
    layer_overhead_percent: float = 0.05
    """Added to each group's percentage of the multiply-adds, as even a tiny float layer costs a change of format."""
    remeasure_under: float = 0.3
    """Harm is measured again when this share of the noise is left, as estimates are only good beside the largest."""
    least_gain_db: float = 0.5
    """What the float layers must gain together."""
    least_gain_between_integer_kernels_db: float = 2.0
    """The same where outputs are quantized too: a float layer then costs two conversions and two layout changes."""
    retry_gain_db: float = 3.0
    """After this gain the other techniques are judged again, as so large a harm hid what they do to other layers."""


CONSTANTS = RescueConstants()


def _rescue(state: State, context: Context) -> State:
    is_still_poor = state.is_poor and state.best.sqnr_db < poor_result.CONSTANTS.poor_db
    if not is_still_poor or not context.may_leave_float or state.tried_float_layers:
        return state
    return replace(state, best=_rescued(state, context), tried_float_layers=True)


STEP = Step(_rescue)


def _rescued(state: State, context: Context) -> Scored:
    """The best result with its most harmful layers in float, or the same result if that does not help."""
    poor = state.best
    more_samples = context.more_samples() if is_vague(poor.noises) else None
    evaluator = more_samples or context.evaluator
    harmful = _harmful_layers(poor, evaluator, context.multiply_adds)
    if not harmful:
        return poor
    float_layers = {**poor.candidate.float_layers, **dict.fromkeys(harmful, RESCUED)}
    rescued = context.trials.score(_TRIAL, poor.candidate.with_float_layers(float_layers), built_on=poor.techniques)
    if _is_wasted(rescued, poor, used_more_samples=evaluator is not context.evaluator):
        return poor
    if rescued.sqnr_db - poor.sqnr_db < CONSTANTS.retry_gain_db:
        return rescued
    return better_of(rescued, _retry_proposals(state, context, float_layers))


def _is_wasted(rescued: Scored, poor: Scored, used_more_samples: bool) -> bool:
    gain_db = rescued.sqnr_db - poor.sqnr_db
    if target_named(poor.candidate.settings.target).quantizes_outputs:
        return gain_db < CONSTANTS.least_gain_between_integer_kernels_db
    if used_more_samples:  # the choice rests on more samples than this trial, so only a clear loss speaks against it
        return rescued.loses_to(poor)
    return gain_db < CONSTANTS.least_gain_db


def _retry_proposals(state: State, context: Context, float_layers: Mapping[str, str]) -> Scored:
    """Start again from the ranges, with these layers in float."""
    suffix = ", with those in float"
    candidate = state.ranged.candidate.with_float_layers(float_layers)
    start = context.trials.score(state.ranged.techniques[-1] + suffix, candidate, built_on=[_TRIAL])
    return try_in_turn(state.proposals, start, context, suffix)


def _harmful_layers(poor: Scored, evaluator: Evaluator, multiply_adds: Mapping[str, float]) -> list[str]:
    """The layers to leave in float. Their groups are chosen greedily, by the noise that they remove for their cost."""
    candidate = poor.candidate.with_float_layers_planned()
    most_percent = candidate.settings.max_float
    groups = layer_groups(candidate)
    costs = float_costs(candidate, groups, multiply_adds)
    if len(groups) < 2 or costs.min() > most_percent:
        return []

    sources = group_errors(candidate, groups)
    # [sources, groups]: the groups that must all be float for a source's noise to go.
    needs = np.array([[index in source.groups for index in range(len(groups))] for source in sources])
    meter = HarmMeter(candidate.model, [source.errors for source in sources], evaluator)
    samples = CONSTANTS.samples if evaluator.origin == "set aside" else CONSTANTS.samples_from_all_data
    harms = meter.measure(samples).noises
    last_measured = harms.sum()
    acceptable_noise = last_measured * 10 ** ((poor.sqnr_db - CONSTANTS.enough_db) / 10)

    is_float = np.zeros(len(groups), bool)
    while harms.sum() > acceptable_noise:
        if harms.sum() < CONSTANTS.remeasure_under * last_measured:
            harms = meter.measure(samples, without=_removed_sources(needs, is_float)).noises
            last_measured = harms.sum()
        spare_percent = most_percent - costs[is_float].sum()
        choice = _next_choice(harms, needs & ~is_float, costs, spare_percent)
        if choice is None or (is_float | choice).all():
            break
        is_float |= choice
        harms[_removed_sources(needs, is_float)] = 0
    return [name for index in np.flatnonzero(is_float) for name in groups[index].names]


def _removed_sources(needs: Array, is_float: Array) -> list[int]:
    """The sources whose groups are all float."""
    needs_quantized_group = needs[:, ~is_float].any(1)
    return np.flatnonzero(~needs_quantized_group).tolist()


def _next_choice(harms: Array, needs: Array, costs: Array, spare_percent: float) -> Array | None:
    """The row of `needs` that removes the most noise for its cost, among those that are affordable and matter."""
    includes = ~(~needs @ needs.T)  # [i, j]: whether source i's groups include all of source j's
    gains = includes @ harms
    prices = np.where(needs, costs, 0).sum(1)
    overheads = CONSTANTS.layer_overhead_percent * np.maximum(needs.sum(1), 1)
    is_eligible = (prices <= spare_percent) & (gains > CONSTANTS.least_harm * harms.sum())
    worth = np.where(is_eligible, gains / (prices + overheads), 0)
    return needs[worth.argmax()] if worth.any() else None
