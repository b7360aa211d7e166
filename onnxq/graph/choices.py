"""The nodes at which a model makes a discrete choice: which boxes, which rows, which class, how long.

The smallest error before a choice can change all that comes after it, so an error measured there says nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from onnx import TensorProto

from onnxq.graph.ir import Model, Node, Tensor, node_reads, with_inner
from onnxq.graph.layers import INTEGER_LAYERS, LAYER_OPS, RANDOM_OPS, REARRANGING_OPS

_SELECTING = ("NonMaxSuppression", "TopK", "ArgMax", "ArgMin", "Multinomial", "Bernoulli")
_REFORMING = (*REARRANGING_OPS, "Not", "And", "Or")
_ROUNDING = ("Ceil", "Floor", "Round")
_COMPARING = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_INTEGER_TYPES = (TensorProto.INT32, TensorProto.INT64)
_SHAPE_READERS = ("Shape", "Size", "RandomNormalLike", "RandomUniformLike")
_SCATTERS = ("ScatterND", "ScatterElements", "Scatter")
_LENGTH_OPERANDS = {
    **dict.fromkeys(("NonZero", "ConstantOfShape", "Unique"), (0,)),
    **dict.fromkeys(("Compress", "Reshape", "Expand", "Tile", "Pad", "TopK", "Split", "OneHot"), (1,)),
    "Range": (0, 1, 2),
    "Slice": (1, 2),
    "Resize": (2, 3),
    "Loop": (0,),
}
"""The inputs whose values set the shape of an op's output."""


@dataclass(frozen=True)
class Choice:
    """A node that turns the layers' results into a discrete choice, or that draws random numbers."""

    node: Node
    inputs: list[Tensor]
    """What it chooses by. Empty for plain noise."""
    results: list[Tensor]


@dataclass(frozen=True)
class Choices:
    """A model's choices in order, and what depends on them."""

    found: list[Choice]
    must_be_held: bool
    """Whether values that carry quantization error also depend on a choice."""
    decided_outputs: frozenset[str]
    """The outputs that only say what was chosen, such as indices, masks and counts."""


def find_choices(model: Model, output_names: Sequence[str]) -> Choices:
    """The choices that lead to these outputs. An If or a Loop that selects, and holds no layer, counts as one."""
    outputs = [tensor for tensor in model.graph.outputs if tensor.name in output_names]
    (nodes, deciding), found, must_be_held = _walk_back(model, outputs), [], False
    inexact: set[Tensor] = set()  # carries quantization error
    chosen: set[Tensor] = set()  # depends on a choice
    bare: set[Tensor] = set()  # is a choice's result, in another form at most
    for node in nodes:
        reads = node_reads(node)
        follows_choice = not chosen.isdisjoint(reads)
        erring = [] if node.kind in _SHAPE_READERS else [x for x in dict.fromkeys(reads) if x in inexact]
        has_layer = any(inner.op in (*LAYER_OPS, *INTEGER_LAYERS) for inner in with_inner(node))
        must_be_held |= node.kind in RANDOM_OPS or (follows_choice and bool(erring or has_layer))
        results = [tensor for tensor in node.outputs if tensor.name]
        if erring and not has_layer and (_selects(node) or (_rounds(node) and node.outputs[0] in deciding)):
            found.append(Choice(node, erring, results[-1:] if node.kind == "TopK" else results))
            chosen.update(results)
            bare.update(found[-1].results)
            if node.kind == "TopK":  # its values are the input's, at the chosen places
                inexact.add(node.outputs[0])
        elif node.kind in RANDOM_OPS:
            found.append(Choice(node, [], results))
        else:
            inexact.update(results if erring or has_layer else ())
            chosen.update(results if follows_choice else ())
            bare.update(results if node.kind in _REFORMING and bare.issuperset(reads[:1]) and follows_choice else ())
    after = [x for x in outputs if x in chosen]
    decided = {x for x in after if x not in inexact and (x in bare or x.dtype is None or x.dtype.kind != "f")}
    return Choices(found, must_be_held or len(decided) < len(after), frozenset(x.name for x in decided))


def _selects(node: Node) -> bool:
    kinds = {inner.kind for inner in with_inner(node)}
    return not kinds.isdisjoint(_SELECTING) and not any("Sequence" in kind for kind in kinds)  # those cannot be fed


def _rounds(node: Node) -> bool:
    return node.kind in (*_ROUNDING, *_COMPARING, "NonZero") or (
        node.kind == "Cast" and node.attrs["to"] in _INTEGER_TYPES
    )


def _walk_back(model: Model, outputs: list[Tensor]) -> tuple[list[Node], set[Tensor]]:
    """The nodes that lead to the outputs, and the tensors that decide an output's shape or are a mask in it.

    A masked assignment decides no shape: it scatters back into a tensor of the old one.
    """
    needed, shapes, returned, nodes = set(outputs), set(outputs), set(outputs), []
    values: set[Tensor] = set()
    deciding: set[Tensor] = set()
    for node in reversed(model.graph.nodes):
        if needed.isdisjoint(node.outputs):
            continue
        nodes.append(node)
        needed.update(reads := node_reads(node))
        if not shapes.isdisjoint(node.outputs) or not values.isdisjoint(node.outputs):
            shapes.update(node.inputs[:1] if node.kind in _SCATTERS else reads)
            values.update(x for x in map(node.input, _LENGTH_OPERANDS.get(node.kind, ())) if x is not None)
            deciding.update(node.outputs if node.kind == "NonZero" else ())
        if not values.isdisjoint(node.outputs) and node.kind not in (*_SHAPE_READERS, *_ROUNDING, *LAYER_OPS):
            values.update(reads)
        if not returned.isdisjoint(node.outputs):
            returned.update(reads if node.kind in _REFORMING else ())
            deciding.update(node.outputs if node.kind in _COMPARING else ())
    return nodes[::-1], values | deciding
