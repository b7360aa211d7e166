"""A float model with its plan, and then with its scales: what searches vary and emit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from typing_extensions import Self

from onnxq.graph.attention import attention_of
from onnxq.graph.ir import Model
from onnxq.numerics.histogram import Statistics
from onnxq.options.settings import Settings
from onnxq.passes.centring import allow_for_centring
from onnxq.passes.collect import unusable_tensors
from onnxq.passes.emit import emit
from onnxq.passes.plan import Plan, make_plan, require_quantized
from onnxq.passes.plan.selection import user_choices
from onnxq.passes.solve import FrozenScales, Solution, solve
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

    @property
    def uncalibrated(self) -> list[str]:
        """The activations whose scales depend on data."""
        groups = [group for group in self.plan.groups if self.frozen.activations.keys().isdisjoint(group.tensors)]
        return [name for group in groups if group.needs_statistics for name in group.tensors]

    def without_unusable(self, statistics: Statistics) -> Self:
        """Without the quantizers that the data gave no range for."""
        reasons = unusable_tensors(statistics, centred=bool(self.rewrites))
        unusable = {name: reasons[name] for name in self.uncalibrated if name in reasons}
        if not unusable:
            return self
        plan = make_plan(self.model, self.settings, self.plan.float_reasons, unusable, within=self.plan)
        return replace(self, plan=require_quantized(plan, self.settings, self.model.label))

    def without_short_attention(self, shapes: ShapeRanges) -> Self:
        """With attention of dynamic length in float, if inputs of these shapes are too short to keep it fused."""
        inputs = [tensor for tensor in self.model.graph.inputs if tensor.name in shapes]
        lengths = [n for x in inputs for axis, n in enumerate(shapes[x.name][0]) if axis and x.dim(axis) is None]
        formats, nodes, reasons = target_named(self.settings.target).formats, self.model.nodes_by_name(), {}
        for layer in self.plan.layers if lengths else ():
            least = formats[layer.format].shortest_attention
            if min(lengths) < least and layer.is_quantized and not (layer.weighted or layer.given):
                attention = attention_of(nodes[layer.name])
                if attention is not None and attention.length is None:
                    reasons[layer.name] = f"attention is fused only in FP16, as some samples are under {least} long"
        asked = {node.name for node in user_choices(self.model, self.settings).nodes} if reasons else set()
        return self.keeping_float({name: why for name, why in reasons.items() if name not in asked})

    def keeping_float(self, reasons: Mapping[str, str]) -> Self:
        """With more layers left in float, each for its reason. No scale changes."""
        if not reasons:
            return self
        kept = {**reasons, **self.plan.float_reasons}
        return replace(self, plan=make_plan(self.model, self.settings, kept, within=self.plan))

    def solved(self, statistics: Statistics, **options: Any) -> "Candidate":
        """With the scales that `solve` finds. `options` go to it."""
        solution = solve(self.model, self.plan, statistics.histograms, self.settings, self.frozen, **options)
        solution = allow_for_centring(self.model, solution, self.rewrites)
        planned = (getattr(self, one.name) for one in fields(PlannedModel))
        return Candidate(*planned, statistics=statistics, solution=solution)


@dataclass(frozen=True, kw_only=True)
class Candidate(PlannedModel):
    """A planned model with all its scales, which can be emitted and scored."""

    statistics: Statistics
    solution: Solution

    def emit(self) -> tuple[Model, list[TableRow]]:
        return emit(self.model, self.plan, self.solution, self.settings)
