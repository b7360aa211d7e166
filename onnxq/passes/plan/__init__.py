"""Deciding, with no data, what is quantized and how, which tensors share a scale, and why the rest stays float.

A plan holds only names, so it fits every copy of the model that it was made for.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import filterfalse

import numpy as np

from onnxq.errors import Error
from onnxq.graph.embeddings import embedding_lookups, suits_int8
from onnxq.graph.ir import FLOAT32, Constant, Model, Node, Tensor
from onnxq.graph.layers import COMPUTE_OPS, CONVOLUTIONS, LAYER_OPS, Layer, as_layer, is_activation
from onnxq.graph.quantizers import dequantizer_of
from onnxq.graph.rotation import is_rotation
from onnxq.graph.taps import can_tap
from onnxq.numerics.arrays import largest_magnitude
from onnxq.numerics.bounds import UNBOUNDED, Bounds
from onnxq.numerics.scale import OperandSpec
from onnxq.options.settings import Settings
from onnxq.passes.plan.mixtures import format_for, group_formats, require_float_inputs
from onnxq.passes.plan.selection import RangeOverride, UserChoices, user_choices
from onnxq.targets import target_named
from onnxq.targets.formats.base import LayerFormat, Sites, WeightOptions
from onnxq.targets.formats.fp16 import LEFT_FOR_FP16

Reasons = Mapping[str, str]
_NONE: Reasons = {}


@dataclass(frozen=True)
class Site:
    """One input of one node."""

    node: str
    index: int


@dataclass(frozen=True)
class PlannedLayer:
    """A compute node, and why it stays float if it does."""

    name: str
    op: str
    weighted: bool
    format: str
    float_reason: str | None
    given: bool = False
    """Whether the source already quantizes an operand, so that it can never go back to float."""

    @property
    def is_quantized(self) -> bool:
        return self.float_reason is None


@dataclass(frozen=True)
class ScaleGroup:
    """Activations that must share one scale, and how that scale is to be chosen."""

    tensors: list[str]
    spec: OperandSpec
    method: str
    amax: float | None = None
    """A range that the user gave, which wins over `method`."""
    bounds: Bounds = UNBOUNDED

    @property
    def needs_statistics(self) -> bool:
        return self.amax is None and self.method != "global"

    @staticmethod
    def of(
        tensors: list[str],
        layer_format: LayerFormat,
        settings: Settings,
        override: RangeOverride,
        bounds: Bounds = UNBOUNDED,
    ) -> "ScaleGroup":
        method, bits = override.method or settings.method, override.bits or settings.activation_bits
        bounds = bounds if method == "auto" and override.amax is None else UNBOUNDED
        spec = layer_format.activation_spec(bits, settings.asymmetric or bounds.is_lopsided)
        return ScaleGroup(tensors, spec, method, override.amax, bounds)


@dataclass(frozen=True)
class Plan:
    """Which layers are quantized, where the pairs go, and each operand's number format and granularity."""

    layers: list[PlannedLayer]
    sites: dict[str, list[Site]]
    """Each activation that gets a pair, and the inputs that read it through that."""
    groups: list[ScaleGroup] = field(default_factory=list)
    """Those activations, by the scale that they share."""
    weights: Mapping[str, OperandSpec] = field(default_factory=dict)
    """By layer, for those whose float weight is to be quantized."""
    embeddings: Sequence[str] = ()
    """The Gathers whose table is stored as INT8."""
    excluded: frozenset[str] = frozenset()
    """The nodes that the user wants left as they are."""
    float_inputs: Mapping[str, list[Site]] = field(default_factory=dict)
    """The inputs of the layers that quantize only their weights."""

    @cached_property
    def inputs(self) -> dict[str, list[Site]]:
        """Both kinds of activation, with their readers. Refinement measures these."""
        return {x: self.sites.get(x, []) + self.float_inputs.get(x, []) for x in (*self.sites, *self.float_inputs)}

    @property
    def float_reasons(self) -> dict[str, str]:
        return {layer.name: layer.float_reason for layer in self.layers if layer.float_reason is not None}

    def quantized_layers(self, model: Model) -> list[Layer]:
        nodes = model.nodes_by_name()
        return [as_layer(nodes[layer.name]) for layer in self.layers if layer.is_quantized]


def make_plan(
    model: Model, settings: Settings, kept_float: Reasons = _NONE, unusable: Reasons = _NONE, within: Plan | None = None
) -> Plan:
    """The plan for a model under a recipe and its target's rules.

    `kept_float` has a reason for each layer to leave in float, and `unusable` for each tensor that can have no scale.
    With `within`, no tensor is quantized that this earlier plan did not, so that its scales are enough.
    """
    target, choices, nodes = target_named(settings.target), user_choices(model, settings), model.nodes()
    unusable = {**unusable, **{x.name: "excluded" for x, wanted in choices.tensors.items() if not wanted}}
    formats = {
        node: format_for(as_layer(node), choices.formats.get(node, settings.format), target)
        for node in nodes
        if node.kind in LAYER_OPS
    }
    settled = set() if within is None else {layer.name for layer in within.layers if layer.is_quantized}

    def allowed(node: Node, index: int) -> bool:
        tensor = node.inputs[index]
        wanted = choices.nodes.get(node, True) or target.quantizes_outputs
        wanted = wanted and (within is None or tensor.name in within.sites) and tensor.name not in unusable
        return wanted and is_activation(tensor) and can_tap(node.graph) and dequantizer_of(tensor) is None

    def float_reason(layer: Layer, given: bool) -> str | None:
        node, layer_format = layer.node, formats[layer.node]
        if not choices.nodes.get(node, True):
            return "excluded"
        if node.name in kept_float:
            return kept_float[node.name]
        if node.name not in settled:
            forced = given or node in choices.nodes
            reason = layer_format.why_impossible(layer) or _why_impossible(layer)
            if reason := reason or (None if forced else layer_format.why_slow(layer)):
                return reason
        needed = [reader.inputs[index] for reader, index in layer_format.entry_sites(layer)]
        if node not in choices.nodes and not given and (output := layer_format.quantized_output(layer)):
            needed.append(output)
            if output.is_output:
                return "its integer kernel would quantize an output"
        return next((unusable[x.name] for x in needed if x.name in unusable), None)

    listed, layers = [], []
    for node in filterfalse(is_rotation, nodes):
        if node.kind in LAYER_OPS:
            layer, given = as_layer(node), [dequantizer_of(tensor) is not None for tensor in node.inputs[:2]]
            is_whole = all(given) if formats[node].quantizes_activations else any(given)
            reason, weighted = None if is_whole else float_reason(layer, any(given)), layer.weight_index is not None
            listed.append(PlannedLayer(node.name, node.op, weighted, formats[node].name, reason, any(given)))
            layers += [layer] if reason is None and not is_whole else []
        elif node.kind in COMPUTE_OPS:
            name = choices.formats.get(node, settings.format)
            reason = (
                f"the target has no {name.upper()} {node.op}"
                if target.formats[name].quantizes_weights
                else LEFT_FOR_FP16
            )
            listed.append(PlannedLayer(node.name, node.op, False, name, reason))
    forced = {x.name for x in listed if x.given} | {node.name for node in choices.nodes}
    alone = _without_partners([x for x in layers if x.node.name not in forced], listed, formats)
    listed = [replace(x, float_reason=alone[x.name]) if x.name in alone else x for x in listed]
    layers = [layer for layer in layers if layer.node.name not in alone]
    sites: Sites = {}
    for layer_format in target.formats.values():
        if own := [layer for layer in layers if formats[layer.node] is layer_format]:
            sites |= layer_format.sites(nodes, own, allowed)
    sites.update((site, None) for site in _asked_sites(choices) if allowed(*site))
    weight_only = [layer for layer in layers if not formats[layer.node].quantizes_activations]
    require_float_inputs(weight_only, sites, target)
    by_tensor = _by_tensor(sites, nodes)
    groups = _shared_scales(nodes, sites, list(by_tensor), target.scale_preserving_ops)
    overridden, scale_groups = _overridden(choices, sites, groups), []
    tensors = {node.inputs[index].name: node.inputs[index] for node, index in sites}
    for group, one in zip(groups, group_formats(groups, layers, formats, activation_format(settings)), strict=True):
        bounds = Bounds.covering([one.bounds_of(tensors[name]) for name in group])
        scale_groups.append(ScaleGroup.of(group, one, settings, overridden.get(group[0], RangeOverride()), bounds))
    weights = {
        layer.node.name: formats[layer.node].weight_spec(
            layer, weight_options(settings, choices.weight_bits.get(layer.node.name))
        )
        for layer in layers
        if layer.has_float_weight
    }
    embeddings = _int8_lookups(model, choices, kept_float, within) if target.quantizes_tables else []
    excluded = frozenset(node.name for node, wanted in choices.nodes.items() if not wanted)
    float_inputs = _by_tensor({(x.node, 0): None for x in weight_only if (x.node, 0) not in sites}, nodes)
    return Plan(listed, by_tensor, scale_groups, weights, embeddings, excluded, float_inputs)


def activation_format(settings: Settings) -> LayerFormat:
    """The format of an activation that no quantized layer reads."""
    able = (one for one in settings.formats if one.quantizes_activations)
    return next(able, target_named(settings.target).formats["int8"])


def weight_options(settings: Settings, bits: int | None) -> WeightOptions:
    """What a recipe asks of a weight. `bits` wins over its own width."""
    flags = settings.asymmetric, settings.per_tensor_weights, settings.full_range_weights
    return WeightOptions(bits or settings.weight_bits, *flags, settings.block_size)


def require_quantized(plan: Plan, settings: Settings, label: str) -> Plan:
    """The plan, or an error that says why none of its layers is quantized. Plain FP16 needs none to be."""
    if any(layer.is_quantized for layer in plan.layers) or not settings.formats[0].quantizes_weights:
        return plan
    if not plan.layers:
        raise Error(f"nothing in {label} can be quantized: it has no Conv, ConvTranspose, Gemm or MatMul")
    reasons = Counter(layer.float_reason for layer in plan.layers).most_common(3)
    listed = "; ".join(f"{count} layer(s): {reason}" for reason, count in reasons)
    raise Error(
        f"nothing in {label} can be quantized. {listed}. "
        "`onnxq plan` lists every layer, and --include quantizes one that is only too small"
    )


def require_effect(model: Model, settings: Settings, plan: Plan) -> None:
    """Refuse a request about one tensor that the plan could not follow."""
    tensors = model.tensors()
    for name in (*settings.quantize_tensor, *(x.tensor for x in settings.overrides if x.tensor and x.quantize)):
        refused = any(x.tensor == name and x.quantize is False for x in settings.overrides)
        if name not in plan.sites and not refused and (name in settings.quantize_tensor or tensors[name].inputs):
            raise Error(
                f"tensor {name!r} cannot get a quantizer: expected a float32 activation that has none yet, and "
                "whose readers are not all excluded. For a weight, name its layer with --include"
            )
    for override in settings.overrides:
        sets_range = override.method or override.amax or override.activation_bits
        if override.tensor and sets_range and override.quantize is None and override.tensor not in plan.sites:
            raise Error(f"{override.label} has no effect: that is no activation with a quantizer. Add quantize = true")


def _int8_lookups(model: Model, choices: UserChoices, kept_float: Reasons, within: Plan | None) -> list[str]:
    """The Gathers whose table is to be INT8. One that INT8 would ruin stays float, unless the user asks for it."""
    lookups = [node for node in embedding_lookups(model) if node.name not in kept_float]
    lookups = [node for node in lookups if choices.nodes.get(node, True)]
    if within is not None:
        return [node.name for node in lookups if node.name in within.embeddings]
    return [node.name for node in lookups if node in choices.nodes or suits_int8(node.inputs[0].values)]


def _without_partners(
    layers: list[Layer], listed: list[PlannedLayer], formats: Mapping[Node, LayerFormat]
) -> dict[str, str]:
    """The layers whose fused kernel needs another layer that is not in their format, each with the reason."""
    in_float, alone = {layer.name for layer in listed if not layer.is_quantized}, {}
    for layer in layers:
        partners, why = formats[layer.node].fused_with(layer)
        if any(x.name in in_float or formats[x] is not formats[layer.node] for x in partners):
            alone[layer.node.name] = why
    return alone


def _by_tensor(sites: Sites, nodes: Sequence[Node]) -> dict[str, list[Site]]:
    order, by_tensor = {node: position for position, node in enumerate(nodes)}, dict[str, list[Site]]()
    for node, index in sorted(sites, key=lambda site: (order[site[0]], site[1])):
        by_tensor.setdefault(node.inputs[index].name, []).append(Site(node.name, index))
    return by_tensor


def _asked_sites(choices: UserChoices) -> list[tuple[Node, int]]:
    """Where the user wants pairs that the rules would not put."""
    nodes = [x for x, wanted in choices.nodes.items() if wanted and x.kind not in (*LAYER_OPS, "Shape", "Size")]
    sites = [(node, index) for node in nodes for index in range(1 if node.kind == "Resize" else len(node.inputs))]
    for tensor in (tensor for tensor, wanted in choices.tensors.items() if wanted):
        sites += [(node, index) for node in tensor.readers for index, x in enumerate(node.inputs) if x is tensor]
    return [(node, index) for node, index in sites if node.inputs[index].dtype == "float32"]


def _overridden(choices: UserChoices, sites: Sites, groups: list[list[str]]) -> dict[str, RangeOverride]:
    """The overrides by tensor. An override of one tensor holds for all that share its scale."""
    group_of = {name: group for group in groups for name in group}
    found: dict[str, RangeOverride] = {}
    for subjects, settings in choices.ranges:
        if settings != RangeOverride():
            names = {node.inputs[i].name for node, i in sites if node in subjects or node.inputs[i] in subjects}
            for name in {member for one in names for member in group_of[one]}:
                found[name] = found.get(name, RangeOverride()).then(settings)
    return found


def _shared_scales(nodes: list[Node], sites: Sites, names: list[str], selecting: Sequence[str]) -> list[list[str]]:
    """The tensors in groups that must share a scale.

    The target moves a Q up through ops that only select or arrange values. Where two then meet, they must agree.
    """
    quantized: set[Tensor] = {node.inputs[index] for node, index in sites}
    leaders: dict[str, str] = {}

    def leader(name: str) -> str:
        while (above := leaders.get(name, name)) != name:
            leaders[name] = leaders.get(above, above)
            name = above
        return name

    for node in reversed(nodes):
        if (node.kind in selecting or node.kind == "Concat") and node.outputs[0] in quantized:
            for tensor in filter(is_activation, node.inputs if node.kind == "Concat" else node.inputs[:1]):
                quantized.add(tensor)
                leaders[leader(tensor.name)] = leader(node.outputs[0].name)
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(leader(name), []).append(name)
    return list(groups.values())


def _why_impossible(layer: Layer) -> str | None:
    node = layer.node
    operands = node.inputs[:2]
    types = {tensor.dtype for tensor in operands if tensor.dtype is not None}
    if types != {FLOAT32}:
        return f"it computes in {types.pop()}" if types else "its type is not known"
    if any(not isinstance(tensor, Constant) and tensor.sparse is not None for tensor in operands):
        return "its weight is sparse"
    if any(isinstance(operands[index], Constant) for index in layer.data_indices):
        return "its input is a constant"
    if layer.weight_index is None and node.op in CONVOLUTIONS:
        return "its weight is computed at run time"
    if layer.has_float_weight and not (layer.weight.size and np.isfinite(largest_magnitude(layer.weight))):
        return "its weight is empty or not finite"
    return None if can_tap(node.graph) else "its values cannot be observed inside this control flow"
