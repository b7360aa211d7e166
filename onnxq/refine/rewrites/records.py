"""Turning the chosen forms into `Rewrite`s, which the scale table records and `apply_rewrites` carries out."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from onnxq.graph.gating import gate_line
from onnxq.graph.integer_forms import on_levels
from onnxq.graph.layers import CONVOLUTIONS
from onnxq.numerics.arrays import Array
from onnxq.numerics.channels import ChannelStatistics
from onnxq.numerics.half import nearest_half
from onnxq.options.settings import Settings
from onnxq.refine.rewrites.pricing import InputForm
from onnxq.refine.rewrites.regions import Region
from onnxq.storage.table import GATED, PER_TOKEN, ROTATION, Rewrite


def rewrites_for(
    regions: Sequence[Region], forms: Sequence[InputForm], channels: Mapping[str, ChannelStatistics], settings: Settings
) -> list[Rewrite]:
    """The rewrites that give each region its form.

    Smoothing and centring come first, as a node that is added for per-token scales or a rotation would keep them from
    folding.
    """
    early = []
    late = []
    for region, form in zip(regions, forms, strict=True):
        statistics = channels[region.anchor.name]
        if form.factors is None:
            form = replace(form, factors=_factors_for_unit_slope(region))
        if form.shifts is not None and not region.can_shift:
            # As after an RMSNorm, which has no offset. The shifts then become an Add, after the factors have folded.
            shifts = form.shifts if form.factors is None else form.shifts / form.factors
            unfolded = replace(region, sources=[])
            late.append(_channel_rewrite(unfolded, replace(form, factors=None, shifts=shifts), statistics, settings))
            form = replace(form, shifts=None)
        if form.factors is not None or form.shifts is not None:
            early.append(_channel_rewrite(region, form, statistics, settings))
        if form.block:
            late.append(_row_rewrite(ROTATION, region, block=form.block))
        if form.per_token:
            late.append(_row_rewrite(PER_TOKEN, region, offset=form.offset))
    return early + late


def _factors_for_unit_slope(region: Region) -> Array | None:
    """One factor for all channels, with which a region's hard gates need no Mul by their slope."""
    slopes = {gate_line(gate)[0] for gate in region.gates}
    return np.full(region.channels, 1 / slopes.pop(), np.float32) if len(slopes) == 1 else None


def _row_rewrite(kind: str, region: Region, block: int | None = None, offset: int | None = None) -> Rewrite:
    return Rewrite(
        kind,
        region.anchor.name,
        axis=-1,
        folded=False,
        consumers=_consumers(region),
        factors=None,
        shifts=None,
        block=block,
        offset=offset,
    )


def _channel_rewrite(region: Region, form: InputForm, statistics: ChannelStatistics, settings: Settings) -> Rewrite:
    if settings.remainder == "fp16" and not region.folds:
        form = _exact_in_half(form)
    if region.gates and form.factors is not None:
        form = replace(form, factors=on_levels(form.factors))
    return Rewrite(
        _kind(region, form),
        region.anchor.name,
        axis=region.axis,
        folded=region.folds,
        consumers=_consumers(region),
        factors=form.factors,
        shifts=form.shifts,
        means=_centred_means(form, statistics),
    )


def _kind(region: Region, form: InputForm) -> str:
    if form.factors is None:
        return "centring"
    if region.gates:
        return GATED
    if any(source.kind in CONVOLUTIONS for source in region.sources):
        return "equalization"
    return "smoothing"


def _consumers(region: Region) -> list[str]:
    return [sink.node.name for sink in region.sinks if sink.data is region.anchor]


def _centred_means(form: InputForm, statistics: ChannelStatistics) -> Array | None:
    """Each channel's mean after centring. A form with per-token scales or a rotation is centred on it, so has none."""
    if form.shifts is None or form.per_token or form.block:
        return None
    means = statistics.mean - form.shifts
    if form.factors is not None:
        means = means / form.factors
    return means.astype(np.float32)


def _exact_in_half(form: InputForm) -> InputForm:
    """With the factors and shifts that an FP16 Mul and Add hold, since the next layer must undo those numbers."""
    factors = None if form.factors is None else 1 / nearest_half(1 / form.factors)
    shifts = None if form.shifts is None else nearest_half(form.shifts)
    return replace(form, factors=factors, shifts=shifts)
