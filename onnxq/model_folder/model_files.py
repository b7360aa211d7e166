"""What each .onnx file in a folder is, by its inputs, its outputs and its ops. No weight is read."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import onnx
from onnx import TensorProto

from onnxq.graph.layers import INTEGER_OPS, QUANTIZER_OPS
from onnxq.graph.load import outline
from onnxq.graph.state import state_role

Role = Literal["plain", "first step", "later steps", "merged"]
"""The last three are forms of a decoder: without a cache as input, with one, and with a switch between the two."""

_QUANTIZED_OP = re.compile(r"Q[A-Z]|Quantize|Integer|NBits|Bnb4")
_CACHE_OUTPUT = re.compile(r"present|past|cache", re.IGNORECASE)
_INTEGERS = (TensorProto.INT32, TensorProto.INT64)
_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


@dataclass(frozen=True)
class ModelFile:
    """One file, with its declared inputs and outputs."""

    path: Path
    inputs: list[onnx.ValueInfoProto]
    outputs: list[onnx.ValueInfoProto]
    is_quantized: bool
    is_half: bool
    """Whether most of its float weights have 16 bits."""

    @staticmethod
    def at(path: Path) -> "ModelFile":
        graph = outline(path).graph
        graphs = list(_with_bodies(graph))
        weights = {stored.name for stored in graph.initializer}
        counts: Counter[int] = Counter()
        for stored in (stored for one in graphs for stored in one.initializer):
            counts[stored.data_type] += math.prod(stored.dims)
        return ModelFile(
            path,
            inputs=[_copied(info) for info in graph.input if info.name not in weights],
            outputs=[_copied(info) for info in graph.output],
            is_quantized=any(_is_quantized(node) for one in graphs for node in one.node),
            is_half=sum(counts[half] for half in _HALVES) > counts[TensorProto.FLOAT],
        )

    @property
    def interface(self) -> tuple[frozenset[str], frozenset[str]]:
        """Variants of one model have the same."""
        return frozenset(info.name for info in self.inputs), frozenset(info.name for info in self.outputs)

    @property
    def role(self) -> Role:
        unmasked = [info for info in self.inputs if "mask" not in info.name.lower()]
        if not any(_type(info) in _INTEGERS and _rank(info) == 2 for info in unmasked):
            return "plain"
        given_cache = [info for info in self.outputs if _rank(info) == 4 and _CACHE_OUTPUT.search(info.name)]
        roles = {state_role(info.name) for info in given_cache}
        if any(_rank(info) == 4 and state_role(info.name) in roles for info in self.inputs):
            has_switch = any(_type(info) == TensorProto.BOOL and _rank(info) <= 1 for info in self.inputs)
            return "merged" if has_switch else "later steps"
        return "first step" if given_cache or self.reads_encoder else "plain"

    @property
    def reads_encoder(self) -> bool:
        """Whether it takes a vector for each position of another sequence."""
        return any(_rank(info) == 3 and _type(info) in (TensorProto.FLOAT, *_HALVES) for info in self.inputs)


def _with_bodies(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from _with_bodies(attribute.g)


def _is_quantized(node: onnx.NodeProto) -> bool:
    if node.domain == "com.microsoft":
        return _QUANTIZED_OP.search(node.op_type) is not None
    return node.op_type in (*QUANTIZER_OPS, *INTEGER_OPS)


def _copied(info: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    """A part of a proto would keep all of it in memory."""
    return onnx.ValueInfoProto.FromString(info.SerializeToString())


def _type(info: onnx.ValueInfoProto) -> int:
    return info.type.tensor_type.elem_type


def _rank(info: onnx.ValueInfoProto) -> int:
    return len(info.type.tensor_type.shape.dim)
