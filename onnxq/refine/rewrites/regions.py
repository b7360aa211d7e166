"""Where each channel of an activation can be rescaled or shifted with no change to the model's outputs.

A region is a set of tensors that must all change alike. Its *sources* make them, and *fold* the change into their
constants. Its *sinks* are the layers that read them, and undo the change in their weights. Where no source can fold it,
the region is one tensor, and the change is *inserted* as a node of its own before the quantizer.
"""

from dataclasses import dataclass, field

from onnxq.graph.gating import is_hard_gate
from onnxq.graph.ir import FLOAT32, Constant, Model, Node, Tensor
from onnxq.graph.layers import AVERAGE_POOLS, CONVOLUTIONS, LAYER_OPS, Layer, as_layer
from onnxq.graph.linear import channel_axis, channel_counts, is_linear_map, per_channel
from onnxq.graph.twins import other_weight_readers
from onnxq.passes.candidate import PlannedModel
from onnxq.passes.plan import Plan
from onnxq.targets import target_named
from onnxq.targets.base import Target

_ELEMENTWISE = ("Relu", "LeakyRelu", "PRelu")
_SPATIAL = ("MaxPool", "GlobalMaxPool", *AVERAGE_POOLS)
_GATES = ("Sigmoid", "HardSigmoid")
_FUSED_WITH_CONVOLUTION = ("BatchNormalization", "Relu", "LeakyRelu", "Clip", "Add", "Concat", "Pad", *_SPATIAL)
_LAST_AXIS_NORMS = ("LayerNormalization", "RMSNormalization")
_NORMS = (*_LAST_AXIS_NORMS, "BatchNormalization", "InstanceNormalization")
_FUSION_SEARCH_NODES = 8  # how many nodes are searched for a convolution that a tensor is fused with


@dataclass
class Region:
    """Tensors whose channels must be rescaled together, with the nodes that make and read them."""

    anchor: Tensor
    """The quantized tensor that names it."""
    axis: int
    """Counted from the end."""
    channels: int
    tensors: list[Tensor] = field(default_factory=list)
    sources: list[Node] = field(default_factory=list)
    offsets: list[Node] = field(default_factory=list)
    """Adds of a constant between the sources and the sinks."""
    sinks: list[Layer] = field(default_factory=list)
    gates: list[Node] = field(default_factory=list)
    """The hard gates that read its tensors. Each gets a Mul that gives it the old values."""

    def matches_input(self, layer: Layer) -> bool:
        """Whether a layer's input has the region's channels."""
        return channel_axis(layer) == self.axis and channel_counts(layer)[0] == self.channels

    def matches_output(self, layer: Layer) -> bool:
        return channel_axis(layer) == self.axis and channel_counts(layer)[1] == self.channels

    @property
    def folds(self) -> bool:
        return bool(self.sources)

    @property
    def can_shift(self) -> bool:
        """Whether its channels can be centred. A shift would change what zero padding means, and where a ReLU cuts."""
        if any(_pads(sink) for sink in self.sinks):
            return False
        if not self.folds:
            return True
        producer = self.anchor.producer
        if producer is None:
            return False
        takes_shift = producer in self.offsets or (producer in self.sources and _has_offset(producer))
        sinks_read_anchor = all(sink.data is self.anchor for sink in self.sinks)
        only_sinks_read_it = len(self.anchor.readers) == len(self.sinks)
        return takes_shift and sinks_read_anchor and only_sinks_read_it


def rewritable_regions(planned: PlannedModel) -> list[Region]:
    """The regions that may be rewritten: those where the user has given no scale and named no tensor."""
    if not planned.frozen.ranges_are_free:
        return []
    settings = planned.settings
    uncalibrated = set(planned.uncalibrated)
    named_by_user = {*settings.quantize_tensor, *(override.tensor for override in settings.overrides)}

    def is_free(region: Region) -> bool:
        names = {tensor.name for tensor in (region.anchor, *region.tensors)}
        quantized = names & planned.plan.sites.keys()
        return named_by_user.isdisjoint(names) and quantized <= uncalibrated

    regions = _find_regions(planned.model, planned.plan, target_named(settings.target))
    return [region for region in regions if is_free(region)]


def _find_regions(model: Model, plan: Plan, target: Target) -> list[Region]:
    """The regions round the inputs of a plan's layers, as far as the target's kernels allow them."""
    nodes = model.nodes_by_name()
    tensors = model.tensors()
    shares_no_scale = {group.tensors[0] for group in plan.groups if len(group.tensors) == 1}
    shares_no_scale |= plan.float_inputs.keys() - plan.sites.keys()
    regions: list[Region] = []
    covered: set[Tensor] = set()
    for name, sites in plan.inputs.items():
        tensor = tensors[name]
        readers = [nodes[site.node] for site in sites]
        sinks = sinks_among(readers, tensor)
        if tensor in covered or not sinks:
            continue
        # Between integer convolutions, added nodes would run in float. A hard gate has an integer Mul already.
        is_integer = target.quantizes_outputs and sinks[0].node.op in CONVOLUTIONS
        region = folding_region(tensor, sinks[0], through_gates=is_integer)
        may_insert = name in shares_no_scale and len(sinks) == len(readers) and not is_integer
        if region is None and may_insert and not _is_fused_with_convolution(tensor, target):
            region = inserted_region(tensor, sinks)
        if region is not None and not any(_shares_weight(sink) for sink in region.sinks):
            regions.append(region)
            covered.update(region.tensors)
    return regions


def inserted_region(tensor: Tensor, sinks: list[Layer]) -> Region | None:
    """The region of one tensor, whose change is a node of its own. Its sinks must agree on channels and graph."""
    region = Region(tensor, channel_axis(sinks[0]), channel_counts(sinks[0])[0], sinks=sinks)
    graph = sinks[0].node.graph
    if all(region.matches_input(sink) and sink.node.graph is graph for sink in sinks):
        return region
    return None


def folding_region(anchor: Tensor, reader: Layer, through_gates: bool) -> Region | None:
    """The region round a tensor, if the nodes that make it can fold the change into their constants."""
    region = Region(anchor, channel_axis(reader), channel_counts(reader)[0], tensors=[anchor])
    pending = [anchor]
    while pending:
        tensor = pending.pop()
        if tensor.is_output or tensor.dim(region.axis) not in (None, region.channels):
            return None
        upstream = _add_producer(region, tensor, through_gates)
        if upstream is None:
            return None
        downstream = _add_readers(region, tensor, through_gates)
        if downstream is None:
            return None
        for linked in upstream + downstream:
            if linked not in region.tensors:
                region.tensors.append(linked)
                pending.append(linked)
    return region


def _add_producer(region: Region, tensor: Tensor, through_gates: bool) -> list[Tensor] | None:
    """Add the node that makes a tensor. Returns its inputs that must change too, or None if it allows no change."""
    producer = tensor.producer
    if producer is None or tensor is not producer.outputs[0]:
        return None
    if _is_source(producer, region):
        region.sources.append(producer)
        return []
    if through_gates and producer.kind == "HardSwish":
        return [producer.inputs[0]]
    carried = _carried_inputs(producer, region)
    if producer.kind == "Add" and len(carried) == 1:
        region.offsets.append(producer)
    return carried or None


def _add_readers(region: Region, tensor: Tensor, through_gates: bool) -> list[Tensor] | None:
    """Add the nodes that read a tensor. Returns their outputs that change too, or None if one allows no change."""
    changed: list[Tensor] = []
    for node in tensor.readers:
        sink = _as_sink(node, tensor)
        if sink is not None and region.matches_input(sink):
            region.sinks.append(sink)
        elif through_gates and is_hard_gate(node):
            region.gates.append(node)
            if node.kind == "HardSwish":
                changed += node.outputs
        elif _passes_on(node, tensor, region):
            changed.append(node.outputs[0])
        else:
            return None
    return changed


def _passes_on(node: Node, tensor: Tensor, region: Region) -> bool:
    """Whether scaling this input's channels scales the node's output by the same factors."""
    times_read = sum(operand is tensor for operand in node.inputs)
    return not _is_source(node, region) and times_read == 1 and tensor in _carried_inputs(node, region)


def sinks_among(nodes: list[Node], tensor: Tensor) -> list[Layer]:
    """Those of the nodes that are layers whose weight can undo a change of this input."""
    sinks = (_as_sink(node, tensor) for node in nodes)
    return [sink for sink in sinks if sink is not None]


def _as_sink(node: Node, tensor: Tensor) -> Layer | None:
    if node.kind not in LAYER_OPS or node.inputs[0] is not tensor:
        return None
    layer = as_layer(node)
    return layer if is_linear_map(layer) else None


def _is_source(node: Node, region: Region) -> bool:
    """Whether a node has constants that can scale each of its output's channels."""
    if node.kind in LAYER_OPS:
        layer = as_layer(node)
        return is_linear_map(layer) and region.matches_output(layer)
    if node.kind in _NORMS:
        gain_and_offset = [node.constant(index) for index in (1, 2) if node.input(index) is not None]
        for values in gain_and_offset:
            if values is None or values.shape != (region.channels,) or values.dtype != FLOAT32:
                return False
        if node.op in _LAST_AXIS_NORMS:
            return region.axis == -1
        return node.inputs[0].rank == 1 - region.axis  # the others have their channels on axis 1
    return node.kind == "Mul" and channel_constant(node, region) is not None


def channel_constant(node: Node, region: Region) -> int | None:
    """Which operand of an Add or a Mul is a constant with a value for each channel."""
    for index, tensor in enumerate(node.inputs):
        fits = isinstance(tensor, Constant) and tensor.values.size == region.channels and tensor.dtype == FLOAT32
        if fits and per_channel(tensor, region.axis, region.channels) is not None:
            return index
    return None


def _carried_inputs(node: Node, region: Region) -> list[Tensor]:
    """The inputs whose channels, scaled by positive factors, scale those of the output by the same."""
    if node.kind in _ELEMENTWISE or _changes_only_positions(node, region):
        return [node.inputs[0]]
    variables = [tensor for tensor in node.inputs if not isinstance(tensor, Constant)]
    if node.kind == "Add" and (len(variables) == 2 or channel_constant(node, region) is not None):
        return variables
    if node.kind == "Mul" and len(variables) == 2:
        # A squeeze-and-excite gate, which a layer has computed. SiLU's own gate reads the tensor, and so fails later.
        gated = [tensor for tensor in variables if tensor.producer is None or tensor.producer.kind not in _GATES]
        return gated if len(gated) == 1 else []
    return []


def _changes_only_positions(node: Node, region: Region) -> bool:
    """Whether a node pools or resizes over the axes after the channels, and treats each channel alone."""
    if region.axis >= -1:
        return False
    if node.kind == "Resize":
        return node.inputs[0].dim(region.axis) == region.channels and not node.attrs.get("extrapolation_value")
    if node.kind == "ReduceMean" and node.attrs.get("keepdims", 1):
        axes = node.attrs.get("axes", node.constant(1))
        rank = 1 - region.axis
        return axes is not None and len(axes) > 0 and all(axis % rank > 1 for axis in axes)
    return node.kind in _SPATIAL


def _shares_weight(layer: Layer) -> bool:
    """Whether another layer reads its weight too. A rewrite would need a copy for each."""
    return any(reader.kind in LAYER_OPS for reader in other_weight_readers(layer))


def _has_offset(source: Node) -> bool:
    return source.kind in LAYER_OPS or (source.kind in _NORMS and source.op != "RMSNormalization")


def _pads(layer: Layer) -> bool:
    attrs = layer.node.attrs
    if layer.node.op not in CONVOLUTIONS:
        return False
    pads_to_same_size = attrs.get("auto_pad", "NOTSET").startswith("SAME") and max(layer.weight.shape[2:]) > 1
    return layer.node.op == "ConvTranspose" or pads_to_same_size or any(attrs.get("pads", ()))


def _is_fused_with_convolution(tensor: Tensor, target: Target) -> bool:
    """TensorRT fuses a convolution with what follows it, up to the next Q. A node added here would break that up."""
    producer = tensor.producer
    if producer is not None and not target.fuses_pointwise_ops:
        silu_input = _silu_input(producer)
        if silu_input is not None:
            producer = silu_input.producer
    pending = [] if producer is None else [producer]
    for _ in range(_FUSION_SEARCH_NODES):
        if not pending:
            break
        node = pending.pop()
        if node.kind in CONVOLUTIONS:
            return True
        if node.kind in _FUSED_WITH_CONVOLUTION:
            pending += [operand.producer for operand in node.inputs if operand.producer is not None]
    return False


def _silu_input(node: Node) -> Tensor | None:
    """x, if the node is the Mul of x * Sigmoid(x)."""
    if node.kind != "Mul":
        return None
    left, right = node.inputs
    for data, gate in ((left, right), (right, left)):
        if gate.producer and gate.producer.kind == "Sigmoid" and gate.producer.inputs[0] is data:
            return data
    return None
