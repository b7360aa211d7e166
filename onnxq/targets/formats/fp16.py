"""Plain FP16. A layer gets no quantizer, and is converted with the remainder, where its ranges allow."""

from typing import ClassVar

from onnxq.graph.layers import Layer
from onnxq.targets.formats.base import LayerFormat, Options

LEFT_FOR_FP16 = "its format is FP16"
UNSAFE_IN_FP16 = "FP16 is not safe for its values or its op, or would cost more Casts than it gains"


class Fp16(LayerFormat):
    """The baseline that a quantized engine has to beat."""

    name = "fp16"
    options: ClassVar[Options] = {"remainder": ("fp16",), "refine": ("none",)}

    def why_impossible(self, layer: Layer) -> str | None:
        return LEFT_FOR_FP16
