"""What a layer format must tell the passes. Each target lists the formats that it runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from onnxq.graph.encodings import Encoding
from onnxq.graph.ir import Model, Node, Tensor
from onnxq.graph.layers import Layer
from onnxq.graph.quantizers import dequantizer_of
from onnxq.numerics.bounds import UNBOUNDED, Bounds
from onnxq.numerics.scale import OperandSpec

Sites = dict[tuple[Node, int], None]
"""Node inputs that are read through a Q/DQ pair, as a set that keeps its order."""
Allowed = Callable[[Node, int], bool]
"""Whether a node's input may get a pair."""
Options = Mapping[str, Sequence[object] | None]


@dataclass(frozen=True)
class WeightOptions:
    """What a recipe asks of one layer's weight. Each format reads those that apply to it."""

    bits: int = 8
    asymmetric: bool = False
    per_tensor: bool = False
    full_range: bool = False
    prefers_accuracy: bool = False
    block_size: int = 64


class LayerFormat:
    """How a target runs layers in one format. The defaults here are those of a format that quantizes nothing."""

    name: str
    encoding: Encoding | None = None
    """The quantizers and fused ops that are its own, under the same name. None if it has none."""
    options: ClassVar[Options] = {}
    """The recipe's options that apply to it, beyond those of every format. Each has its choices, or None for any."""
    quantizes_weights = False
    quantizes_activations = False
    has_per_token_scales = False
    shortest_attention = 0
    """The fewest keys for which attention stays fused."""
    splits_attention = False
    """Whether refinement quantizes a model's least harmful attentions, where all of them would cost too much."""
    least_gpu = 0
    """The compute capability that TensorRT needs for it, such as 89."""
    gpus = ""
    """The GPUs that have `least_gpu`, as messages name them."""

    @property
    def least_opset(self) -> int:
        """The oldest opset that a model in this format can have."""
        return 0 if self.encoding is None else self.encoding.first_opset

    def activation_spec(self, bits: int, asymmetric: bool) -> OperandSpec:
        """The number format and granularity of an activation."""
        raise NotImplementedError

    def weight_spec(self, layer: Layer, options: WeightOptions) -> OperandSpec:
        """The number format and granularity of a layer's weight."""
        raise NotImplementedError

    def weight_axis(self, layer: Layer, rank: int) -> int | None:
        """The axis along which a weight of this rank may have a scale per channel. None means one scale in all."""
        return layer.output_axis(rank)

    def why_impossible(self, layer: Layer) -> str | None:
        """Why a layer cannot be in this format, even if the user asks for it."""
        return None

    def why_slow(self, layer: Layer) -> str | None:
        """Why a layer would gain nothing in this format, or None if it would gain."""
        return None

    def fused_with(self, layer: Layer) -> tuple[list[Node], str]:
        """The layers that must all be in this format for this one to gain, and the reason to give where one is not."""
        return [], ""

    def entry_sites(self, layer: Layer) -> list[tuple[Node, int]]:
        """Where the pairs go that quantize a layer's input activations."""
        if not self.quantizes_activations:
            return []
        return [(layer.node, index) for index in unquantized_operands(layer)]

    def quantized_output(self, layer: Layer) -> Tensor | None:
        """The output that must also get a pair for the layer to run in this format, if any."""
        return None

    def bounds_of(self, tensor: Tensor) -> Bounds:
        """What the method `auto` may assume of an activation's range."""
        return UNBOUNDED

    def sites(self, nodes: Sequence[Node], layers: Sequence[Layer], allowed: Allowed) -> Sites:
        """Where all the activations' pairs go, if `layers` are to be in this format."""
        return {site: None for layer in layers for site in self.entry_sites(layer)}

    def keep_fused(self, model: Model) -> None:
        """Edit a finished model in place, where the target would otherwise miss this format's kernel."""


def unquantized_operands(layer: Layer) -> list[int]:
    """The indices of a layer's activations that the source does not quantize already."""
    return [index for index in layer.data_indices if dequantizer_of(layer.node.inputs[index]) is None]


def sites_reading(tensor: Tensor) -> list[tuple[Node, int]]:
    """Each node input that reads a tensor's values, as the node and the input's index."""
    sites = []
    for reader in tensor.readers:
        sites += [(reader, index) for index, operand in enumerate(reader.inputs) if operand is tensor]
    return sites
