"""Cutting a model into consecutive sections, each a model of its own."""

from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any

from onnxq.graph.ir import Model, Tensor, node_reads, with_inner
from onnxq.graph.layers import LAYER_OPS
from onnxq.graph.shapes import inferred_types

_MOST_SECTIONS = 16  # each cut costs a copy of what crosses it


class Sections:
    """A model's nodes in consecutive runs. Run one after another, they give the model's outputs."""

    def __init__(self, model: Model, nodes_each: int | None = None) -> None:
        """Cut after about `nodes_each` nodes, or by default before some of the layers."""
        inferred = {x.name: dtype for x, (dtype, _) in inferred_types(model).items() if dtype is not None}
        self._types = {name: inferred.get(name, x.dtype) for name, x in model.tensors().items()}
        self._model, self._nodes = model, model.graph.nodes
        self._made_at = dict.fromkeys(model.graph.inputs, -1)
        self._last_read: dict[Tensor, int] = {}
        for position, node in enumerate(self._nodes):
            self._made_at |= dict.fromkeys((tensor for tensor in node.outputs if tensor.name), position)
            self._last_read |= dict.fromkeys(node_reads(node), position)
        blocked = self._crossing(x for x, at in self._made_at.items() if at >= 0 and not _can_feed(self._types[x.name]))
        self._last_read |= dict.fromkeys(model.graph.outputs, len(self._nodes))
        places = [position for position in range(len(self._nodes)) if not blocked[position]]
        cuts = places[nodes_each::nodes_each] if nodes_each else self._cuts_before_layers(places)
        self._starts = [0, *cuts, len(self._nodes)]
        spans = enumerate(self._nodes[start:end] for start, end in pairwise(self._starts))
        self.section_of = {inner.name: index for index, span in spans for node in span for inner in with_inner(node)}

    def __len__(self) -> int:
        return len(self._starts) - 1

    def model(self, first: int, last: int) -> Model:
        """Sections `first` to `last` as a model. It returns all that later ones, or the user, read."""
        start, end = self._starts[first], self._starts[last + 1]
        nodes = self._nodes[start:end]
        inputs = list({x: None for node in nodes for x in node_reads(node) if self._made_at.get(x, end) < start})
        outputs = [x for node in nodes for x in node.outputs if x.name and self._last_read.get(x, 0) >= end]
        section = self._model.subset(nodes, inputs, outputs)
        for tensor in section.graph.inputs:
            tensor.dtype = self._types[tensor.name]
        return section

    def alive_after(self, index: int) -> set[str]:
        end = self._starts[index + 1]
        return {x.name for x, made_at in self._made_at.items() if made_at < end <= self._last_read.get(x, -1)}

    def _cuts_before_layers(self, places: list[int]) -> list[int]:
        """Cuts that split no fusion, at the layers where the fewest tensors cross."""
        crossing = self._crossing(self._made_at)
        places = [position for position in places if self._nodes[position].kind in LAYER_OPS][1:]
        width = max(-(-len(places) // _MOST_SECTIONS), 1)
        return [min(places[start : start + width], key=crossing.__getitem__) for start in range(0, len(places), width)]

    def _crossing(self, tensors: Iterable[Tensor]) -> list[int]:
        """How many of these tensors would cross a cut before each node."""
        changes = [0] * (len(self._nodes) + 2)
        for tensor in tensors:
            changes[self._made_at[tensor] + 1] += 1
            changes[self._last_read.get(tensor, self._made_at[tensor]) + 1] -= 1
        return list(accumulate(changes))


def _can_feed(dtype: Any) -> bool:
    """Whether this is a type that numpy can carry from one section to the next."""
    return dtype is not None and dtype.kind in "biuf" and dtype.type.__module__ == "numpy"
