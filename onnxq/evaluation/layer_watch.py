"""The error that has built up after each layer, from taps in both models."""

from collections.abc import Mapping
from typing import Any

import onnx

from onnxq.evaluation.criteria import at_real_tokens
from onnxq.evaluation.reference import sample_rows
from onnxq.graph.ir import FLOAT32, Node, Tensor
from onnxq.graph.layers import INTEGER_LAYERS, LAYER_OPS, QUANTIZER_OPS
from onnxq.graph.per_token import biased_result
from onnxq.graph.rotation import is_rotation
from onnxq.graph.taps import can_tap
from onnxq.numerics.arrays import Array
from onnxq.numerics.signal import SignalAndNoise
from onnxq.passes.probe import Probe
from onnxq.results.comparison import LayerError
from onnxq.storage.metadata import changed_tensors, read_metadata

_ANY_LAYER = (*LAYER_OPS, *INTEGER_LAYERS)
_MOST_STEPS = 4  # tensors after a layer that are searched for one that both models have


class LayerWatch:
    """Taps in the FP32 model and in a quantized one, with the running error at each pair of them."""

    def __init__(self, fp32: Probe, quantized: Probe) -> None:
        self._fp32 = fp32
        self._quantized = quantized
        self._transforms = changed_tensors(quantized.model)
        self._tapped: dict[Node, str] = {}
        """For each layer, the name of its tapped tensor in the quantized model."""
        self._errors: dict[Node, SignalAndNoise] = {}

    def tap_layers(self) -> None:
        """Tap the first tensor after each layer that both models have. Call it before either model is opened."""
        is_rewritten = read_metadata(self._quantized.model).get("rewritten")
        layers = [node for node in self._quantized.nodes.values() if node.kind in _ANY_LAYER and can_tap(node.graph)]
        for layer in layers:
            if is_rotation(layer):
                continue
            start = layer.outputs[0]
            if is_rewritten and self._fp32_name(biased_result(layer)) in self._fp32.tensors:
                start = biased_result(layer)
            self._tap_first_shared(layer, start)

    def add(self, want: Mapping[Any, Any], got: Mapping[Any, Any], mask: Array | None, count: int) -> None:
        """Take in the two probes' watched tensors for a batch of `count` samples."""
        for layer, name in self._tapped.items():
            wanted = want[layer]
            given = got[layer]
            if wanted.shape != given.shape:
                continue
            if name in self._transforms:
                given = self._transforms[name].undo(given)
            for rows in sample_rows([wanted], count):
                own_mask = None if mask is None else mask[rows]
                self._errors[layer].add(at_real_tokens(wanted[rows], own_mask), at_real_tokens(given[rows], own_mask))

    def result(self) -> list[LayerError]:
        return [
            LayerError(layer.name, layer.op, error.sqnr_db, error.sums.cosine, error.sums.largest)
            for layer, error in self._errors.items()
            if error.sums.count
        ]

    def _tap_first_shared(self, layer: Node, tensor: Tensor) -> None:
        for _ in range(_MOST_STEPS):
            twin = self._fp32.tensors.get(self._fp32_name(tensor))
            if twin is not None and twin.producer is not None:
                key = self._fp32.nodes.get(layer.name, layer)
                _watch_as_float(self._fp32, key, twin)
                _watch_as_float(self._quantized, key, _after_fused_relu(tensor, twin))
                self._tapped[key] = tensor.name
                self._errors[key] = SignalAndNoise()
                return
            reader = tensor.only_reader
            if reader is None:
                return
            tensor = reader.outputs[0]

    def _fp32_name(self, tensor: Tensor) -> str:
        """What the FP32 model calls a tensor, which a rewrite may have scaled and renamed."""
        transform = self._transforms.get(tensor.name)
        return tensor.name if transform is None else transform.origin


def _after_fused_relu(tensor: Tensor, twin: Tensor) -> Tensor:
    """The tensor that holds a layer's values after its ReLU.

    onnxruntime's quantizer drops a ReLU, gives the layer its output's name, and lets the next pair clip.
    """
    twin_is_clipped = twin.producer is not None and twin.producer.kind in ("Relu", "Clip")
    is_layer_output = tensor.producer is not None and tensor.producer.op in LAYER_OPS
    if twin_is_clipped and is_layer_output:
        while (reader := tensor.only_reader) and reader.op in QUANTIZER_OPS:
            tensor = reader.outputs[0]
    return tensor


def _watch_as_float(probe: Probe, key: Node, tensor: Tensor) -> None:
    graph = probe.home(tensor.name)
    result = probe.model.variable("layer", FLOAT32)
    as_float = probe.model.add(graph, "Cast", [tensor], result, to=onnx.TensorProto.FLOAT)
    probe.watch(key, as_float, graph)
