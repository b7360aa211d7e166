"""Quantizing attention's two products, where that costs little.

No technique lowers their error, so all the earlier trials leave them in float. This step then tries them quantized: all
of them, or else the least harmful ones, if their format allows a mixture.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace

import numpy as np

from onnxq.evaluation.evaluator import Evaluator
from onnxq.graph.attention import attention_of
from onnxq.graph.layers import Layer
from onnxq.passes.candidate import Candidate, PlannedModel
from onnxq.passes.layer_groups import layer_groups
from onnxq.passes.plan.selection import user_choices
from onnxq.refine.measuring.group_errors import group_errors
from onnxq.refine.measuring.harm import HarmMeter
from onnxq.refine.step import Context, Step
from onnxq.refine.trials import Scored
from onnxq.targets import target_named
from onnxq.targets.formats import spelled
from onnxq.targets.formats.base import LayerFormat


@dataclass(frozen=True)
class AttentionConstants:
    """The tuned constants of the choice of quantized attention."""

    allowed_loss_db: float = 1.0
    """What all the quantized attentions may cost together."""
    samples: int = 3
    """How many samples harm is measured on. Few are enough to order the attentions, as a trial checks the choice."""


CONSTANTS = AttentionConstants()


@dataclass(frozen=True)
class _RankedAttention:
    products: list[str]
    noise_share: float
    """Its share of the noise that all the attentions cause at the outputs."""


def _start_in_float(planned: PlannedModel) -> PlannedModel:
    reasons = dict(planned.float_layers)
    for name, layer_format in _optional_products(planned).items():
        cost = f"costs over {CONSTANTS.allowed_loss_db:g} dB here"
        reasons[name] = f"{layer_format.name.upper()} attention {cost}; --include forces it"
    return planned.with_float_layers(reasons)


def _quantize_attention(best: Scored, context: Context) -> Scored:
    products = _optional_products(context.planned)
    return _with_affordable_attention(best, products, context) if products else best


STEP = Step(_quantize_attention, prepare=_start_in_float)


def _optional_products(planned: PlannedModel) -> dict[str, LayerFormat]:
    """Attention's products that this step decides on, each with its format. Empty if nothing else is quantized."""
    asked_for = user_choices(planned.model, planned.settings).nodes
    uncalibrated = set(planned.uncalibrated)

    def is_optional(layer: Layer) -> bool:
        if layer.weight_index is not None or layer.node in asked_for or not attention_of(layer.node):
            return False
        return all(tensor.name in uncalibrated for tensor in layer.node.inputs)

    quantized = planned.plan.quantized_layers(planned.model)
    optional = {layer.node.name for layer in quantized if is_optional(layer)}
    if len(optional) == len(quantized):
        return {}
    formats = target_named(planned.settings.target).formats
    return {layer.name: formats[layer.format] for layer in planned.plan.layers if layer.name in optional}


def _with_affordable_attention(best: Scored, products: Mapping[str, LayerFormat], context: Context) -> Scored:
    with_all = _quantizing(best.candidate, products)
    planned_with_all = with_all.with_float_layers_planned()
    # An attention whose next layer is float has no fused INT8 kernel, so the plan may keep them all float anyway.
    if products.keys() <= planned_with_all.plan.float_reasons.keys():
        return replace(best, candidate=with_all)  # so that the summary gives the plan's reason

    name = f"{spelled(layer_format.name for layer_format in products.values())} attention"
    least_db = best.sqnr_db - CONSTANTS.allowed_loss_db
    whole = context.trials.score(name, with_all, built_on=best.techniques)
    if whole.sqnr_db >= least_db:
        return whole

    separable = {product for product, layer_format in products.items() if layer_format.splits_attention}
    ranked = _by_rising_harm(planned_with_all, separable, context.evaluator)
    count = _affordable_count(ranked, without_db=best.sqnr_db, with_all_db=whole.sqnr_db, least_db=least_db)
    while count:
        chosen = {product for attention in ranked[:count] for product in attention.products}
        candidate = _quantizing(best.candidate, chosen)
        tried = context.trials.score(f"{name} in {count} of {len(ranked)}", candidate, built_on=best.techniques)
        if tried.sqnr_db >= least_db:
            return tried
        count = count * 2 // 3
    return best


def _quantizing(candidate: Candidate, products: Container[str]) -> Candidate:
    """The candidate with these products no longer left in float."""
    others = {name: reason for name, reason in candidate.float_layers.items() if name not in products}
    return candidate.with_float_layers(others)


def _by_rising_harm(candidate: Candidate, products: Container[str], evaluator: Evaluator) -> list[_RankedAttention]:
    """The attentions that these products form, least harmful first. Empty if there are not two to choose from."""
    groups = [group for group in layer_groups(candidate) if all(name in products for name in group.names)]
    if len(groups) < 2:
        return []
    sources = [source.errors for source in group_errors(candidate, groups) if len(source.groups) == 1]
    harms = HarmMeter(candidate.model, sources, evaluator).measure(CONSTANTS.samples).noises
    total = harms.sum() or 1
    return [_RankedAttention(groups[index].names, harms[index] / total) for index in np.argsort(harms, kind="stable")]


def _affordable_count(ranked: list[_RankedAttention], without_db: float, with_all_db: float, least_db: float) -> int:
    """How many of the least harmful attentions are expected to keep the SQNR above `least_db`, as noise adds up."""
    spare_noise = _noise(least_db) - _noise(without_db)
    attention_noise = _noise(with_all_db) - _noise(without_db)
    running_shares = np.cumsum([attention.noise_share for attention in ranked])
    return int(np.searchsorted(running_shares, spare_noise / attention_noise))


def _noise(sqnr_db: float) -> float:
    return 10 ** (-sqnr_db / 10)
