"""Twins: layers that have the same weight, each in its own branch of an If, as in a decoder with and without its cache.

Refinement treats twins as one layer, so they end up with the same integers. `share_equal_constants` stores those once.
"""

from collections import defaultdict
from collections.abc import Container, Hashable

import numpy as np

from onnxq.graph.ir import Constant, Model, Node, Tensor, redirect
from onnxq.graph.layers import Layer, layers_of
from onnxq.numerics.arrays import Array

_SAMPLED_VALUES = 64
_LEAST_SHARED_BYTES = 256


def twin_layers(model: Model) -> list[tuple[Layer, Layer]]:
    """Each pair of twins. A sample of their values tells, as taking two layers for twins changes no output."""
    alike: dict[Hashable, list[Layer]] = defaultdict(list)
    for layer in layers_of(model):
        owner = layer.node.graph.owner
        if owner is not None and owner.kind == "If" and layer.has_float_weight:
            alike[owner, layer.node.op, layer.weight_index, _sample(layer.weight)].append(layer)
    pairs = [(layers[0], layers[1]) for layers in alike.values() if len(layers) == 2]
    return [(first, second) for first, second in pairs if are_alternatives(first.node, second.node)]


def twin_inputs(model: Model) -> list[tuple[str, str]]:
    """The names of each two tensors that twins read."""
    return list(dict.fromkeys((first.data.name, second.data.name) for first, second in twin_layers(model)))


def are_alternatives(first: Node, second: Node) -> bool:
    """Whether two nodes are in the two branches of one If, so that no run has both."""
    return first.graph is not second.graph and first.graph.owner is second.graph.owner is not None


def other_weight_readers(layer: Layer) -> list[Node]:
    """The other nodes that read a layer's weight, and that may run when it does."""
    node = layer.node
    return [other for other in layer.weight_tensor.readers if other is not node and not are_alternatives(node, other)]


def share_equal_constants(model: Model, kept_apart: Container[Tensor]) -> None:
    """Store once the constants that a branch reads and that are equal, or each other's transpose.

    Those `kept_apart` stay tensors of their own. They only share their array, and so their bytes in a sidecar.
    """
    known: dict[Hashable, list[Constant]] = defaultdict(list)
    for tensor in model.tensors().values():
        if not isinstance(tensor, Constant) or tensor.values.nbytes < _LEAST_SHARED_BYTES:
            continue
        if all(reader.graph.owner is None for reader in tensor.outputs):
            continue
        equal = _equal_among(known, tensor.values)
        transposed = _equal_among(known, tensor.values.T) if tensor.rank == 2 else None
        if equal is not None:
            is_apart = tensor in kept_apart or equal in kept_apart
            redirect(tensor, Constant(tensor.name, equal.values) if is_apart else equal)
        elif transposed is not None and tensor not in kept_apart and transposed not in kept_apart:
            redirect(tensor, _transposed(model, transposed, like=tensor))
        else:
            known[_sample(tensor.values)].append(tensor)
    model.tidy()


def _transposed(model: Model, source: Constant, like: Constant) -> Tensor:
    """A Transpose that gives `like`, where all its readers see it. Runtimes fold it when they load the model."""
    graphs = {reader.graph for reader in like.outputs}
    graph = graphs.pop() if len(graphs) == 1 else model.graph
    result = model.variable(f"{source.name}_transposed", like.dtype, like.shape)
    return model.add(graph, "Transpose", [source], result, perm=[1, 0])


def _equal_among(known: dict[Hashable, list[Constant]], values: Array) -> Constant | None:
    return next((other for other in known.get(_sample(values), ()) if np.array_equal(other.values, values)), None)


def _sample(values: Array) -> Hashable:
    stride = max(values.size // _SAMPLED_VALUES, 1) | 1
    return values.dtype, values.shape, values.flat[::stride].tobytes()
