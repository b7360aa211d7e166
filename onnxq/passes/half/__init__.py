"""Converting what is not quantized to FP16, wherever the measured ranges show that to be safe."""

from collections.abc import Container, Mapping

import numpy as np
import onnx

from onnxq.graph.ir import FLOAT16, FLOAT32, Constant, Graph, Model, Node, Tensor
from onnxq.passes.barriers import add_barrier
from onnxq.passes.half.gemm_factors import remove_gemm_factors
from onnxq.passes.half.partition import fewest_casts
from onnxq.passes.half.round_trips import remove_round_trips
from onnxq.passes.half.safety import float_inputs, float_outputs, lookups_before_norms, safe_nodes

Read = tuple[Node, int]


def convert_to_half(model: Model, magnitudes: Mapping[str, float], kept_wide: Container[str] = ()) -> None:
    """Make the safe nodes FP16, in place, but for those named. Inputs and outputs, also of bodies, keep their types."""
    magnitudes = dict(remove_gemm_factors(model, magnitudes))
    for lookup in lookups_before_norms(model):  # a barrier stays FP32 in its stead, so that the table can be halved
        if (rows := lookup.outputs[0]).name in magnitudes:
            magnitudes[add_barrier(model, rows).name] = magnitudes[rows.name]
    model.tidy()
    nodes = model.nodes()
    half = fewest_casts(nodes, {node for node in safe_nodes(model, magnitudes) if node.name not in kept_wide})
    homes = {tensor: graph for graph in model.graphs() for tensor in graph.inputs}
    reads: dict[Tensor, list[Read]] = {}
    for node in nodes:
        reads.update((tensor, []) for tensor in float_outputs(node))
        if node.kind not in ("Shape", "Size"):
            for index in (index for index, tensor in enumerate(node.inputs) if tensor.dtype == FLOAT32):
                reads.setdefault(node.inputs[index], []).append((node, index))
    wants_half = {(node, index) for node in half for index in float_inputs(node)}
    for tensor, sites in reads.items():
        narrow_sites = [site for site in sites if site in wants_half]
        wide_sites = [site for site in sites if site not in wants_half]
        producer = tensor.producer
        if producer is not None and producer in half:
            _produce_half(model, tensor, producer, narrow_sites, wide_sites)
        elif narrow_sites:
            narrow = _half_copy(model, tensor, producer.graph if producer else homes.get(tensor), bool(wide_sites))
            for node, index in narrow_sites:
                node.set_input(index, narrow)
    remove_round_trips(model)


def _produce_half(model: Model, tensor: Tensor, producer: Node, narrow: list[Read], wide: list[Read]) -> None:
    if tensor.is_output:
        inner = model.variable(f"{tensor.name}_fp16", FLOAT16, tensor.shape)
        producer.outputs[list(producer.outputs).index(tensor)] = inner
        model.add(producer.graph, "Cast", [inner], tensor, to=onnx.TensorProto.FLOAT)
        for node, index in narrow:
            node.set_input(index, inner)
        return
    tensor.dtype = FLOAT16
    if wide:
        widened = model.variable(f"{tensor.name}_fp32", FLOAT32, tensor.shape)
        model.add(producer.graph, "Cast", [tensor], widened, to=onnx.TensorProto.FLOAT)
        for node, index in wide:
            node.set_input(index, widened)


def _half_copy(model: Model, tensor: Tensor, graph: Graph | None, original_stays: bool) -> Tensor:
    if isinstance(tensor, Constant):
        name = model.names.fresh(f"{tensor.name}_fp16") if original_stays else tensor.name
        return Constant(name, tensor.values.astype(np.float16))
    narrow = model.variable(f"{tensor.name}_fp16", FLOAT16, tensor.shape)
    return model.add(graph or model.graph, "Cast", [tensor], narrow, to=onnx.TensorProto.FLOAT16)
