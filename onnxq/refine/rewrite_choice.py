"""Choosing the rewrites: smoothing and centring by each layer's own noise, the rest by the noise at the outputs.

Per-token scales and rotations add work at run time. So each region's noise is followed to the model's outputs, and
the regions that would gain least there go without.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from onnxq.evaluation.evaluator import Evaluator
from onnxq.graph.integer_forms import on_levels
from onnxq.graph.layers import CONVOLUTIONS
from onnxq.numerics.arrays import Array
from onnxq.numerics.hadamard import block_for
from onnxq.numerics.number_format import NumberFormat
from onnxq.options.settings import Settings
from onnxq.passes.candidate import Candidate, PlannedModel
from onnxq.passes.perturb import InputError
from onnxq.refine.blocks import scaled_form
from onnxq.refine.harm import HarmMeter
from onnxq.refine.regions import Region
from onnxq.refine.row_forms import FEWEST_ROWS, row_form
from onnxq.refine.smoothing import (
    InputForm,
    NoiseModel,
    Sink,
    exact_in_half,
    held_out_clipping,
    sinks_of,
    static_form,
)
from onnxq.refine.statistics import RefinementStatistics
from onnxq.storage.table import GATED, PER_TOKEN, ROTATION, Rewrite

_COMPENSATED_NOISE = 0.5  # the share of the weights' rounding noise that compensation typically leaves
_LEAST_OWN_GAIN = 1.12  # 0.5 dB in a region's own noise
# What all the regions that go without may together add to the outputs' noise: 0.1 dB, and 0.25 dB.
_FORGONE_BY_STATIC_SCALES, _FORGONE_WITHOUT_ROTATION = 0.025, 0.06
_NEGLIGIBLE_NOISE = 10**-4.6  # of the outputs' signal, so 46 dB
_SAMPLES, _SAMPLES_FOR_ROTATIONS = 3, 8
_STANDARD_ERRORS = 2


@dataclass(frozen=True)
class _Options:
    """A region's forms. Each of the last two is the one before it, where it would gain too little."""

    region: Region
    sinks: list[Sink]
    static: InputForm
    per_token: InputForm
    rotated: InputForm


def uses_per_token_scales(settings: Settings) -> bool:
    """Whether the recipe and one of its formats allow per-token scales."""
    return any(one.has_per_token_scales for one in settings.formats) and not settings.static_scales


def row_regions(planned: PlannedModel, regions: Sequence[Region]) -> list[Region]:
    """The regions that could be rewritten at run time: one tensor with a scale of its own, which only products read."""
    if not uses_per_token_scales(planned.settings) and planned.settings.refine != "best":
        return []
    alone = {x.tensors[0] for x in planned.plan.groups if len(x.tensors) == 1 and not x.spec.format.relative_noise}

    def fits(region: Region) -> bool:
        readers = {site.node for site in planned.plan.sites[region.anchor.name]}
        graphs = {sink.node.graph for sink in region.sinks}
        return region.axis == -1 and len(graphs) == 1 and readers == {sink.node.name for sink in region.sinks}

    return [region for region in regions if region.anchor.name in alone and fits(region)]


class RewriteChoice:
    """The rewrites for a model that has none yet, from the first pass over the data."""

    def __init__(
        self, candidate: Candidate, regions: Sequence[Region], first: RefinementStatistics, evaluator: Evaluator
    ) -> None:
        self._candidate, self._first, self._evaluator = candidate, first, evaluator
        self._channels = {name: one for name, one in first.channels.items() if name in candidate.plan.inputs}
        self._by_rows = {region.anchor.name for region in row_regions(candidate, regions)}
        self._searched = {name for group in candidate.plan.groups if group.method == "auto" for name in group.tensors}
        quantized = {layer.name for layer in candidate.plan.layers if layer.is_quantized}
        usable = [x for x in regions if x.folds or all(sink.node.name in quantized for sink in x.sinks)]
        self._options = [self._options_for(x, sinks) for x in usable if (sinks := sinks_of(x, self._channels))]

    def static(self) -> list[Rewrite]:
        """Smoothing and centring alone."""
        return self._rewrites([one.static for one in self._options])

    def per_token(self) -> list[Rewrite]:
        """With per-token scales where they pay. Empty if that is nowhere."""
        if all(one.per_token is one.static for one in self._options):
            return []
        forms = self._without_rotations(self._harms[0].sum())
        return self._rewrites(forms) if any(form.per_token for form in forms) else []

    def rotated(self) -> list[Rewrite]:
        """With rotations too, where they pay. Empty if that is nowhere."""
        if all(one.rotated is one.per_token for one in self._options):
            return []
        harms, options = self._harms[0], self._options
        ratios = np.array([1 if x.rotated is x.per_token else x.rotated.noise / x.per_token.noise for x in options])
        savings = (harms + self._harms[1])[:-1] * (1 - ratios)
        costs = [
            x.region.channels * (x.rotated.block or 1) * self._channels[x.region.anchor.name].positions for x in options
        ]
        least_noise = harms[-1] + harms[:-1] @ ratios
        chosen = _worth_it(savings, np.array(costs, float), _FORGONE_WITHOUT_ROTATION * least_noise)
        others = self._without_rotations(least_noise, skipped=chosen)
        forms = [one.rotated if wanted else form for one, form, wanted in zip(options, others, chosen, strict=True)]
        return self._rewrites(forms) if chosen.any() else []

    def _without_rotations(self, total_noise: float, skipped: Array | bool = False) -> list[InputForm]:
        # Too few scales cost far more than too many, so each harm is taken at the most that it may be.
        harms = (self._harms[0] + _STANDARD_ERRORS * self._harms[1])[:-1] * np.logical_not(skipped)
        savings = harms * [
            0 if x.per_token is x.static else x.static.noise / x.per_token.noise - 1 for x in self._options
        ]
        chosen = _worth_it(savings, np.ones(len(savings)), _FORGONE_BY_STATIC_SCALES * total_noise)
        return [one.per_token if wanted else one.static for one, wanted in zip(self._options, chosen, strict=True)]

    @cached_property
    def _harms(self) -> Array:
        """[2, regions + 1]: the outputs' noise from each region that has a choice, and last from all other tensors.

        Below it are the standard errors.
        """
        plan, scales = self._candidate.plan, self._candidate.solution.activations
        open_ones = [index for index, one in enumerate(self._options) if one.rotated is not one.static]
        steps = {
            self._options[index].region.anchor.name: self._equivalent_step(self._options[index]) for index in open_ones
        }
        sources = [[InputError(plan.sites[name], step)] for name, step in steps.items()]
        weighted = {layer.name for layer in plan.layers if layer.weighted}
        others = {name: scales[name].step for name, sites in plan.sites.items() if sites[0].node in weighted}
        others |= {
            x.region.anchor.name: self._equivalent_step(x)
            for x in self._options
            if x.region.anchor.name in self._by_rows and x.static.noise
        }
        sources.append([InputError(plan.sites[name], step) for name, step in others.items() if name not in steps])
        measured = HarmMeter(self._candidate.model, sources, self._evaluator).measure(
            _SAMPLES_FOR_ROTATIONS if self._candidate.settings.refine == "best" else _SAMPLES
        )
        harms = np.zeros((2, len(self._options) + 1))
        harms[:, [*open_ones, -1]] = measured.noises, measured.standard_errors
        return harms

    def _equivalent_step(self, options: _Options) -> Array:
        """The steps at which rounding the input alone gives as much noise as the form without a rotation."""
        form, activity = options.per_token, self._channels[options.region.anchor.name].activity
        factors = np.ones(options.region.channels) if form.factors is None else form.factors
        per_step = sum((sink.gains * activity) @ factors**2 / 12 / sink.signal for sink in options.sinks)
        return factors * np.sqrt(form.noise / per_step)

    def _options_for(self, region: Region, sinks: list[Sink]) -> _Options:
        settings, name = self._candidate.settings, region.anchor.name
        specs = self._candidate.plan.weights
        spec = next(
            (specs[x.node.name] for x in region.sinks if x.data is region.anchor and x.node.name in specs), None
        )
        if spec is None:
            return _Options(region, sinks, *[InputForm(0.0)] * 3)
        if name not in self._candidate.plan.sites and spec.granularity.block:
            form = scaled_form(region, sinks, self._first.rows.get(name, []), spec.granularity.block)
            return _Options(region, sinks, *[form] * 3)
        noise_model = _noise_model(spec.format, settings)
        static = per_token = rotated = static_form(region, sinks, self._channels, noise_model)
        rows = self._first.rows.get(name, []) if name in self._by_rows and static.noise > 0 else []
        if sum(map(len, rows)) >= FEWEST_ROWS:
            # A range that the user chose, or its method, is for the whole tensor.
            by_token, sample = uses_per_token_scales(settings) and name in self._searched, np.concatenate(rows)
            priced = partial(row_form, region, sinks, self._channels[name], sample, noise_model)
            clipping = held_out_clipping(static, sinks, self._channels[name], noise_model)
            static = per_token = rotated = replace(static, noise=static.noise + clipping)
            if by_token:
                per_token = rotated = _better(static, priced(None, True))
            if settings.refine == "best" and (block := block_for(region.channels)):
                rotated = _better(per_token, priced(block, by_token))
        return _Options(region, sinks, static, per_token, rotated)

    def _rewrites(self, forms: Sequence[InputForm]) -> list[Rewrite]:
        """Those of the channels come first, as a node that is added at run time would keep others from folding."""
        of_channels, of_rows = [], []
        for options, form in zip(self._options, forms, strict=True):
            region, name = options.region, options.region.anchor.name
            consumers = [sink.node.name for sink in region.sinks if sink.data is region.anchor]
            if form.shifts is not None and not region.can_shift:  # as after an RMSNorm, which has no offset
                shifts = form.shifts if form.factors is None else form.shifts / form.factors
                added = replace(form, factors=None, shifts=shifts)
                of_rows.append(self._channel_rewrite(replace(region, sources=[]), consumers, added))
                form = replace(form, shifts=None)
            if form.factors is not None or form.shifts is not None:
                of_channels.append(self._channel_rewrite(region, consumers, form))
            if form.block:
                of_rows.append(Rewrite(ROTATION, name, -1, False, consumers, None, None, block=form.block))
            if form.per_token:
                of_rows.append(Rewrite(PER_TOKEN, name, -1, False, consumers, None, None, offset=form.offset))
        return of_channels + of_rows

    def _channel_rewrite(self, region: Region, consumers: list[str], form: InputForm) -> Rewrite:
        if self._candidate.settings.remainder == "fp16" and not region.folds:
            form = exact_in_half(form)
        between_convolutions = any(source.kind in CONVOLUTIONS for source in region.sources)
        kind = "centring" if form.factors is None else "equalization" if between_convolutions else "smoothing"
        if region.gates and form.factors is not None:
            kind, form = GATED, replace(form, factors=on_levels(form.factors))
        means = None
        if form.shifts is not None and not (form.per_token or form.block):  # those are centred on their means
            means = self._channels[region.anchor.name].mean - form.shifts
            means = (means if form.factors is None else means / form.factors).astype(np.float32)
        return Rewrite(kind, region.anchor.name, region.axis, region.folds, consumers, form.factors, form.shifts, means)


def _noise_model(weights: NumberFormat, settings: Settings) -> NoiseModel:
    weight_levels = weights.high / weights.finest_step
    levels = weight_levels if weights.relative_noise else 2 ** (settings.activation_bits - 1) - 1
    share = 1.0 if settings.refine == "fast" else _COMPENSATED_NOISE
    return NoiseModel(levels, weight_levels, settings.per_tensor_weights, share, weights.relative_noise)


def _better(simple: InputForm, elaborate: InputForm) -> InputForm:
    return elaborate if 0 < elaborate.noise * _LEAST_OWN_GAIN < simple.noise else simple


def _worth_it(savings: Array, costs: Array, allowance: float) -> Array:
    """Which to take: all but those that save the least for their cost, and together no more than the allowance."""
    order = np.argsort(savings / costs, kind="stable")
    chosen = np.zeros(len(savings), bool)
    chosen[order] = np.cumsum(savings[order]) > max(allowance, _NEGLIGIBLE_NOISE)
    return chosen
