"""Working on the part of a model that onnxruntime can run, and putting the rest back afterwards.

An op with no kernel here, such as a TensorRT plugin, is a *boundary*. No sample reaches what follows it.
"""

import hashlib
from dataclasses import dataclass

from onnx import defs

from onnxq.errors import Error, quoted
from onnxq.graph.cut import before, joined, onwards
from onnxq.graph.functions import inline_local_functions
from onnxq.graph.ir import Constant, Graph, Model, Tensor
from onnxq.graph.layers import COMPUTE_OPS, LAYER_OPS, as_layer
from onnxq.graph.shapes import infer_shapes
from onnxq.options.settings import Settings
from onnxq.passes.plan.selection import only_matching, require_matches
from onnxq.passes.prepare.opset import convert_opset
from onnxq.passes.prepare.spelling import write_kernel_shapes
from onnxq.passes.prepare.widen import restore_bfloat16_interface, without_bfloat16
from onnxq.results.summary import LayerSummary
from onnxq.runtime.ort_backends import Runtime
from onnxq.runtime.support import find_types, unsupported_ops
from onnxq.storage.metadata import read_metadata, write_metadata


@dataclass(frozen=True)
class Cut:
    """A model in two parts. For most models `front` is the source itself."""

    source: Model
    front: Model
    """The part that onnxruntime can run, with no BF16. The tensors that the boundaries read are among its outputs."""
    rest: Model | None = None
    ops: tuple[str, ...] = ()
    """The kinds of the boundary nodes."""

    @staticmethod
    def of(source: Model, runtime: Runtime) -> "Cut":
        model = without_bfloat16(source)
        if _calls_custom_ops(model):
            model = inline_local_functions(model.copy())
        find_types(model, runtime)  # also inside functions, and of the ops that a library holds
        ops = tuple(unsupported_ops(model, runtime))
        if not ops:
            return Cut(source, model)
        model = model.copy()
        infer_shapes(model)
        front = before(model, lambda node: node.kind in ops)
        rest = onwards(model, lambda node: node.kind in ops)
        if not any(node.kind in COMPUTE_OPS or node.domain for node in front.nodes()):
            raise Error(
                f"onnxruntime cannot run {quoted(ops)} in {source.label}, and no layer comes before it. Give the "
                "library that holds the op with --op-library, or scales that need no samples with --scales"
            )
        return Cut(source, front, rest, ops)

    @property
    def warnings(self) -> list[str]:
        """What a user must know of a figure that was measured on `front`."""
        if self.rest is None:
            return []
        return [
            f"onnxruntime cannot run {quoted(self.ops)}, so all figures are of the model up to its inputs. "
            "If a library holds the op for onnxruntime, give it with --op-library"
        ]

    @property
    def later_layers(self) -> list[LayerSummary]:
        """The layers that no sample reaches."""
        if self.rest is None:
            return []
        reason = f"it comes after {quoted(self.ops)}, which onnxruntime cannot run"
        layers = []
        for node in self.rest.nodes():
            if node.kind in COMPUTE_OPS:
                weighted = node.kind in LAYER_OPS and as_layer(node).weight_index is not None
                layers.append(LayerSummary(node.name, node.op, weighted, int8=False, float_reason=reason))
        return layers

    def settings_for_front(self, settings: Settings) -> tuple[Settings, list[str]]:
        """The settings without the names that are only in the rest, and a warning for each that was to be quantized."""
        if self.rest is None:
            return settings, []
        require_matches(inline_local_functions(self.source.copy()), settings)
        kept = only_matching(self.front, settings)
        unreached = [pattern for pattern in settings.include if pattern not in kept.include]
        unreached += [name for name in settings.quantize_tensor if name not in kept.quantize_tensor]
        dropped = [override for override in settings.overrides if override not in kept.overrides]
        unreached += [override.label for override in dropped if override.quantize is not False]
        return kept, [f"{name} does nothing: it comes after {quoted(self.ops)}" for name in unreached]

    def has_rest_of(self, other: "Cut") -> bool:
        """Whether both models are the same from their boundaries on. They are if onnxq made one from the other."""
        if self.rest is None or other.rest is None:
            return self.rest is other.rest
        opset = other.rest.opset
        return _signature(_at_opset(self.rest, opset)) == _signature(_at_opset(other.rest, opset))

    def rejoined(self, front: Model) -> Model:
        """A changed `front` with the rest behind it, and with the source's inputs and outputs."""
        if self.front is self.source:
            return front
        model = front.copy()
        if self.rest is not None:
            rest = _at_opset(self.rest, front.opset)
            model = joined(front, rest, [tensor.name for tensor in self.source.graph.outputs])
            if metadata := read_metadata(model):
                reasons = {layer.name: layer.float_reason for layer in self.later_layers}
                write_metadata(model, **metadata | {"float": metadata.get("float", {}) | reasons})
        restore_bfloat16_interface(model, self.source)
        return model


def _at_opset(rest: Model, opset: int) -> Model:
    rest = rest.copy()
    if rest.opset != opset:
        rest = convert_opset(rest, opset, "the part before it")
    write_kernel_shapes(rest)
    return rest


def _signature(model: Model) -> set[bytes]:
    """A digest for each node, of its op, attributes and constants, and of those of all the nodes before it."""
    digests: dict[Tensor, bytes] = {}
    for node in model.nodes():
        attributes = sorted((name, repr(value)) for name, value in node.attrs.items() if not isinstance(value, Graph))
        digest = hashlib.sha256(repr((node.kind, attributes)).encode())
        for tensor in node.inputs:
            digest.update(tensor.values.tobytes() if isinstance(tensor, Constant) else digests.get(tensor, b"input"))
        digests |= {tensor: digest.digest() + bytes([index % 256]) for index, tensor in enumerate(node.outputs)}
    return set(digests.values())


def _calls_custom_ops(model: Model) -> bool:
    """Whether a local function may hide a boundary."""
    functions = {(function.domain, function.name) for function in model.header.functions}
    inner = (node for function in model.header.functions for node in function.node)
    return any(
        (node.domain, node.op_type) not in functions and not defs.has(node.op_type, node.domain) for node in inner
    )
