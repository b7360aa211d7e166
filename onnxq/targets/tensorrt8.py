"""The rules of TensorRT 8.6, where they differ from those of later versions."""

from collections.abc import Mapping
from typing import ClassVar

from onnxq.targets.formats.base import LayerFormat
from onnxq.targets.formats.int8 import Int8ForTensorRT8
from onnxq.targets.tensorrt import TensorRT


class TensorRT8(TensorRT):
    """TensorRT 8.6, which reads only FP32 scales and float weights, and chooses FP16 by a builder flag."""

    name = "tensorrt8"
    opsets = range(13, 18)
    least_written_opset = 13
    formats: ClassVar[Mapping[str, LayerFormat]] = {"int8": Int8ForTensorRT8()}
    remainders = ("fp32",)
    weight_forms = ("pair",)
    fuses_pointwise_ops = False
    trtexec_flags = ("--int8", "--fp16")
    oldest_version = (8, 6)
    newest_version = (8, 6)
    later_versions = "to 10, as 11 has no --int8 or --fp16"


TARGET = TensorRT8()
