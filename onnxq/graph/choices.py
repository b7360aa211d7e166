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
"""The result of a choice is still just that after these ops, in another form."""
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
    """Whether inexact values depend on a choice. A model must then be given FP32's choices to be compared with it."""
    decided_outputs: frozenset[str]
    """The outputs that only say what was chosen, such as indices, masks and counts."""


def find_choices(model: Model, output_names: Sequence[str]) -> Choices:
    """The choices that lead to these outputs. An If or a Loop that selects, and holds no layer, counts as one."""
    outputs = [tensor for tensor in model.graph.outputs if tensor.name in output_names]
    nodes = _nodes_leading_to(model, outputs)
    trace = _Trace(_tensors_setting_shapes(nodes, outputs) | _returned_masks(nodes, outputs))
    for node in nodes:
        trace.visit(node)
    dependent = [tensor for tensor in outputs if tensor in trace.after_choice]
    decided = {tensor for tensor in dependent if trace.only_reports_choice(tensor)}
    must_be_held = trace.must_be_held or len(decided) < len(dependent)
    return Choices(trace.choices, must_be_held, frozenset(tensor.name for tensor in decided))


class _Trace:
    """Follows quantization error and the effects of choices through a graph, one node at a time."""

    def __init__(self, deciding: set[Tensor]) -> None:
        self._deciding = deciding  # rounding or comparing is a choice only where it makes one of these
        self._inexact: set[Tensor] = set()  # these carry quantization error
        self._choice_results: set[Tensor] = set()  # these are a choice's result, perhaps in another form
        self.after_choice: set[Tensor] = set()  # these depend on a choice
        self.choices: list[Choice] = []
        self.must_be_held = False

    def visit(self, node: Node) -> None:
        """Take in the next node in the graph's order."""
        reads = node_reads(node)
        results = [tensor for tensor in node.outputs if tensor.name]
        inexact_reads = []
        if node.kind not in _SHAPE_READERS:
            inexact_reads = [tensor for tensor in dict.fromkeys(reads) if tensor in self._inexact]
        has_layer = any(inner.op in (*LAYER_OPS, *INTEGER_LAYERS) for inner in with_inner(node))
        has_error = has_layer or bool(inexact_reads)
        follows_choice = not self.after_choice.isdisjoint(reads)

        if node.kind in RANDOM_OPS or (follows_choice and has_error):
            self.must_be_held = True
        if inexact_reads and not has_layer and self._chooses(node):
            self._add_choice(node, inexact_reads, results)
            return
        if node.kind in RANDOM_OPS:
            self.choices.append(Choice(node, [], results))
            return
        if has_error:
            self._inexact.update(results)
        if follows_choice:
            self.after_choice.update(results)
            if node.kind in _REFORMING and reads[0] in self._choice_results:
                self._choice_results.update(results)

    def only_reports_choice(self, tensor: Tensor) -> bool:
        """Whether a tensor that depends on a choice holds indices, a mask or a count, and no inexact values."""
        is_float = tensor.dtype is not None and tensor.dtype.kind == "f"
        return tensor not in self._inexact and (tensor in self._choice_results or not is_float)

    def _chooses(self, node: Node) -> bool:
        return _selects(node) or (_rounds(node) and node.outputs[0] in self._deciding)

    def _add_choice(self, node: Node, inputs: list[Tensor], results: list[Tensor]) -> None:
        self.after_choice.update(results)
        if node.kind == "TopK":  # only its indices are the choice. Its values are the input's, and as inexact
            self._inexact.add(node.outputs[0])
            results = results[-1:]
        self.choices.append(Choice(node, inputs, results))
        self._choice_results.update(results)


def _selects(node: Node) -> bool:
    kinds = {inner.kind for inner in with_inner(node)}
    has_sequences = any("Sequence" in kind for kind in kinds)  # a sequence cannot be fed back into a model
    return not kinds.isdisjoint(_SELECTING) and not has_sequences


def _rounds(node: Node) -> bool:
    if node.kind == "Cast":
        return node.attrs["to"] in _INTEGER_TYPES
    return node.kind in (*_ROUNDING, *_COMPARING, "NonZero")


def _nodes_leading_to(model: Model, outputs: list[Tensor]) -> list[Node]:
    """The nodes of the main graph that these outputs depend on, in order."""
    needed = set(outputs)
    nodes = []
    for node in reversed(model.graph.nodes):
        if not needed.isdisjoint(node.outputs):
            nodes.append(node)
            needed.update(node_reads(node))
    return nodes[::-1]


def _tensors_setting_shapes(nodes: list[Node], outputs: list[Tensor]) -> set[Tensor]:
    """The tensors whose values decide the shape of an output."""
    shape_matters = set(outputs)
    values_matter: set[Tensor] = set()
    nonzero_results: set[Tensor] = set()
    for node in reversed(nodes):
        if shape_matters.isdisjoint(node.outputs) and values_matter.isdisjoint(node.outputs):
            continue
        reads = node_reads(node)
        if node.kind in _SCATTERS:  # a masked assignment keeps the shape of what it assigns to
            shape_matters.add(node.inputs[0])
        else:
            shape_matters.update(reads)
        lengths = map(node.input, _LENGTH_OPERANDS.get(node.kind, ()))
        values_matter.update(tensor for tensor in lengths if tensor is not None)
        if node.kind == "NonZero":
            nonzero_results.update(node.outputs)
        if not values_matter.isdisjoint(node.outputs) and node.kind not in (*_SHAPE_READERS, *_ROUNDING, *LAYER_OPS):
            values_matter.update(reads)
    return values_matter | nonzero_results


def _returned_masks(nodes: list[Node], outputs: list[Tensor]) -> set[Tensor]:
    """The results of comparisons that the model returns, perhaps in another form."""
    returned = set(outputs)
    masks: set[Tensor] = set()
    for node in reversed(nodes):
        if returned.isdisjoint(node.outputs):
            continue
        if node.kind in _REFORMING:
            returned.update(node_reads(node))
        elif node.kind in _COMPARING:
            masks.update(node.outputs)
    return masks
