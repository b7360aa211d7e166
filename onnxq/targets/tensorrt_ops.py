"""Which of ONNX's ops TensorRT's parser imports, and from which version. The facts are from its docs and changelog."""

from onnx import defs

from onnxq.graph.encodings import FP8_ENCODING
from onnxq.graph.ir import FLOAT32, Model, Node, upstream_of
from onnxq.graph.quantizers import operand_dequantizers, quantizer_encoding

Version = tuple[int, int]
NEWEST: Version = (11, 2)
_NEVER = frozenset(
    """AffineGrid Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad Col2Im Compress
    ConcatFromSequence Det ImageDecoder MaxRoiPool MaxUnpool MelWeightMatrix Multinomial NegativeLogLikelihoodLoss
    Optional OptionalGetElement OptionalHasElement RegexFullMatch SequenceAt SequenceConstruct SequenceEmpty
    SequenceErase SequenceInsert SequenceLength SequenceMap SoftmaxCrossEntropyLoss SplitToSequence StringConcat
    StringNormalizer StringSplit TfIdfVectorizer Unique""".split()  # noqa: SIM905
)
_ADDED: dict[str, Version] = {
    **dict.fromkeys(("CastLike", "Hardmax", "Gelu", "Mish"), (10, 0)),
    "DeformConv": (10, 1),
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow"), (10, 4)),
    "STFT": (10, 5),
    "Swish": (11, 0),
    "DFT": (11, 2),
}
_FOR_OPSET: dict[int, Version] = {17: (8, 6), 20: (10, 0), 24: (10, 15)}
"""The first version whose docs claim each opset, and those below it."""
_PLUGIN_OPS = ("NonMaxSuppression", "NonZero", "RoiAlign", "DeformConv")
_OTHER_RUNTIMES = ("com.microsoft", "ai.onnx")
_CONTRIBUTED_IN_RTX = frozenset(
    """GatherND Gelu GridSample GroupQueryAttention LinearAttention MatMulNBits MultiHeadAttention Pad QMoE Range
    RotaryEmbedding SkipSimplifiedLayerNormalization Trilu""".split()  # noqa: SIM905
)
"""Those of onnxruntime's own ops that the parser of TensorRT-RTX 1.7 has."""
_FP8_BY_CHANNEL: Version = (10, 6)
_FUSED_HEAD_SIZES = range(9, 257)


def first_version(node: Node) -> Version | None:
    """The oldest TensorRT that imports a node's op, or None if none does. A plugin can serve an op of any version."""
    if node.kind in _NEVER or node.domain.startswith(_OTHER_RUNTIMES):
        return None
    return _ADDED.get(node.kind, _FOR_OPSET[17])


def is_only_in_rtx(node: Node) -> bool:
    """Whether a node is one of onnxruntime's own that TensorRT-RTX imports."""
    return node.domain == "com.microsoft" and node.op in _CONTRIBUTED_IN_RTX


def why_attention_fails(node: Node) -> str | None:
    """Why TensorRT-RTX 1.7 does not build an Attention op. One with a mask needs its fused kernel."""
    if any(tensor.name for tensor in node.outputs[1:]):
        return "TensorRT's parser takes no Attention op that returns a cache or its scores"
    if node.attrs.get("softcap") or "softmax_precision" in node.attrs:
        return "TensorRT's parser takes no Attention op with softcap or softmax_precision"
    query = node.inputs[0]
    mask = node.input(3)
    if (mask is None and not node.attrs.get("is_causal")) or query.dim(-2) == 1:
        return None
    dtype = upstream_of(query, ("Cast",)).dtype  # the builder drops such a Cast, and none on the mask
    if dtype == FLOAT32 or (mask is not None and mask.dtype == FLOAT32):
        return "an Attention op with a mask does not build in FP32"
    heads = node.attrs.get("q_num_heads", 1) if query.rank == 3 else 1
    width = query.dim(-1)
    if width and width // heads not in _FUSED_HEAD_SIZES:
        return f"an Attention op with a mask does not build with heads of {width // heads} channels"
    return None


def oldest_reader(model: Model) -> Version:
    """The oldest TensorRT that reads a model's opset and its ops, and runs its formats."""
    for_opset = next((version for opset, version in _FOR_OPSET.items() if model.opset <= opset), NEWEST)
    needed = [for_opset, *(first_version(node) or for_opset for node in model.nodes())]
    if any(map(_is_fp8_product_by_channel, model.nodes())):
        needed.append(_FP8_BY_CHANNEL)
    return max(needed)


def _is_fp8_product_by_channel(node: Node) -> bool:
    if node.kind not in ("Gemm", "MatMul"):
        return False
    for dequantizer in filter(None, operand_dequantizers(node)):
        scale = dequantizer.constant(1)
        if quantizer_encoding(dequantizer) == FP8_ENCODING and scale is not None and scale.size > 1:
            return True
    return False


def is_beyond_rtx(node: Node) -> bool:
    """Whether full TensorRT has a node's op, itself or as a plugin, and TensorRT-RTX with no GPU does not."""
    if first_version(node) is None:
        return False
    reduces = node.kind == "ScatterElements" and node.attrs.get("reduction", "none") != "none"
    return reduces or node.kind in _PLUGIN_OPS or not defs.has(node.op, node.domain)


def version_text(version: Version) -> str:
    """A version as people write it."""
    return ".".join(map(str, version))
