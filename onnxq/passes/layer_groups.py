"""The layers that can only be quantized together, because they share a quantizer or a fused kernel."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from onnxq.graph.ir import Node
from onnxq.graph.layers import as_layer
from onnxq.passes.candidate import PlannedModel
from onnxq.passes.plan import Plan, PlannedLayer, Site
from onnxq.targets import target_named


@dataclass
class LayerGroup:
    """Layers that share a quantizer, with the sites that go with them."""

    layers: list[PlannedLayer] = field(default_factory=list)
    sites: dict[str, list[Site]] = field(default_factory=dict)
    """Those of its layers, and those of the skips, pools and Concats that are quantized for their sake."""

    @property
    def names(self) -> list[str]:
        return [layer.name for layer in self.layers]

    @property
    def plan(self) -> Plan:
        return Plan(self.layers, self.sites)


def layer_groups(planned: PlannedModel) -> list[LayerGroup]:
    """A plan's quantized layers, in the smallest groups that can go back to float on their own."""
    plan, nodes, target = planned.plan, planned.model.nodes_by_name(), target_named(planned.settings.target)
    layers = {layer.name: layer for layer in plan.layers if layer.is_quantized and not layer.given}
    groups_by_layer = {name: LayerGroup([layer]) for name, layer in layers.items()}
    sharing = [[site.node for name in group.tensors for site in plan.sites[name]] for group in plan.groups]
    partners = (target.formats[x.format].fused_with(as_layer(nodes[x.name]))[0] for x in layers.values())
    fusing = [[node.name for node in some] for some in partners]
    for names in sharing + fusing:
        readers = [name for name in names if name in groups_by_layer]
        for name in readers[1:]:
            joined, other = groups_by_layer[readers[0]], groups_by_layer[name]
            if other is not joined:
                joined.layers += other.layers
                groups_by_layer |= dict.fromkeys(other.names, joined)
    for name, sites in plan.sites.items():
        for site in sites:
            if (owner := _owner(nodes[site.node], site.index, groups_by_layer)) is not None:
                groups_by_layer[owner].sites.setdefault(name, []).append(site)
    return list({id(unit): unit for unit in groups_by_layer.values()}.values())


def _owner(node: Node, index: int, groups_by_layer: Mapping[str, LayerGroup]) -> str | None:
    maker = node.inputs[1 - index].producer if node.kind == "Add" else None
    if maker is not None and maker.name in groups_by_layer:
        return maker.name
    pending, seen = deque([node]), {node}
    while pending:
        node = pending.popleft()
        if node.name in groups_by_layer:
            return node.name
        later = [reader for tensor in node.outputs for reader in tensor.readers if reader not in seen]
        seen.update(later)
        pending += later
    return None
