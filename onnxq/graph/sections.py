"""Cutting a model into consecutive sections, each a model of its own."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from onnxq.graph.ir import Model, Node, Tensor, node_reads, with_inner
from onnxq.graph.layers import LAYER_OPS
from onnxq.graph.shapes import inferred_types

_MOST_SECTIONS = 16  # each cut costs a copy of what crosses it


@dataclass(frozen=True)
class Places:
    """Where a model can be cut. A cut at a position comes before the main graph's node of that index."""

    nodes: Sequence[Node]
    allowed: list[int]
    """The positions at which every tensor that crosses can be fed to the next section."""
    crossing: list[int]
    """How many tensors cross at each position."""
    position_of: Mapping[str, int]
    """By node. One inside a body has the position of its If, Loop or Scan."""

    @property
    def count(self) -> int:
        return len(self.nodes)


def before_some_layers(places: Places) -> list[int]:
    """Cuts that split no fusion, at the layers where the fewest tensors cross."""
    layers = [position for position in places.allowed if places.nodes[position].kind in LAYER_OPS]
    candidates = layers[1:]  # a cut before the first would leave a section with no layer
    width = max(math.ceil(len(candidates) / _MOST_SECTIONS), 1)
    groups = [candidates[start : start + width] for start in range(0, len(candidates), width)]
    return [min(group, key=lambda position: places.crossing[position]) for group in groups]


class Sections:
    """A model's nodes in consecutive runs. Run one after another, they give the model's outputs."""

    def __init__(self, model: Model, choose_cuts: Callable[[Places], list[int]] = before_some_layers) -> None:
        self._model = model
        self._types = _tensor_types(model)  # this also sorts the nodes
        self._nodes = model.graph.nodes

        # The positions of the node that makes each tensor, and of the last node that reads it.
        self._made_at = dict.fromkeys(model.graph.inputs, -1)
        self._last_read: dict[Tensor, int] = {}
        for position, node in enumerate(self._nodes):
            self._made_at |= {tensor: position for tensor in node.outputs if tensor.name}
            self._last_read |= dict.fromkeys(node_reads(node), position)
        # The model's outputs count as read only after this, as one that no node reads is never fed to a section.
        allowed = self._possible_cuts()
        self._last_read_by_node = dict(self._last_read)
        self._last_read |= dict.fromkeys(model.graph.outputs, len(self._nodes))

        position_of = {inner.name: index for index, node in enumerate(self._nodes) for inner in with_inner(node)}
        cuts = choose_cuts(Places(self._nodes, allowed, self._crossing(self._made_at), position_of))
        self._starts = [0, *cuts, len(self._nodes)]
        self.section_of: dict[str, int] = {}
        for index, (start, end) in enumerate(pairwise(self._starts)):
            for node in self._nodes[start:end]:
                self.section_of |= {inner.name: index for inner in with_inner(node)}

    def __len__(self) -> int:
        return len(self._starts) - 1

    def model(self, first: int, last: int) -> Model:
        """Sections `first` to `last` as a model. It returns all that later ones, or the user, read."""
        start = self._starts[first]
        end = self._starts[last + 1]
        nodes = self._nodes[start:end]
        read = dict.fromkeys(tensor for node in nodes for tensor in node_reads(node))
        made = [tensor for node in nodes for tensor in node.outputs if tensor.name]
        inputs = [tensor for tensor in read if self._made_at.get(tensor, end) < start]
        outputs = [tensor for tensor in made if self._last_read.get(tensor, 0) >= end]
        section = self._model.subset(nodes, inputs, outputs)
        for tensor in section.graph.inputs:
            tensor.dtype = self._types[tensor.name]
        return section

    def alive_after(self, index: int) -> set[str]:
        """The names of the tensors that exist after a section has run, and that are still needed."""
        end = self._starts[index + 1]
        made = (tensor for tensor, position in self._made_at.items() if position < end)
        return {tensor.name for tensor in made if self._last_read.get(tensor, -1) >= end}

    def read_after(self, index: int) -> set[str]:
        """The names of the tensors that the sections after this one read."""
        end = self._starts[index + 1]
        return {tensor.name for tensor, position in self._last_read_by_node.items() if position >= end}

    def _possible_cuts(self) -> list[int]:
        computed = (tensor for tensor, position in self._made_at.items() if position >= 0)
        unfeedable = self._crossing(tensor for tensor in computed if not _can_feed(self._types[tensor.name]))
        return [position for position in range(len(self._nodes)) if not unfeedable[position]]

    def _crossing(self, tensors: Iterable[Tensor]) -> list[int]:
        """How many of these tensors would cross a cut before each node."""
        changes = [0] * (len(self._nodes) + 2)
        for tensor in tensors:
            changes[self._made_at[tensor] + 1] += 1
            changes[self._last_read.get(tensor, self._made_at[tensor]) + 1] -= 1
        return list(accumulate(changes))


def _tensor_types(model: Model) -> dict[str, Any]:
    """Each tensor's type: the one that onnx infers, or else the one that it has."""
    inferred = {tensor.name: dtype for tensor, (dtype, _) in inferred_types(model).items() if dtype is not None}
    return {name: inferred.get(name, tensor.dtype) for name, tensor in model.tensors().items()}


def _can_feed(dtype: Any) -> bool:
    """Whether this is a type that numpy can carry from one section to the next."""
    return dtype is not None and dtype.kind in "biuf" and dtype.type.__module__ == "numpy"
