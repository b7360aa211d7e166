"""The rules of TensorRT 8.6, where they differ from those of later versions."""

from collections.abc import Mapping
from typing import ClassVar

from onnxq.targets.formats.base import LayerFormat
from onnxq.targets.formats.int8 import Int8ForTensorRT8
from onnxq.targets.tensorrt import TensorRT


class TensorRT8(TensorRT):
    """TensorRT 8.6, which reads only FP32 scales and float weights, and chooses FP16 by a builder flag."""

    name, opsets, least_written_opset = "tensorrt8", range(13, 18), 13
    formats: ClassVar[Mapping[str, LayerFormat]] = {"int8": Int8ForTensorRT8()}
    remainders, weight_forms = ("fp32",), ("pair",)
    fuses_pointwise_ops = False
    trtexec_flags = ("--int8", "--fp16")
    versions, later_versions = ((8, 6), (8, 6)), "to 10, as 11 has no --int8 or --fp16"


TARGET = TensorRT8()
