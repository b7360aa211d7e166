"""Grouping the activations that must share a scale.

A target moves a Q up through the ops that only select or arrange values, such as MaxPool, Reshape and Concat. Where
two Qs then meet on one tensor, they must have the same scale.
"""

from collections.abc import Sequence

from onnxq.graph.ir import Node, Tensor
from onnxq.graph.layers import Layer, is_activation
from onnxq.numerics.bounds import Bounds
from onnxq.options.settings import Settings
from onnxq.passes.plan.mixtures import Formats, group_formats
from onnxq.passes.plan.placement import by_tensor
from onnxq.passes.plan.selection import RangeOverride, UserChoices
from onnxq.passes.plan.types import ScaleGroup
from onnxq.targets import target_named
from onnxq.targets.formats.base import Sites


def scale_groups(
    nodes: Sequence[Node],
    sites: Sites,
    layers: Sequence[Layer],
    formats: Formats,
    choices: UserChoices,
    settings: Settings,
) -> list[ScaleGroup]:
    """The activations at these sites in groups, each with its number format and its calibration method."""
    tensors = {node.inputs[index].name: node.inputs[index] for node, index in sites}
    groups = _sharing_a_scale(nodes, sites, target_named(settings.target).scale_preserving_ops)
    overrides = _range_overrides(choices, sites, groups)
    result = []
    for names, layer_format in zip(groups, group_formats(groups, layers, formats, settings), strict=True):
        override = overrides.get(names[0], RangeOverride())
        bounds = Bounds.covering([layer_format.bounds_of(tensors[name]) for name in names])
        result.append(ScaleGroup.of(names, layer_format, settings, override, bounds))
    return result


def _sharing_a_scale(nodes: Sequence[Node], sites: Sites, scale_preserving_ops: Sequence[str]) -> list[list[str]]:
    """The names of the quantized tensors in groups, found by moving each Q towards the inputs as the target does."""
    reached_by_q: set[Tensor] = {node.inputs[index] for node, index in sites}
    sets = _DisjointSets()
    for node in reversed(nodes):
        if node.kind == "Concat":
            data_inputs = node.inputs
        elif node.kind in scale_preserving_ops:
            data_inputs = node.inputs[:1]
        else:
            continue
        if node.outputs[0] in reached_by_q:
            for tensor in filter(is_activation, data_inputs):
                reached_by_q.add(tensor)
                sets.join(tensor.name, node.outputs[0].name)

    groups: dict[str, list[str]] = {}
    for name in by_tensor(sites, nodes):
        groups.setdefault(sets.root(name), []).append(name)
    return list(groups.values())


def _range_overrides(choices: UserChoices, sites: Sites, groups: list[list[str]]) -> dict[str, RangeOverride]:
    """The user's overrides by tensor. An override of one tensor holds for all that share its scale."""
    group_of = {name: group for group in groups for name in group}
    overrides: dict[str, RangeOverride] = {}
    for subjects, override in choices.ranges:
        if override == RangeOverride():
            continue
        affected: set[str] = set()
        for node, index in sites:
            tensor = node.inputs[index]
            if node in subjects or tensor in subjects:
                affected.update(group_of[tensor.name])
        for name in affected:
            overrides[name] = overrides.get(name, RangeOverride()).then(override)
    return overrides


class _DisjointSets:
    """Union-find over names."""

    def __init__(self) -> None:
        self._parents: dict[str, str] = {}

    def root(self, name: str) -> str:
        while (parent := self._parents.get(name, name)) != name:
            self._parents[name] = self._parents.get(parent, parent)  # shortens the path for the next search
            name = parent
        return name

    def join(self, first: str, second: str) -> None:
        self._parents[self.root(first)] = self.root(second)
