"""Signs that the samples are not what the model will get in use. No figure measured on such samples means much."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxq.data.batch import Batch
from onnxq.data.profile import DataProfile
from onnxq.data.samples import Samples
from onnxq.graph.ir import Model, Tensor
from onnxq.graph.layers import LAYER_OPS
from onnxq.passes.probe import Probe
from onnxq.results.comparison import Comparison
from onnxq.runtime.ort_backends import Runtime

_LEAST_PIXEL_PEAK = 32
_LARGEST_PIXEL = 255
_MOST_FIRST_LAYER_RMS = 25.0  # trained networks keep it near 1, and pixels 255 times too large put it near 100
_MOST_UNKNOWN_TOKENS = 1 / 3  # SentencePiece gives a space before each, so wholly unknown texts have only half
_AFFINE = ("BatchNormalization", "Add", "Mul", "Div", "Sub")


def with_inputs(
    result: Comparison, fp32: Model, sources: Sequence[Samples], example: Batch, runtime: Runtime
) -> Comparison:
    """The result with the range of each input, notes on how the samples were made, and what looks wrong in them."""
    profile = DataProfile()
    warnings = []
    for samples in sources:
        profile.merge(samples.profile)
        warnings += input_warnings(fp32, samples, example, runtime)
    warnings = [*dict.fromkeys(warnings), *result.warnings]
    return replace(result, notes=_notes(sources), input_ranges=profile.ranges, warnings=warnings)


def input_warnings(model: Model, samples: Samples, example: Batch, runtime: Runtime) -> list[str]:
    """What looks wrong with the samples that have been read. Only the first finding is given."""
    profile = samples.profile
    data = samples.data
    ranges = {name: ends for name, ends in profile.ranges.items() if name not in samples.state}
    floats = [tensor.name for tensor in model.graph.inputs if tensor.dtype is not None and tensor.dtype.kind == "f"]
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
    is_unscaled = all(option is None for option in (data.preprocess, data.preprocessor, data.mean, data.std))
    if samples.kind == "images" and floats and is_unscaled:
        return [
            "The photos went in as values from 0 to 1, as no --preprocess was given. Most models need --preprocess "
            "imagenet or yolo, or --mean and --std. If 0 to 1 is right, give --std 1"
        ]
    for name in floats:
        least, most = ranges.get(name, (0, 0))
        is_pixels = least >= 0 and _LEAST_PIXEL_PEAK < most <= _LARGEST_PIXEL and np.ndim(example.feed[name]) >= 3
        if not is_pixels:
            continue
        size = _first_layer_rms(model, name, example, runtime)
        if size > _MOST_FIRST_LAYER_RMS:
            return [
                f"{name!r} goes up to {most:.0f}, and gives the first layer values of about {size:.0f}, where trained "
                "models have about 1. If the model takes pixels from 0 to 1, divide them by 255"
            ]
    return []


def _notes(sources: Sequence[Samples]) -> list[str]:
    notes = list(dict.fromkeys(note for samples in sources for note in samples.notes))
    if cut := sum(samples.cut_texts for samples in sources):
        notes.append(f"{cut} text(s) were too long, and were cut. --max-tokens sets the limit")
    if sources and sources[0].state:
        first, *others = [f"{name} from {output}" for name, output in sources[0].state.items()]
        more = f" and {len(others)} more" if others else ""
        notes.append(f"State: {first}{more}. A sample is a sequence from an empty state, and each model feeds its own")
    return notes


def _first_layer_rms(model: Model, input_name: str, example: Batch, runtime: Runtime) -> float:
    """The root mean square of the first layer that an input reaches, or 0 if it reaches none."""
    probe = Probe(model)
    result = _first_layer_result(probe.model, probe.tensors[input_name])
    if result is None:
        return 0.0
    probe.model.graph.outputs[:] = [result]
    values = runtime.open(probe.model, optimized=False).run(example.feed)[result.name]
    return float(np.sqrt(np.square(values, dtype=np.float64).mean()))


def _first_layer_result(model: Model, start: Tensor) -> Tensor | None:
    """The result of the first layer that a tensor's values reach, after its bias and any BatchNorm."""
    reached = {start}
    for node in model.graph.nodes:
        if reached.isdisjoint(node.inputs) or node.kind in ("Shape", "Size"):
            continue
        reached.update(node.outputs)
        if node.kind in LAYER_OPS:
            tensor = node.outputs[0]
            while (reader := tensor.only_reader) and reader.kind in _AFFINE:
                tensor = reader.outputs[0]
            return tensor
    return None
