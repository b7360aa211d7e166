"""What TensorRT's INT8 and FP8 share: pairs on both operands, and layers too small to gain from them."""

from onnxq.graph.attention import Attention, attention_of
from onnxq.graph.ir import Constant, Node, upstream_of
from onnxq.graph.layers import CONVOLUTIONS, RESHAPES, Layer, inner_axis
from onnxq.graph.linear import channel_counts
from onnxq.targets.formats.base import LayerFormat

NARROWEST = 16
TOO_NARROW = f"K or N is under {NARROWEST}"
_DEPTHWISE_MULTIPLE = 8


class TensorCoreFormat(LayerFormat):
    """A format in which TensorRT multiplies two quantized operands."""

    quantizes_weights = True
    quantizes_activations = True

    def why_unfused(self, attention: Attention, may_be_dynamic: bool = False) -> str | None:
        """Why an attention would lose its fused kernel in this format. Unfused, it is slower than in FP16.

        With `may_be_dynamic`, a size that the graph does not fix is taken to suit the kernel.
        """
        raise NotImplementedError

    def why_slow(self, layer: Layer) -> str | None:
        if _reads_padded_outer_tensor(layer):
            return "TensorRT-RTX fails on a Q in a branch after a mirroring Pad and a reshape"
        if layer.node.op in CONVOLUTIONS:
            return _slow_convolution(layer)
        attention = attention_of(layer.node)
        if attention is None:
            return _slow_product(layer)
        has_constant_query = isinstance(attention.scores.inputs[0], Constant)
        return "attention whose query is a constant" if has_constant_query else self.why_unfused(attention)

    def entry_sites(self, layer: Layer) -> list[tuple[Node, int]]:
        """The layer's inputs, or that of a Pad before it: a pair between Pad and Conv keeps them from fusing."""
        sites = super().entry_sites(layer)
        pad = layer.data.producer
        if not sites or layer.node.op != "Conv" or pad is None or pad.kind != "Pad":
            return sites
        fill = pad.constant(2)
        pads_zeros = pad.input(2) is None or (fill is not None and not fill.any())
        fuses = pads_zeros and layer.data.only_reader is layer.node and not isinstance(pad.inputs[0], Constant)
        return [(pad, 0), *sites[1:]] if fuses else sites


def _reads_padded_outer_tensor(layer: Layer) -> bool:
    """Whether a layer in a body reads a tensor from outside it, through a mirroring Pad and then a reshape."""
    graph = layer.node.graph
    if graph.owner is None:
        return False
    padded = upstream_of(layer.data, (*RESHAPES, "Transpose"))
    pad = padded.producer
    if padded is layer.data or pad is None or pad.kind != "Pad" or pad.graph is not graph:
        return False
    maker = pad.inputs[0].producer
    comes_from_outside = maker is None or maker.graph is not graph
    return comes_from_outside and pad.attrs.get("mode", "constant") != "constant"


def _slow_convolution(layer: Layer) -> str | None:
    inputs, outputs = channel_counts(layer)
    is_depthwise = layer.groups > 1 and layer.groups == inputs
    if is_depthwise:
        is_aligned = inputs % _DEPTHWISE_MULTIPLE == 0
        return None if is_aligned else f"depthwise, with channels no multiple of {_DEPTHWISE_MULTIPLE}"
    return f"under {NARROWEST} input and output channels" if max(inputs, outputs) < NARROWEST else None


def _slow_product(layer: Layer) -> str | None:
    # The weight's outer axis is N wherever the weight stands, and the other operand holds the rows.
    matrix_index = 1 if layer.weight_index is None else layer.weight_index
    rows_index = 1 - matrix_index
    matrix = layer.node.inputs[matrix_index]
    rows = layer.node.inputs[rows_index]
    width = 1 if matrix.rank == 1 else matrix.dim(layer.outer_axis(matrix_index))
    sizes = (layer.depth, width)
    if any(size is not None and size < NARROWEST for size in sizes):
        return TOO_NARROW
    if None in sizes:
        return "a product of two activations whose sizes the graph does not fix"
    if rows.rank:
        summed_axis = inner_axis(layer.node, rows_index) % rows.rank
        if all(rows.dim(axis) == 1 for axis in range(rows.rank) if axis != summed_axis):
            return "a matrix-vector product"
    return None
