"""The layers that can only be quantized together, because they share a quantizer, a fused kernel or a weight."""

from collections import deque
from collections.abc import Container
from dataclasses import dataclass, field

from onnxq.graph.ir import Node
from onnxq.graph.layers import as_layer
from onnxq.graph.twins import twin_layers
from onnxq.passes.candidate import PlannedModel
from onnxq.passes.plan import Plan, PlannedLayer, Site
from onnxq.targets import target_named


@dataclass
class LayerGroup:
    """Layers that share a quantizer, with the sites that go with them."""

    layers: list[PlannedLayer] = field(default_factory=list)
    sites: dict[str, list[Site]] = field(default_factory=dict)
    """By tensor: the inputs of its layers, and of the skips, pools and Concats that are quantized for their sake."""

    @property
    def names(self) -> list[str]:
        return [layer.name for layer in self.layers]

    @property
    def plan(self) -> Plan:
        return Plan(self.layers, self.sites)


def layer_groups(planned: PlannedModel) -> list[LayerGroup]:
    """A plan's quantized layers, in the smallest groups that can go back to float on their own."""
    plan = planned.plan
    nodes = planned.model.nodes_by_name()
    layers = [layer for layer in plan.layers if layer.is_quantized and not layer.given]
    group_of = {layer.name: LayerGroup([layer]) for layer in layers}

    for scale_group in plan.groups:
        _join([site.node for name in scale_group.tensors for site in plan.sites[name]], group_of)
    formats = target_named(planned.settings.target).formats
    for layer in layers:
        partners, _ = formats[layer.format].fused_with(as_layer(nodes[layer.name]))
        _join([node.name for node in partners], group_of)

    for twins in twin_layers(planned.model):
        _join([layer.node.name for layer in twins], group_of)

    for name, sites in plan.sites.items():
        for site in sites:
            owner = _owner(nodes[site.node], site.index, group_of)
            if owner is not None:
                group_of[owner].sites.setdefault(name, []).append(site)
    distinct = {id(group): group for group in group_of.values()}
    return list(distinct.values())


def _join(names: list[str], group_of: dict[str, LayerGroup]) -> None:
    """Merge the groups of these nodes into the first one's. Nodes that have no group are ignored."""
    layers = [name for name in names if name in group_of]
    for name in layers[1:]:
        joined = group_of[layers[0]]
        other = group_of[name]
        if other is not joined:
            joined.layers += other.layers
            group_of.update(dict.fromkeys(other.names, joined))


def _owner(node: Node, index: int, layers: Container[str]) -> str | None:
    """The layer for whose sake an input of this node is quantized.

    For a skip connection, that is the layer that makes the Add's other operand. Otherwise it is the nearest layer
    downstream, which may be the node itself.
    """
    if node.kind == "Add":
        producer = node.inputs[1 - index].producer
        if producer is not None and producer.name in layers:
            return producer.name
    pending = deque([node])
    seen = {node}
    while pending:
        nearest = pending.popleft()
        if nearest.name in layers:
            return nearest.name
        later = [reader for tensor in nearest.outputs for reader in tensor.readers if reader not in seen]
        seen.update(later)
        pending += later
    return None
