"""A float model with its plan, and then with its scales: what searches vary and emit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from typing_extensions import Self

from onnxq.graph.attention import attention_of
from onnxq.graph.embeddings import tied_layers
from onnxq.graph.ir import Model
from onnxq.numerics.histogram import Statistics
from onnxq.options.settings import Settings
from onnxq.passes.centring import allow_for_centring
from onnxq.passes.collect import unusable_tensors
from onnxq.passes.emit import emit
from onnxq.passes.plan import Plan, make_plan, require_quantized
from onnxq.passes.plan.selection import user_choices
from onnxq.passes.solve import FrozenScales, QuantizedWeight, Solution, solve
from onnxq.storage.metadata import ChannelTransform, ShapeRanges
from onnxq.storage.table import Rewrite, TableRow
from onnxq.targets import target_named


@dataclass(frozen=True)
class PlannedModel:
    """What is settled before any sample is read."""

    model: Model
    """The prepared model, after `rewrites`."""
    settings: Settings
    plan: Plan
    frozen: FrozenScales = field(default_factory=FrozenScales)
    rewrites: Sequence[Rewrite] = ()
    transforms: Mapping[str, ChannelTransform] = field(default_factory=dict)
    """What the rewrites did to each tensor."""
    float_layers: Mapping[str, str] = field(default_factory=dict)
    """Layers to emit in float although `plan` quantizes them, each with the reason.

    They get scales all the same, so refinement can take them back. `keeping_float` changes the plan itself, for good.
    """

    @property
    def uncalibrated(self) -> list[str]:
        """The activations whose scales depend on data."""
        groups = [group for group in self.plan.groups if self.frozen.activations.keys().isdisjoint(group.tensors)]
        return [name for group in groups if group.needs_statistics for name in group.tensors]

    def tied_layers(self) -> set[str]:
        """The quantized layers whose integers the target also looks tokens up in."""
        if not target_named(self.settings.target).quantizes_tables:
            return set()
        weights = self.plan.weights
        layers = self.plan.quantized_layers(self.model)
        in_int8 = [one for one in layers if one.node.name in weights and weights[one.node.name].format.dtype == "int8"]
        return tied_layers(self.model, in_int8)

    def unusable(self, statistics: Statistics) -> dict[str, str]:
        """The activations that the data gave no range for, each with the reason."""
        reasons = unusable_tensors(statistics, centred=bool(self.rewrites))
        return {name: reasons[name] for name in self.uncalibrated if name in reasons}

    def without_unusable(self, statistics: Statistics) -> Self:
        """Without the quantizers of those activations."""
        unusable = self.unusable(statistics)
        if not unusable:
            return self
        plan = make_plan(self.model, self.settings, self.plan.float_reasons, unusable, within=self.plan)
        return replace(self, plan=require_quantized(plan, self.settings, self.model.label))

    def without_short_attention(self, shapes: ShapeRanges) -> Self:
        """With attention of dynamic length in float, if inputs of these shapes are too short to keep it fused."""
        shortest = _shortest_dynamic_length(self.model, shapes)
        if shortest is None:
            return self
        formats = target_named(self.settings.target).formats
        nodes = self.model.nodes_by_name()
        reasons = {}
        for layer in self.plan.layers:
            least = formats[layer.format].shortest_attention
            if shortest >= least or not layer.is_quantized or layer.weighted or layer.given:
                continue
            attention = attention_of(nodes[layer.name])
            if attention is not None and attention.length is None:
                reasons[layer.name] = f"attention is fused only in FP16, as some samples are under {least} long"
        if not reasons:
            return self
        asked_for = {node.name for node in user_choices(self.model, self.settings).nodes}
        return self.keeping_float({name: reason for name, reason in reasons.items() if name not in asked_for})

    def keeping_float(self, reasons: Mapping[str, str]) -> Self:
        """With a plan that leaves more layers in float, each for its reason. No scale changes."""
        if not reasons:
            return self
        kept = {**reasons, **self.plan.float_reasons}
        return replace(self, plan=make_plan(self.model, self.settings, kept, within=self.plan))

    def with_float_layers(self, reasons: Mapping[str, str]) -> Self:
        """With these as its `float_layers`, in place of those that it had."""
        return replace(self, float_layers=reasons)

    def with_float_layers_planned(self) -> Self:
        """With `float_layers` moved into the plan, which then says what is emitted."""
        return self.keeping_float(self.float_layers).with_float_layers({})

    def solved(self, statistics: Statistics, **options: Any) -> "Candidate":
        """With the scales that `solve` finds. `options` go to it."""
        solution = solve(self.model, self.plan, statistics.histograms, self.settings, self.frozen, **options)
        return self.with_solution(statistics, allow_for_centring(self.model, solution, self.rewrites))

    def with_solution(self, statistics: Statistics, solution: Solution) -> "Candidate":
        inherited = {member.name: getattr(self, member.name) for member in fields(PlannedModel)}
        return Candidate(**inherited, statistics=statistics, solution=solution)


@dataclass(frozen=True)
class SequentialFit:
    """Levels and biases with which each layer makes up for the errors of those before it."""

    layers: frozenset[str]
    """It holds only while exactly these layers are quantized. With fewer, it would make up for errors that are gone."""
    solution: Solution


@dataclass(frozen=True, kw_only=True)
class Candidate(PlannedModel):
    """A planned model with all its scales, which can be emitted and scored."""

    statistics: Statistics
    solution: Solution
    """Each layer is fitted on its own here, so any of them can go back to float."""
    sequential: SequentialFit | None = None

    def with_weights(self, weights: Mapping[str, QuantizedWeight]) -> Self:
        """With new levels for these layers. All bias corrections go, and the shifts for centring are made again."""
        solution = replace(self.solution, weights={**self.solution.weights, **weights})
        return replace(self, solution=allow_for_centring(self.model, solution, self.rewrites))

    def emit(self) -> tuple[Model, list[TableRow]]:
        """A quantized copy of the model, and a row for each quantizer."""
        plan = self.with_float_layers_planned().plan
        solution = self.solution
        if self.sequential is not None and self.sequential.layers == plan.quantized_names:
            solution = self.sequential.solution
        return emit(self.model, plan, solution, self.settings)


def _shortest_dynamic_length(model: Model, shapes: ShapeRanges) -> int | None:
    """The least size that any dynamic axis of an input takes, apart from the batch axis."""
    lengths = []
    for tensor in model.graph.inputs:
        if tensor.name in shapes:
            smallest_shape = shapes[tensor.name][0]
            lengths += [size for axis, size in enumerate(smallest_shape) if axis > 0 and tensor.dim(axis) is None]
    return min(lengths, default=None)
