"""The outputs that only feed a model's next step, such as a decoder's cache."""

import re

from onnxq.graph.ir import Model, Tensor
from onnxq.graph.layers import REARRANGING_OPS, RECURRENT_OPS
from onnxq.graph.shapes import shapes_conflict

_MOVING = (*REARRANGING_OPS, "Slice", "Gather", "Split")
_FIRST_STATE_OPERAND = 5
_MOST_STEPS = 8
_STATE_WORDS = re.compile(r"past|present|cache|state", re.IGNORECASE)
_PRESENT = re.compile(r"presents?(?![a-z])")
_DIRECTION_WORDS = re.compile(r"past|present|key_values|new|next|prev|(in|out)(put)?|n$|[\W_]", re.IGNORECASE)


def state_outputs(model: Model) -> set[str]:
    """The outputs that are state, by structure or as the twin of an input. None, if that would be all of them."""
    # The first input is the data, whatever it is called.
    inputs = {_role(x.name): x for x in model.graph.inputs[1:] if _STATE_WORDS.search(x.name)}

    def is_state(output: Tensor) -> bool:
        twin = inputs.get(_role(output.name))
        is_twin = twin is not None and not shapes_conflict(twin.shape, output.shape)
        return is_twin or bool(_PRESENT.match(output.name)) or _continues_input(output, model, _MOST_STEPS)

    found = {output.name for output in model.graph.outputs if is_state(output)}
    return found if len(found) < len(model.graph.outputs) else set()


def _role(name: str) -> str:
    """What is left of a name without the words that tell an input from its output: `past.0.key` gives `0key`."""
    return _DIRECTION_WORDS.sub("", name).lower()


def _continues_input(tensor: Tensor, model: Model, steps: int) -> bool:
    """Whether it is an input that has grown along a dynamic axis, or the last state of a layer that an input starts."""
    node = tensor.producer
    if node is None or not steps:
        return False
    if node.kind in RECURRENT_OPS:
        start = node.input(_FIRST_STATE_OPERAND)
        return tensor is not node.outputs[0] and start is not None and _unmoved(start) in model.graph.inputs
    if node.kind == "Concat":
        first = _unmoved(node.inputs[0])
        if first in model.graph.inputs:
            return (
                len(model.graph.inputs) > 1 and not first.is_static and node.inputs[0].dim(node.attrs["axis"]) is None
            )
        return all(_continues_input(part, model, steps - 1) for part in node.inputs)
    return node.kind in _MOVING and _continues_input(node.inputs[0], model, steps - 1)


def _unmoved(tensor: Tensor) -> Tensor:
    while tensor.producer is not None and tensor.producer.kind in _MOVING:
        tensor = tensor.producer.inputs[0]
    return tensor
