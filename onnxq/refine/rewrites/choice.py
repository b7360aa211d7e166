"""The forms that each region could take, for the rewriting techniques to choose among.

Smoothing and centring go by each layer's own noise. Per-token scales and rotations add work at run time, so for those
each region's noise is followed to the model's outputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from onnxq.evaluation.evaluator import Evaluator
from onnxq.graph.twins import twin_inputs
from onnxq.numerics.arrays import Array
from onnxq.numerics.hadamard import block_for
from onnxq.numerics.scale import OperandSpec
from onnxq.passes.candidate import Candidate, PlannedModel
from onnxq.passes.perturb import InputError
from onnxq.refine.measuring.harm import HarmMeter
from onnxq.refine.measuring.rows import FEWEST_ROWS, row_count
from onnxq.refine.measuring.statistics import RefinementStatistics
from onnxq.refine.rewrites.block_forms import block_form
from onnxq.refine.rewrites.pricing import UNCHANGED, InputForm, NoiseModel, Sink, sinks_of
from onnxq.refine.rewrites.records import rewrites_for
from onnxq.refine.rewrites.regions import Region
from onnxq.refine.rewrites.row_forms import row_form
from onnxq.refine.rewrites.static_forms import CONSTANTS as SMOOTHING
from onnxq.refine.rewrites.static_forms import static_form
from onnxq.storage.table import Rewrite


@dataclass(frozen=True)
class RunTimeConstants:
    """The tuned constants that per-token scales and rotations share."""

    least_own_gain: float = 1.12
    """The ratio by which either must lower a region's own noise to be considered at all. It is 0.5 dB."""
    negligible_noise: float = 10**-4.6
    """No work is added at run time if all of it would save less than this share of the outputs' signal. It is 46 dB."""
    samples: int = 3
    """How many samples the noise at the outputs is measured on."""
    samples_with_rotations: int = 8
    """The same with `--refine best`, where it also decides on rotations, which cost more."""


CONSTANTS = RunTimeConstants()


@dataclass(frozen=True)
class RegionForms:
    """A region's best form of each kind. A kind that would gain too little repeats the simpler one before it."""

    region: Region
    sinks: list[Sink]
    static: InputForm
    per_token: InputForm
    rotated: InputForm

    @staticmethod
    def only(region: Region, sinks: list[Sink], form: InputForm) -> "RegionForms":
        return RegionForms(region, sinks, static=form, per_token=form, rotated=form)

    @property
    def gains_by_token(self) -> bool:
        return self.per_token is not self.static

    @property
    def gains_by_rotation(self) -> bool:
        return self.rotated is not self.per_token


@dataclass(frozen=True)
class OutputNoise:
    """The noise that rounding the activations causes at the outputs, with each region in its `per_token` form."""

    by_region: Array
    """It is zero for a region that has only a static form, which counts among the others."""
    standard_errors: Array
    """Those of `by_region`."""
    from_others: float
    total: float


class RewriteChoice:
    """The forms for a model that has no rewrites yet, from the first pass over the data."""

    def __init__(
        self, candidate: Candidate, regions: Sequence[Region], first: RefinementStatistics, evaluator: Evaluator
    ) -> None:
        plan = candidate.plan
        self._candidate = candidate
        self._evaluator = evaluator
        self._row_anchors = {region.anchor.name for region in row_regions(candidate, regions)}
        self._with_searched_range = {name for group in plan.groups if group.method == "auto" for name in group.tensors}
        self.channels = {name: statistics for name, statistics in first.channels.items() if name in plan.inputs}
        self.regions: list[RegionForms] = []
        quantized = {layer.name for layer in plan.layers if layer.is_quantized}
        tied = candidate.tied_layers()
        for region in regions:
            # A node that is added for the sake of a float layer would only cost time.
            is_usable = region.folds or all(sink.node.name in quantized for sink in region.sinks)
            sinks = sinks_of(region, self.channels, tied) if is_usable else []
            if sinks:
                self.regions.append(self._forms_of(region, sinks, first.rows.get(region.anchor.name, [])))

    def rewrites(self, chosen: Sequence[InputForm]) -> list[Rewrite]:
        """The rewrites that give each of `regions` its chosen form."""
        regions = [forms.region for forms in self.regions]
        forms = {region.anchor.name: form for region, form in zip(regions, chosen, strict=True)}
        for first, second in twin_inputs(self._candidate.model):  # twins keep one weight
            if first in forms and second in forms:
                forms[first] = forms[second] = min(forms[first], forms[second], key=lambda form: form.noise)
        return rewrites_for(regions, list(forms.values()), self.channels, self._candidate.settings)

    @cached_property
    def output_noise(self) -> OutputNoise:
        """Measured when it is first needed, by running the model."""
        sites = self._candidate.plan.sites
        with_choice = [i for i, forms in enumerate(self.regions) if forms.gains_by_token or forms.gains_by_rotation]
        steps = {self.regions[i].region.anchor.name: self._equivalent_step(self.regions[i]) for i in with_choice}
        sources = [[InputError(sites[name], step)] for name, step in steps.items()]
        others = [InputError(sites[name], step) for name, step in self._input_steps().items() if name not in steps]

        has_rotations = self._candidate.settings.refine == "best"
        samples = CONSTANTS.samples_with_rotations if has_rotations else CONSTANTS.samples
        harms = HarmMeter(self._candidate.model, [*sources, others], self._evaluator).measure(samples)

        noises = np.zeros(len(self.regions) + 1)  # the last is for the others
        noises[[*with_choice, -1]] = harms.noises
        standard_errors = np.zeros(len(self.regions))
        standard_errors[with_choice] = harms.standard_errors[:-1]
        return OutputNoise(noises[:-1], standard_errors, from_others=noises[-1], total=noises.sum())

    def _input_steps(self) -> dict[str, Array]:
        """The step at which each weighted layer's input would be rounded."""
        plan = self._candidate.plan
        scales = self._candidate.solution.activations
        weighted = {layer.name for layer in plan.layers if layer.weighted}
        steps = {name: scales[name].step for name, sites in plan.sites.items() if sites[0].node in weighted}
        for forms in self.regions:
            name = forms.region.anchor.name
            if name in self._row_anchors and forms.static.noise:
                steps[name] = self._equivalent_step(forms)
        return steps

    def _equivalent_step(self, forms: RegionForms) -> Array:
        """Each channel's step at which rounding the input alone gives as much noise as the `per_token` form."""
        form = forms.per_token
        activity = self.channels[forms.region.anchor.name].activity
        factors = np.ones(forms.region.channels) if form.factors is None else form.factors
        per_squared_step = sum((sink.gains * activity) @ factors**2 / 12 / sink.signal for sink in forms.sinks)
        return factors * np.sqrt(form.noise / per_squared_step)

    def _forms_of(self, region: Region, sinks: list[Sink], rows: Sequence[Array]) -> RegionForms:
        name = region.anchor.name
        spec = self._weight_spec(region)
        if spec is None:
            return RegionForms.only(region, sinks, UNCHANGED)
        if name not in self._candidate.plan.sites and spec.granularity.block:
            return RegionForms.only(region, sinks, block_form(region, sinks, rows, spec.granularity.block))
        noise_model = NoiseModel.of(spec.format, self._candidate.settings)
        static = static_form(region, sinks, self.channels, noise_model)
        if name in self._row_anchors and static.noise > 0 and row_count(rows) >= FEWEST_ROWS:
            return self._with_row_forms(region, sinks, static, np.concatenate(rows), noise_model)
        return RegionForms.only(region, sinks, static)

    def _with_row_forms(
        self, region: Region, sinks: list[Sink], static: InputForm, rows: Array, noise_model: NoiseModel
    ) -> RegionForms:
        settings = self._candidate.settings
        channels = self.channels[region.anchor.name]
        # A range or a method that the user chose is for the whole tensor.
        by_token = _allows_per_token_scales(self._candidate) and region.anchor.name in self._with_searched_range
        per_token = static
        if by_token:
            tried = row_form(region, sinks, channels, rows, noise_model, block=None, per_token=True)
            per_token = _if_clearly_better(tried, static, noise_model)

        block = block_for(region.channels) if settings.refine == "best" else None
        rotated = per_token
        if block:
            tried = row_form(region, sinks, channels, rows, noise_model, block=block, per_token=by_token)
            rotated = _if_clearly_better(tried, per_token, noise_model)
        return RegionForms(region, sinks, static, per_token, rotated)

    def _weight_spec(self, region: Region) -> OperandSpec | None:
        """That of the first layer that reads the region's anchor and whose weight is to be quantized."""
        specs = self._candidate.plan.weights
        for sink in region.sinks:
            if sink.data is region.anchor and sink.node.name in specs:
                return specs[sink.node.name]
        return None


def row_regions(planned: PlannedModel, regions: Sequence[Region]) -> list[Region]:
    """The regions that could be rewritten at run time: one tensor with a scale of its own, which only products read."""
    if not _allows_per_token_scales(planned) and planned.settings.refine != "best":
        return []
    integer_groups = [group for group in planned.plan.groups if not group.spec.format.relative_noise]
    with_own_scale = {group.tensors[0] for group in integer_groups if len(group.tensors) == 1}

    def has_only_products(region: Region) -> bool:
        readers = {site.node for site in planned.plan.sites[region.anchor.name]}
        sinks = {sink.node.name for sink in region.sinks}
        graphs = {sink.node.graph for sink in region.sinks}
        return region.axis == -1 and len(graphs) == 1 and readers == sinks

    return [region for region in regions if region.anchor.name in with_own_scale and has_only_products(region)]


def worth_the_cost(savings: Array, costs: Array, allowance: float) -> Array:
    """Which to take: all but those that save the least noise for their cost, and together no more than `allowance`."""
    least_worth_first = np.argsort(savings / costs, kind="stable")
    forgone = np.cumsum(savings[least_worth_first])
    is_taken = np.zeros(len(savings), bool)
    if savings.sum() > CONSTANTS.negligible_noise:
        is_taken[least_worth_first] = forgone > allowance
    return is_taken


def _allows_per_token_scales(planned: PlannedModel) -> bool:
    return planned.settings.has_per_token_scales(planned.model) and not planned.settings.static_scales


def _if_clearly_better(form: InputForm, otherwise: InputForm, noise_model: NoiseModel) -> InputForm:
    has_own_kernels = noise_model.pays_for_each_node and form.per_token
    least_gain = SMOOTHING.own_kernel_gain if has_own_kernels else CONSTANTS.least_own_gain
    return form if 0 < form.noise * least_gain < otherwise.noise else otherwise
