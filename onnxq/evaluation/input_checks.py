"""Signs that the samples are not what the model will get in use. No figure measured on such samples means much."""

import numpy as np

from onnxq.data.batch import Batch
from onnxq.data.samples import Samples
from onnxq.graph.ir import Model
from onnxq.graph.layers import LAYER_OPS
from onnxq.passes.probe import Probe
from onnxq.runtime.session import Runtime

_LEAST_PIXEL_PEAK, _LARGEST_PIXEL = 32, 255
_MOST_FIRST_LAYER_RMS = 25.0  # trained networks keep it near 1, and pixels 255 times too large put it near 100
_MOST_UNKNOWN_TOKENS = 1 / 3  # SentencePiece gives a space before each, so wholly unknown texts have only half
_AFFINE = ("BatchNormalization", "Add", "Mul", "Div", "Sub")


def input_warnings(model: Model, samples: Samples, example: Batch, runtime: Runtime) -> list[str]:
    """What looks wrong with the samples that have been read."""
    profile = samples.profile
    data = samples.data
    ranges = {name: ends for name, ends in profile.ranges.items() if name not in samples.state}
    floats = [x.name for x in model.graph.inputs if x.dtype is not None and x.dtype.kind == "f"]
    if samples.unknown_tokens > _MOST_UNKNOWN_TOKENS:
        return [
            f"{samples.unknown_tokens:.0%} of the texts' tokens are unknown to the tokenizer. Give the model's own, "
            "and texts in a language that it knows"
        ]
    if ranges and all(ends == (0, 0) for ends in ranges.values()):
        return ["Every input is zero in every sample. Give real samples"]
    if ranges and all(least == most for least, most in ranges.values()):
        name, (value, _) = next(iter(ranges.items()))
        return [f"Every input holds one value throughout: {name!r} is always {value:g}. Give real samples"]
    if profile.used > 1 and len(profile.checksums) == 1:
        return [f"All {profile.used} samples are alike. Give varied ones"]
    if samples.holds_images and floats and data.preprocess is None and data.mean is None and data.std is None:
        return [
            "The photos went in as values from 0 to 1, as no --preprocess was given. Most models need --preprocess "
            "imagenet or yolo, or --mean and --std. If 0 to 1 is right, give --std 1"
        ]
    for name in floats:
        least, most = ranges.get(name, (0, 0))
        is_pixels = least >= 0 and _LEAST_PIXEL_PEAK < most <= _LARGEST_PIXEL and np.ndim(example.feed[name]) >= 3
        if is_pixels and (size := _first_layer_rms(model, name, example, runtime)) > _MOST_FIRST_LAYER_RMS:
            return [
                f"{name!r} goes up to {most:.0f}, and gives the first layer values of about {size:.0f}, where trained "
                "models have about 1. If the model takes pixels from 0 to 1, divide them by 255"
            ]
    return []


def _first_layer_rms(model: Model, input_name: str, example: Batch, runtime: Runtime) -> float:
    """The root mean square of the first layer that an input reaches, after its bias and any BatchNorm."""
    probe = Probe(model)
    reached = {probe.tensors[input_name]}
    for node in probe.model.graph.nodes:
        if not reached.isdisjoint(node.inputs) and node.kind not in ("Shape", "Size"):
            reached.update(node.outputs)
            if node.kind in LAYER_OPS:
                tensor = node.outputs[0]
                while (reader := tensor.only_reader) and reader.kind in _AFFINE:
                    tensor = reader.outputs[0]
                probe.model.graph.outputs[:] = [tensor]
                values = runtime.open(probe.model, optimized=False).run(example.feed)[tensor.name]
                return float(np.sqrt(np.square(values, dtype=np.float64).mean()))
    return 0.0
