"""How each quantized format is encoded in a file: the level types and the fused ops that are its own.

An encoding is the same for every target, and scale tables need it too, so it lies below both. Each layer format in
`targets/formats/` names its encoding, and adds the rules of one target.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from onnxq.errors import Error
from onnxq.graph.layers import INTEGER_LAYERS
from onnxq.numerics.float8_format import E4M3


@dataclass(frozen=True)
class Encoding:
    """What marks a quantizer or a fused op as belonging to one format."""

    name: str
    level_types: tuple[str, ...]
    """numpy's names for the types that its Q nodes make and its DQ nodes read. TensorRT takes only the first."""
    needs_blocks: bool = False
    """Whether a quantizer must have a scale for each block to belong to it."""
    fused_ops: tuple[str, ...] = ()
    """The ops that are a whole quantized layer, with no Q or DQ node."""
    is_weights_only: bool = False
    """Whether a layer runs in it with only its weight quantized."""
    first_opset: int = 0
    """The first ONNX opset that has it, or 0 if every opset with Q/DQ does."""
    largest_level: int = 128
    """The largest magnitude of a level of its first type."""

    def owns(self, level_type: str, has_blocks: bool) -> bool:
        """Whether a quantizer with these levels can belong to it."""
        return level_type in self.level_types and (has_blocks or not self.needs_blocks)

    @property
    def has_float_levels(self) -> bool:
        """Whether its levels are floating-point numbers. onnxruntime's optimizer treats those as integers."""
        return self.level_types[0].startswith("float")

    @property
    def is_supported(self) -> bool:
        """Whether it is one of onnxq's formats. A model in any other can still be checked, compared and stripped."""
        return self in ENCODINGS


INT4_ENCODING = Encoding(
    name="int4",
    level_types=("int4", "uint4"),
    needs_blocks=True,
    fused_ops=("MatMulNBits",),
    is_weights_only=True,
    first_opset=21,
    largest_level=8,
)
FP8_ENCODING = Encoding(
    name="fp8",
    level_types=(E4M3.dtype, "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
    first_opset=E4M3.opset,
    largest_level=E4M3.high,
)
INT8_ENCODING = Encoding(
    name="int8",
    # An INT8 layer's bias may be int32, and its weight is stored as int4 if it has 4 bits or fewer.
    level_types=("int8", "uint8", "int32", "int4", "uint4"),
    fused_ops=INTEGER_LAYERS,
)
ENCODINGS = (INT4_ENCODING, FP8_ENCODING, INT8_ENCODING)
"""A quantizer belongs to the first of these that owns it."""


def encoding_of(level_type: str, *, has_blocks: bool) -> Encoding:
    """The encoding of a quantizer. A type that no format owns, such as int16, gets an unsupported one of its name."""
    for encoding in ENCODINGS:
        if encoding.owns(level_type, has_blocks):
            return encoding
    return Encoding(name=level_type, level_types=(level_type,))


def require_supported(encodings: Iterable[Encoding], label: str, fix: str) -> None:
    """Refuse a model or a table, which messages call `label`, that has quantizers of no supported format."""
    for encoding in encodings:
        if not encoding.is_supported:
            supported = ", ".join(sorted(known.name.upper() for known in ENCODINGS))
            raise Error(f"{label}: got {encoding.name} quantizers, expected one of the formats {supported}. {fix}")
