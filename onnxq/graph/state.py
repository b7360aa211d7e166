"""Pairing the inputs that hold a model's state, such as a decoder's cache, with the outputs that feed them."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import chain, zip_longest

from onnxq.errors import Error, nearest
from onnxq.graph.from_proto import type_and_shape
from onnxq.graph.ir import Model, Shape, Tensor, upstream_of
from onnxq.graph.layers import REARRANGING_OPS, RECURRENT_OPS
from onnxq.graph.shapes import shape_text, shapes_conflict

_MOVING = (*REARRANGING_OPS, "Slice", "Gather", "Split")
_FIRST_STATE_OPERAND = 5
_DIRECTION_WORDS = re.compile(r"past|present|key_values|new|next|prev|(in|out)(put)?|n$|[\W_]", re.IGNORECASE)
_STATE_WORDS = re.compile(r"past|prev|cache|state|hidden|memory|(?<![a-z])(h|c|hx|cx|kv|mems?)(?![a-z])", re.IGNORECASE)
_GENERIC_WORDS = re.compile(r"input", re.IGNORECASE)


def named_state(model: Model, patterns: Sequence[str]) -> dict[str, str]:
    """The inputs that "INPUT=OUTPUT" patterns name, each with its output. A `*` is the same text on both sides."""
    inputs, outputs, pairs = model.graph.inputs, {tensor.name: tensor for tensor in model.graph.outputs}, {}
    for pattern in patterns:
        left, _, right = pattern.partition("=")
        expression = re.compile("(.*)".join(map(re.escape, left.split("*"))))
        if not (matches := [(x, found) for x in inputs if (found := expression.fullmatch(x.name))]):
            raise Error(f"--state {left!r} matches no input. The nearest: {nearest(left, (x.name for x in inputs))}")
        for tensor, found in matches:
            name = "".join(chain(*zip_longest(right.split("*"), found.groups()[: right.count("*")], fillvalue="")))
            if name not in outputs:
                raise Error(
                    f"--state {pattern!r} gives {name!r}, which is no output. The nearest: {nearest(name, outputs)}"
                )
            if not _fits(tensor, outputs[name]):
                raise Error(
                    f"--state {pattern!r}: got {name!r} as {outputs[name].dtype} {shape_text(_shape(outputs[name]))}, "
                    f"expected an output that fits {tensor.name!r}: {tensor.dtype} {shape_text(tensor.shape)}"
                )
            pairs[tensor.name] = name
    return pairs


def likely_state(model: Model, inputs: Sequence[Tensor], taken: Collection[str]) -> dict[str, str]:
    """Those of the inputs that only one output can feed: by name, else by structure, else by shape.

    Names or structure must show that an input is state. One that merely fits an output was left out by mistake.
    """
    if len(model.graph.outputs) < 2:
        return {}
    outputs = [tensor for tensor in model.graph.outputs if tensor.name not in taken]
    pairs: dict[str, str] = {}
    for test in (_are_named_alike, _is_continued_by, _is_state_of_that_shape):
        free = [x for x in outputs if x.name not in pairs.values()]
        found = [(x, y) for x in inputs if x.name not in pairs for y in free if _fits(x, y) and test(x, y)]
        counts = Counter(chain(*found))
        pairs |= {given.name: output.name for given, output in found if counts[given] == counts[output] == 1}
    return pairs


def _are_named_alike(given: Tensor, output: Tensor) -> bool:
    """As `mean` and `new_mean` are. Exporters call any tensors `input_2` and `output_2`."""
    role = _role(given.name)
    is_specific = any(map(str.isalpha, role)) and not _GENERIC_WORDS.search(given.name)
    return role == _role(output.name) and (is_specific or _is_called_state(given))


def _is_continued_by(given: Tensor, output: Tensor) -> bool:
    return _source_of(output) is given


def _is_state_of_that_shape(given: Tensor, output: Tensor) -> bool:
    return _is_called_state(given) and given.shape is not None and list(given.shape) == list(_shape(output) or ())


def _is_called_state(tensor: Tensor) -> bool:
    return _STATE_WORDS.search(tensor.name) is not None


def _fits(given: Tensor, output: Tensor) -> bool:
    return given.dtype is not None and given.dtype == output.dtype and not shapes_conflict(given.shape, _shape(output))


def _shape(output: Tensor) -> Shape | None:
    return output.shape if output.declared is None else type_and_shape(output.declared)[1]


def _source_of(output: Tensor) -> Tensor | None:
    """What an output continues: the front of a Concat, or the initial state of a recurrent layer."""
    tensor = _unmoved(output)
    if (node := tensor.producer) is None or node.kind not in ("Concat", *RECURRENT_OPS):
        return None
    index = 0 if node.kind == "Concat" else _FIRST_STATE_OPERAND + list(node.outputs).index(tensor) - 1
    start = node.input(index)
    return None if start is None else _unmoved(start)


def _role(name: str) -> str:
    """What is left of a name without the words that tell an input from its output: `past.0.key` gives `0key`."""
    return _DIRECTION_WORDS.sub("", name).lower()


def _unmoved(tensor: Tensor) -> Tensor:
    return upstream_of(tensor, _MOVING)
