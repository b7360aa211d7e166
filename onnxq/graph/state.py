"""Pairing the inputs that hold a model's state, such as a decoder's cache, with the outputs that feed them."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import product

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
    outputs = {tensor.name: tensor for tensor in model.graph.outputs}
    pairs = {}
    for pattern in patterns:
        input_pattern, _, output_pattern = pattern.partition("=")
        for tensor, wildcards in _matching_inputs(model, input_pattern).items():
            name = _with_wildcards_filled(output_pattern, wildcards)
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


def cache_inputs(model: Model) -> list[Tensor]:
    """The inputs that hold a decoder's keys and values: those that a step's own are appended to."""
    return [tensor for tensor in model.graph.inputs if tensor.rank == 4 and _is_appended_to(tensor)]


def _is_appended_to(tensor: Tensor) -> bool:
    for node in tensor.readers:
        joins_tokens = node.kind == "Concat" and node.inputs[0] is tensor and node.attrs["axis"] in (2, -2)
        if (joins_tokens and tensor.dim(2) is None) or node.op.endswith("Attention"):
            return tensor.dtype is not None and tensor.dtype.kind == "f" and _is_called_state(tensor)
    return False


def _matching_inputs(model: Model, pattern: str) -> dict[Tensor, Sequence[str]]:
    """The inputs that a pattern matches, each with the text that every `*` stands for."""
    expression = re.compile("(.*)".join(map(re.escape, pattern.split("*"))))
    matches: dict[Tensor, Sequence[str]] = {}
    for tensor in model.graph.inputs:
        if match := expression.fullmatch(tensor.name):
            matches[tensor] = match.groups()
    if not matches:
        names = [tensor.name for tensor in model.graph.inputs]
        raise Error(f"--state {pattern!r} matches no input. The nearest: {nearest(pattern, names)}")
    return matches


def _with_wildcards_filled(pattern: str, wildcards: Sequence[str]) -> str:
    """The pattern with each `*` replaced by the next of `wildcards`, or by nothing once those run out."""
    remaining = iter(wildcards)
    return re.sub(r"\*", lambda _: next(remaining, ""), pattern)


def likely_state(model: Model, inputs: Sequence[Tensor], taken: Collection[str]) -> dict[str, str]:
    """Those of the inputs that only one output can feed: by name, else by structure, else by shape.

    Names or structure must show that an input is state. One that merely fits an output was left out by mistake.
    """
    if len(model.graph.outputs) < 2:
        return {}
    outputs = [tensor for tensor in model.graph.outputs if tensor.name not in taken]
    pairs: dict[str, str] = {}
    for test in (_are_named_alike, _is_continued_by, _is_state_of_that_shape):
        free_inputs = [tensor for tensor in inputs if tensor.name not in pairs]
        free_outputs = [tensor for tensor in outputs if tensor.name not in pairs.values()]
        candidates = product(free_inputs, free_outputs)
        found = [(given, output) for given, output in candidates if _fits(given, output) and test(given, output)]
        counts = Counter(tensor for pair in found for tensor in pair)
        pairs |= {given.name: output.name for given, output in found if counts[given] == counts[output] == 1}
    return pairs


def _are_named_alike(given: Tensor, output: Tensor) -> bool:
    """Whether two names pair up, as `mean` and `new_mean` do. Generic ones, as `input_2` and `output_2`, do not."""
    role = state_role(given.name)
    is_specific = any(map(str.isalpha, role)) and not _GENERIC_WORDS.search(given.name)
    return role == state_role(output.name) and (is_specific or _is_called_state(given))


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
    node = tensor.producer
    if node is None or node.kind not in ("Concat", *RECURRENT_OPS):
        return None
    if node.kind == "Concat":
        start = node.input(0)
    else:
        state_number = list(node.outputs).index(tensor) - 1  # the first output is the sequence, and the states follow
        start = node.input(_FIRST_STATE_OPERAND + state_number)
    return None if start is None else _unmoved(start)


def state_role(name: str) -> str:
    """What is left of a name without the words that tell an input from its output: `past.0.key` gives `0key`."""
    return _DIRECTION_WORDS.sub("", name).lower()


def _unmoved(tensor: Tensor) -> Tensor:
    return upstream_of(tensor, _MOVING)
