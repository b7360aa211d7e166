"""Turning fused ops back into standard ones. onnxruntime's optimizers write them, and TensorRT reads few of them.

`_WRITERS` lists the ops. A use that has no simple standard form, such as attention with a cache, stays as it is, and
the summary names it.
"""

from collections.abc import Callable

from onnxq.graph.ir import Model, Node
from onnxq.graph.replacing import Replacement
from onnxq.graph.shapes import infer_shapes
from onnxq.passes.prepare.fused_ops.attention import write_attention
from onnxq.passes.prepare.fused_ops.attention_op import write_attention_op
from onnxq.passes.prepare.fused_ops.gelu import write_gelu
from onnxq.passes.prepare.fused_ops.layers import write_conv_or_gemm, write_matmul
from onnxq.passes.prepare.fused_ops.normalizations import write_embedding, write_rms_norm, write_skip_norm

LEAST_OPSET = 17
"""The standard forms need LayerNormalization, which came in this opset."""

_Writer = Callable[[Node, Replacement, int], None]
"""Takes a node, what adds the nodes that replace it, and the model's opset. It may leave the node as it is."""
_WRITERS: dict[str, _Writer] = {
    "com.microsoft.FusedConv": write_conv_or_gemm,
    "com.microsoft.FusedGemm": write_conv_or_gemm,
    "com.microsoft.FusedMatMul": write_matmul,
    "com.microsoft.Gelu": write_gelu,
    "com.microsoft.BiasGelu": write_gelu,
    "com.microsoft.FastGelu": write_gelu,
    "com.microsoft.QuickGelu": write_gelu,
    "com.microsoft.SkipLayerNormalization": write_skip_norm,
    "com.microsoft.SkipSimplifiedLayerNormalization": write_skip_norm,
    "com.microsoft.EmbedLayerNormalization": write_embedding,
    "com.microsoft.Attention": write_attention,
    "Attention": write_attention_op,
    "SimplifiedLayerNormalization": write_rms_norm,
}
_NEEDING_RANKS = ("FusedMatMul", "Attention")


def fused_nodes(model: Model) -> list[Node]:
    """The nodes that may have a standard form."""
    return [node for node in model.nodes() if node.kind in _WRITERS]


def write_as_standard_ops(model: Model) -> bool:
    """Rewrite the fused nodes in place, and return whether there were any.

    The new constants are float32, so widen an FP16 model first.
    """
    nodes = fused_nodes(model)
    for node in nodes:
        lacks_rank = any(tensor.name and tensor.rank is None for tensor in node.inputs[:4])
        if node.op in _NEEDING_RANKS and lacks_rank:
            infer_shapes(model)  # it gets further now that the nodes before this one are standard
        write = _WRITERS[node.kind]
        write(node, Replacement(model, node), model.opset)
    return bool(nodes)
