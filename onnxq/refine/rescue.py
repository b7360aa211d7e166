"""Finding the few layers that do most of the harm in a poor result, and hold little of the compute."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace

import numpy as np

from onnxq.evaluation.evaluator import Evaluator
from onnxq.evaluation.tasks.classify import Classify
from onnxq.numerics.arrays import Array
from onnxq.numerics.float8_format import E4M3
from onnxq.passes.candidate import Candidate
from onnxq.passes.layer_groups import LayerGroup, layer_groups
from onnxq.passes.perturb import ErrorSource, InputError, WeightError
from onnxq.passes.plan.selection import user_choices
from onnxq.refine.harm import HarmMeter
from onnxq.targets import target_named

POOR_DB = 26.0
"""A result under this is worth a rescue."""
_ENOUGH_DB = 30.0
_LEAST_KEPT_CLASSES = 85.0  # percent. The bound from 15 samples, of a model that keeps about 96
_SAMPLES, _SAMPLES_IF_VAGUE, _SAMPLES_FOR_ORDER = 8, 16, 3
_LEAST_HARM = 0.02  # of the noise that is left
_LAYER_OVERHEAD = 0.05  # percent of the multiply-adds. Even a tiny float layer costs a change of format
_TINY_PERCENT = 0.1
_REMEASURE_UNDER = 0.3  # of the noise that was measured, as estimates are only good beside the largest


@dataclass(frozen=True)
class _Source:
    """Errors that go when all of some layer groups are float."""

    errors: ErrorSource
    groups: frozenset[int]


def is_poor(candidate: Candidate, sqnr_db: float, evaluator: Evaluator) -> bool:
    """Whether a result is worth the time and the float layers of a rescue.

    Training may push all of a classifier's logits but one to a common level. Error at that level is large beside the
    signal, and changes no answer. So such a model is poor only if it may also lose its classes.
    """
    task = evaluator.logits_task
    if sqnr_db >= POOR_DB or not isinstance(task, Classify) or task.output not in evaluator.signals:
        return sqnr_db < POOR_DB
    logits = evaluator.signals[task.output]
    if logits.sums.signal <= logits.signals.sum() * 10 ** ((POOR_DB - max(sqnr_db, 0)) / 10):
        return True
    score = replace(evaluator, task=task).score(candidate.emit()[0]).task
    return score is None or score.low < _LEAST_KEPT_CLASSES


def harmful_layers(
    candidate: Candidate, evaluator: Evaluator, shares: Mapping[str, float], most_percent: float, sqnr_db: float
) -> list[str]:
    """The layers to leave in float. `shares` are percentages of the multiply-adds, and `sqnr_db` is the candidate's."""
    groups = layer_groups(candidate)
    costs = _costs(candidate, groups, shares)
    if len(groups) < 2 or costs.min() > most_percent:
        return []
    samples, sources = _SAMPLES if evaluator.origin == "set aside" else _SAMPLES_IF_VAGUE, _sources(candidate, groups)
    needs = np.array([[index in source.groups for index in range(len(groups))] for source in sources])
    meter = HarmMeter(candidate.model, [source.errors for source in sources], evaluator)
    harms = meter.measure(samples).noises
    measured = harms.sum()
    enough = measured * 10 ** ((sqnr_db - _ENOUGH_DB) / 10)
    chosen = np.zeros(len(groups), bool)
    while harms.sum() > enough:
        if harms.sum() < _REMEASURE_UNDER * measured:
            harms = meter.measure(samples, without=np.flatnonzero(~needs[:, ~chosen].any(1)).tolist()).noises
            measured = harms.sum()
        more = _next_choice(harms, needs & ~chosen, costs, most_percent - costs[chosen].sum())
        if more is None or (chosen | more).all():
            break
        chosen |= more
        harms[~needs[:, ~chosen].any(1)] = 0
    return [name for index in np.flatnonzero(chosen) for name in groups[index].names]


def tiny_layers(candidate: Candidate, shares: Mapping[str, float]) -> list[str]:
    """The smallest layers, as many as together hold next to none of the multiply-adds."""
    groups = layer_groups(candidate)
    costs = _costs(candidate, groups, shares)
    costs[costs == 0] = np.inf  # not counted, so maybe not small
    order = np.argsort(costs, kind="stable")
    fits = np.cumsum(costs[order]) <= min(_TINY_PERCENT, candidate.settings.max_float)
    return [name for index in order[fits] for name in groups[index].names]


def by_rising_harm(candidate: Candidate, evaluator: Evaluator, names: Container[str]) -> list[tuple[list[str], float]]:
    """The groups of these layers, least harmful first, each with its share of their noise at the outputs."""
    groups = [group for group in layer_groups(candidate) if all(name in names for name in group.names)]
    if len(groups) < 2:
        return []
    sources = [source.errors for source in _sources(candidate, groups) if len(source.groups) == 1]
    harms = HarmMeter(candidate.model, sources, evaluator).measure(_SAMPLES_FOR_ORDER).noises
    return [(groups[index].names, harms[index] / (harms.sum() or 1)) for index in np.argsort(harms, kind="stable")]


def _costs(candidate: Candidate, groups: list[LayerGroup], shares: Mapping[str, float]) -> Array:
    """Each group's percentage of the multiply-adds, or infinity where the user asked for one of its layers."""
    asked = {node.name for node in user_choices(candidate.model, candidate.settings).nodes}
    return np.array(
        [sum(shares.get(name, 0.0) for name in x.names) if asked.isdisjoint(x.names) else np.inf for x in groups]
    )


def _next_choice(harms: Array, needs: Array, costs: Array, spare_percent: float) -> Array | None:
    """The row of `needs` that removes the most noise for its cost, among those that are affordable and matter."""
    removes = ~(~needs @ needs.T)  # whether one source's groups hold all of another's
    gains, prices = removes @ harms, np.where(needs, costs, 0).sum(1)
    is_wanted = (prices <= spare_percent) & (gains > _LEAST_HARM * harms.sum())
    worth = np.where(is_wanted, gains / (prices + _LAYER_OVERHEAD * np.maximum(needs.sum(1), 1)), 0)
    return needs[worth.argmax()] if worth.any() else None


def _sources(candidate: Candidate, groups: list[LayerGroup]) -> list[_Source]:
    """A source for each group. Where a kernel needs a pair on its output, that stays for its maker and its readers."""
    solution, target = candidate.solution, target_named(candidate.settings.target)
    group_of = {name: index for index, group in enumerate(groups) for name in group.names}
    formats = {layer.name: target.formats[layer.format] for layer in candidate.plan.layers}
    layers = [layer for layer in candidate.plan.quantized_layers(candidate.model) if layer.node.name in group_of]
    outputs = {layer.node.name: formats[layer.node.name].quantized_output(layer) for layer in layers}
    makers = {output.name: group_of[name] for name, output in outputs.items() if output}
    errors: dict[frozenset[int], list[InputError | WeightError]] = {}
    for index, group in enumerate(groups):
        own = errors.setdefault(frozenset([index]), [])
        for name, sites in group.sites.items():
            readers = [group_of[site.node] for site in candidate.plan.sites[name] if site.node in group_of]
            keepers = frozenset([makers[name], *readers] if name in makers else [index])
            scale = solution.activations[name]
            errors.setdefault(keepers, []).append(InputError(sites, scale.step, scale.ends, scale.format == E4M3))
        weighted = [name for name in group.names if name in solution.weights]
        own += [WeightError(name, solution.weights[name], solution.bias_shifts.get(name)) for name in weighted]
    return [_Source(some, keepers) for keepers, some in errors.items()]
