"""Where each channel of an activation can be rescaled or shifted with no change to the model's outputs.

A region is a set of tensors that must all change alike. Its sources make them and take the change into their
constants; its sinks are the layers that read them and undo it in their weights. Where no source can take it, the
region is one tensor, and the change is a node of its own before the quantizer.
"""

from dataclasses import dataclass, field

from onnxq.graph.gating import is_hard_gate
from onnxq.graph.ir import FLOAT32, Constant, Model, Node, Tensor
from onnxq.graph.layers import AVERAGE_POOLS, CONVOLUTIONS, LAYER_OPS, Layer, as_layer
from onnxq.graph.linear import channel_axis, channel_counts, is_linear_map, per_channel
from onnxq.passes.plan import Plan
from onnxq.targets.base import Target

_ELEMENTWISE = ("Relu", "LeakyRelu", "PRelu")
_SPATIAL = ("MaxPool", "GlobalMaxPool", *AVERAGE_POOLS)
_GATES = ("Sigmoid", "HardSigmoid")
_FUSED_WITH_CONVOLUTION = ("BatchNormalization", "Relu", "LeakyRelu", "Clip", "Add", "Concat", "Pad", *_SPATIAL)
_GAIN_AND_OFFSET = ("LayerNormalization", "RMSNormalization", "BatchNormalization", "InstanceNormalization")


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

    def matches(self, layer: Layer, side: int) -> bool:
        """Whether a layer's input (side 0) or output (side 1) has the region's channels."""
        return (channel_axis(layer), channel_counts(layer)[side]) == (self.axis, self.channels)

    @property
    def folds(self) -> bool:
        return bool(self.sources)

    @property
    def can_shift(self) -> bool:
        """Whether its channels can be centred. Zero padding must still stand for zero, and a ReLU cut there."""
        if any(map(_pads, self.sinks)):
            return False
        if not self.folds:
            return True
        made = self.anchor.producer
        takes_shift = made is not None and (made in self.offsets or (made in self.sources and _has_offset(made)))
        return takes_shift and all(sink.data is self.anchor for sink in self.sinks) and _only_sinks_read(self)


def find_regions(model: Model, plan: Plan, target: Target) -> list[Region]:
    """The regions round the inputs of a plan's layers, as far as the target's kernels allow them."""
    nodes, tensors = model.nodes_by_name(), model.tensors()
    alone = {group.tensors[0] for group in plan.groups if len(group.tensors) == 1}
    alone |= plan.float_inputs.keys() - plan.sites.keys()
    regions: list[Region] = []
    covered: set[Tensor] = set()
    for name, sites in plan.inputs.items():
        tensor, readers = tensors[name], [nodes[site.node] for site in sites]
        layers = [layer for node in readers if (layer := sink_of(node, tensor))]
        if tensor in covered or not layers:
            continue
        # Between integer convolutions, added nodes would run in float. A hard gate has an integer Mul already.
        is_integer = target.quantizes_outputs and layers[0].node.op in CONVOLUTIONS
        region = folding_region(tensor, layers[0], through_gates=is_integer)
        may_insert = name in alone and len(layers) == len(readers) and not is_integer
        if region is None and may_insert and _is_open(tensor, target.fuses_pointwise_ops):
            region = inserted_region(tensor, layers)
        if region is not None and not any(map(_shares_weight, region.sinks)):
            regions.append(region)
            covered.update(region.tensors)
    return regions


def inserted_region(tensor: Tensor, sinks: list[Layer]) -> Region | None:
    """The region of one tensor, whose change is a node of its own."""
    if len({(channel_axis(layer), channel_counts(layer)[0], layer.node.graph) for layer in sinks}) > 1:
        return None
    return Region(tensor, channel_axis(sinks[0]), channel_counts(sinks[0])[0], sinks=sinks)


def folding_region(anchor: Tensor, reader: Layer, through_gates: bool) -> Region | None:
    """The region round a tensor, if the nodes that make it can take the change into their constants."""
    region = Region(anchor, channel_axis(reader), channel_counts(reader)[0])
    found, pending = {anchor: None}, [anchor]
    while pending:
        tensor = pending.pop()
        maker = tensor.producer
        if maker is None or tensor.is_output or tensor is not maker.outputs[0]:
            return None
        if tensor.dim(region.axis) not in (None, region.channels):
            return None
        linked: list[Tensor] = []
        if _is_source(maker, region):
            region.sources.append(maker)
        elif through_gates and maker.kind == "HardSwish":
            linked.append(maker.inputs[0])
        elif carried := _carried(maker, region):
            linked += carried
            region.offsets += [maker] if maker.kind == "Add" and len(carried) == 1 else []
        else:
            return None
        for node in tensor.readers:
            layer = sink_of(node, tensor)
            if layer is not None and region.matches(layer, 0):
                region.sinks.append(layer)
            elif through_gates and is_hard_gate(node):
                region.gates.append(node)
                linked += node.outputs if node.kind == "HardSwish" else ()
            elif not _is_source(node, region) and sum(x is tensor for x in node.inputs) == 1:
                if tensor not in _carried(node, region):
                    return None
                linked.append(node.outputs[0])
            else:
                return None
        pending += [other for other in dict.fromkeys(linked) if other not in found]
        found.update(dict.fromkeys(linked))
    region.tensors = list(found)
    return region


def sink_of(node: Node, tensor: Tensor) -> Layer | None:
    """The layer that a node is, if its weight can undo a change of this input."""
    if node.kind in LAYER_OPS and node.inputs[0] is tensor and is_linear_map(layer := as_layer(node)):
        return layer
    return None


def _is_source(node: Node, region: Region) -> bool:
    if node.kind in LAYER_OPS:
        layer = as_layer(node)
        return is_linear_map(layer) and region.matches(layer, 1)
    if node.kind in _GAIN_AND_OFFSET:
        constants = [node.constant(index) for index in (1, 2) if node.input(index) is not None]
        if any(x is None or x.shape != (region.channels,) or x.dtype != FLOAT32 for x in constants):
            return False
        if node.op in _GAIN_AND_OFFSET[:2]:
            return region.axis == -1
        return node.inputs[0].rank == 1 - region.axis
    return node.kind == "Mul" and channel_constant(node, region) is not None


def channel_constant(node: Node, region: Region) -> int | None:
    """Which operand of an Add or a Mul is a constant with a value for each channel."""
    for index, tensor in enumerate(node.inputs):
        fits = isinstance(tensor, Constant) and tensor.values.size == region.channels and tensor.dtype == FLOAT32
        if fits and per_channel(tensor, region.axis, region.channels) is not None:
            return index
    return None


def _carried(node: Node, region: Region) -> list[Tensor]:
    """The inputs whose channels, scaled by positive factors, scale those of the output by the same."""
    spatial = region.axis < -1
    if node.kind in _ELEMENTWISE or (spatial and node.kind in _SPATIAL):
        return [node.inputs[0]]
    if spatial and node.kind == "Resize" and node.inputs[0].dim(region.axis) == region.channels:
        return [] if node.attrs.get("extrapolation_value") else [node.inputs[0]]
    if spatial and node.kind == "ReduceMean" and node.attrs.get("keepdims", 1):
        axes, rank = node.attrs.get("axes", node.constant(1)), 1 - region.axis
        return [node.inputs[0]] if axes is not None and len(axes) and all(axis % rank > 1 for axis in axes) else []
    variables = [tensor for tensor in node.inputs if not isinstance(tensor, Constant)]
    if node.kind == "Add":
        return variables if len(variables) == 2 or channel_constant(node, region) is not None else []
    if node.kind == "Mul" and len(variables) == 2:
        # A squeeze-and-excite gate, which a layer has computed. SiLU's own gate reads the tensor, and so fails later.
        gated = [x for x in variables if x.producer is None or x.producer.kind not in _GATES]
        return gated if len(gated) == 1 else []
    return []


def _shares_weight(layer: Layer) -> bool:
    """Whether another layer reads its weight too. A rewrite would need a copy for each."""
    return sum(reader.kind in LAYER_OPS for reader in layer.weight_tensor.readers) > 1


def _has_offset(source: Node) -> bool:
    return source.kind in LAYER_OPS or (source.kind in _GAIN_AND_OFFSET and source.op != "RMSNormalization")


def _only_sinks_read(region: Region) -> bool:
    return len(region.anchor.readers) == len(region.sinks)


def _pads(layer: Layer) -> bool:
    attrs = layer.node.attrs
    if layer.node.op not in CONVOLUTIONS:
        return False
    same = attrs.get("auto_pad", "NOTSET").startswith("SAME") and max(layer.weight.shape[2:]) > 1
    return layer.node.op == "ConvTranspose" or same or any(attrs.get("pads", ()))


def _is_open(tensor: Tensor, after_silu: bool) -> bool:
    """Whether a node may go after it: TensorRT fuses a convolution with what follows it, up to the next Q."""
    node = tensor.producer
    if node is not None and node.kind == "Mul" and not after_silu:
        for data, gate in (node.inputs, node.inputs[::-1]):
            if gate.producer and gate.producer.kind == "Sigmoid" and gate.producer.inputs[0] is data:
                node = data.producer
                break
    pending, steps = [node], 0
    while pending and steps < 8:
        node, steps = pending.pop(), steps + 1
        if node is not None and node.kind in CONVOLUTIONS:
            return False
        if node is not None and node.kind in _FUSED_WITH_CONVOLUTION:
            pending += [x.producer for x in node.inputs if x.producer is not None]
    return True
