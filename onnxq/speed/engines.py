"""Building a quantized model and its FP16 baseline into TensorRT engines, timing them, and checking their outputs."""

import math
import tempfile
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from onnx import TensorProto

from onnxq.data.batch import Batch
from onnxq.data.profile import DataProfile
from onnxq.data.samples import Samples
from onnxq.errors import Error, quoted
from onnxq.evaluation.compare import paired_outputs, retyped
from onnxq.files import write_together
from onnxq.graph.ir import Model, redirect
from onnxq.graph.quantizers import quantizer_formats
from onnxq.graph.recurrent import shield_recurrent_ops
from onnxq.graph.save import model_writers
from onnxq.numerics.arrays import Array, as_array
from onnxq.numerics.metrics import ErrorSums
from onnxq.options.settings import default_settings
from onnxq.passes.boundary import Cut
from onnxq.passes.collect import collect
from onnxq.passes.half import convert_to_half
from onnxq.passes.half.safety import float_outputs, safe_nodes
from onnxq.passes.overflow import has_half
from onnxq.passes.prepare import prepare, runnable
from onnxq.results.speed import EngineOutput, Speed
from onnxq.runtime.session import Runtime, Session
from onnxq.runtime.trtexec import FIRST_WITH_INT64, FIRST_WITH_INT64_SHAPES, Trtexec
from onnxq.speed.stopwatch import FEWEST_TURNS, in_turns, speed_of
from onnxq.storage.build_profile import BuildProfile, build_profile
from onnxq.storage.metadata import read_metadata
from onnxq.targets.tensorrt_ops import Version, version_text
from onnxq.targets.trtexec import profile_flags

_FIRST_STRONGLY_TYPED, _ONLY_STRONGLY_TYPED = (10, 0), (11, 0)
_ALLOWED_LOSS_DB, _HARMLESS_DB = 3.0, 40.0


@dataclass
class _Engine:
    """A built engine, and its outputs for each batch that it has run."""

    trtexec: Trtexec
    name: str
    profile: BuildProfile
    batches: Sequence[Batch]
    uint8_outputs: Sequence[str]
    outputs: dict[int, dict[str, Array]] = field(default_factory=dict)

    def turn(self, number: int) -> float:
        index = number % len(self.batches)
        feed = self.batches[index].feed
        # An input that sets a shape is given by its values, among the shapes.
        shapes = {x: feed[x].shape for x in self.profile.shapes} | {x: feed[x].ravel() for x in self.profile.values}
        inputs = {name: values for name, values in feed.items() if name not in self.profile.values}
        milliseconds, self.outputs[index] = self.trtexec.run(self.name, shapes, inputs, self.uint8_outputs)
        return milliseconds

    def has_printed(self, output: str) -> bool:
        return all(output in values for values in self.outputs.values())


def time_engines(fp32: Cut, other: Cut, samples: Samples, batches: Sequence[Batch], runtime: Runtime) -> Speed:
    """The speed of the two engines on `batches`. All the `samples` show where the baseline must stay FP32."""
    source, quantized = runnable(fp32.front), other.source
    if names := [x.name for x in source.graph.inputs if {",", "'"} & set(x.name)]:
        raise Error(f"trtexec's flags cannot name an input with a comma or a quote in it. Rename {quoted(names)}")
    seen = DataProfile()
    for batch in batches:
        seen.note(batch)
    profile = build_profile(fp32.source, seen)
    if profile.unknown or not all(isinstance(x, np.ndarray) for x in batches[0].feed.values()):
        raise Error("TensorRT takes only tensors, and this model has other inputs. Use --runtime onnxruntime")
    with tempfile.TemporaryDirectory() as scratch:
        trtexec = Trtexec(Path(scratch))
        flags = _quantized_flags(quantized, trtexec.version)
        second = _built(trtexec, "quantized", quantized, flags, profile, batches)
        baseline, flags = half_baseline(source, samples, runtime, trtexec.version)
        first = _built(trtexec, "fp16", replace(fp32.rejoined(baseline), files=[]), flags, profile, batches)
        times = in_turns(first.turn, second.turn, max(len(batches), FEWEST_TURNS))
    # What follows a plugin has no FP32 result to be compared with.
    twins = {} if fp32.ops else paired_outputs(source, other.front)
    printed = {name: twin for name, twin in twins.items() if first.has_printed(name) and second.has_printed(twin)}
    outputs = _errors(source, runnable(other.front), printed, batches, first, second, runtime) if printed else []
    warnings = _warnings(outputs, quantized, trtexec.version)
    if unprinted := [name for name in twins if name not in printed]:
        warnings.append(
            f"trtexec printed no values for {quoted(unprinted)}, so the engines were not checked there. "
            "Where the data decides an output's shape, that takes TensorRT 10.4 or later"
        )
    speed = speed_of("trtexec", f"TensorRT {version_text(trtexec.version)}", "fp16", times, batches[0].count)
    return replace(speed, outputs=outputs, warnings=warnings)


def _quantized_flags(model: Model, version: Version) -> list[str]:
    """A file with an FP32 remainder leaves FP16 to the builder, in the versions that can choose it."""
    has_types = has_half(model) or read_metadata(model).get("target") == "tensorrt"
    has_types = has_types or any(name != "int8" for name in quantizer_formats(model))
    is_strong = version >= (_FIRST_STRONGLY_TYPED if has_types else _ONLY_STRONGLY_TYPED)
    return ["--stronglyTyped"] if is_strong else ["--int8", "--fp16"]


def half_baseline(source: Model, samples: Samples, runtime: Runtime, version: Version) -> tuple[Model, list[str]]:
    """The source with the flags that make it FP16, but for the nodes that the quantized model's remainder spares."""
    is_strong = version >= _FIRST_STRONGLY_TYPED
    model = prepare(source, default_settings("tensorrt" if is_strong else "tensorrt8"))
    magnitudes = collect(model, {}, True, samples.batched(samples), runtime).magnitudes
    if is_strong:
        convert_to_half(model, magnitudes)
        shield_recurrent_ops(model)
        return model, ["--stronglyTyped"]
    safe = safe_nodes(model, magnitudes)
    spared = [node for node in model.nodes() if node not in safe and float_outputs(node)]
    for node in spared:
        node.name = model.names.fresh("wide")  # the flags cannot hold every name
    layers = ",".join(f"{node.name}:fp32" for node in spared)
    # One type would be set on all of a layer's outputs, and TopK's indices refuse it.
    results = ",".join(f"{node.name}:{'fp32+int32' if node.kind == 'TopK' else 'fp32'}" for node in spared)
    guards = ["--precisionConstraints=obey", f"--layerPrecisions={layers}", f"--layerOutputTypes={results}"]
    return model, ["--fp16", *(guards if spared else [])]


def _built(
    trtexec: Trtexec, name: str, model: Model, flags: Sequence[str], profile: BuildProfile, batches: Sequence[Batch]
) -> _Engine:
    """A model's engine, from its own file where it has one that trtexec can feed."""
    batches = [retyped(batch, model) for batch in batches]
    if profile.values and FIRST_WITH_INT64 <= trtexec.version < FIRST_WITH_INT64_SHAPES:
        model = _with_int32_inputs(model, profile.values)
    path = model.files[0].absolute() if model.files else trtexec.folder / f"{name}.onnx"
    if not model.files:
        write_together(model_writers(model, path))
    trtexec.build(path, name, [*flags, *profile_flags(profile)])
    uint8_outputs = [tensor.name for tensor in model.graph.outputs if tensor.dtype == np.uint8]
    return _Engine(trtexec, name, profile, batches, uint8_outputs)


def _with_int32_inputs(model: Model, names: Container[str]) -> Model:
    model = replace(model.copy(), files=[])
    for tensor in model.graph.inputs:
        if tensor.name in names and tensor.dtype == np.int64:
            wide = model.variable(f"{tensor.name}_int64", tensor.dtype, tensor.shape)
            redirect(tensor, wide)
            tensor.dtype = np.dtype(np.int32)
            tensor.declared = None
            model.add(model.graph, "Cast", [tensor], wide, to=TensorProto.INT64)
    return model


def _errors(
    source: Model,
    quantized: Model,
    twins: Mapping[str, str],
    batches: Sequence[Batch],
    first: _Engine,
    second: _Engine,
    runtime: Runtime,
) -> list[EngineOutput]:
    sessions = [Session(model, runtime) for model in (source, quantized)]
    sums = {name: (ErrorSums(), ErrorSums(), ErrorSums()) for name in twins}
    for index, batch in enumerate(batches):
        wanted, simulated = sessions[0].run(batch.feed), sessions[1].run(retyped(batch, quantized).feed)
        for name, twin in twins.items():
            want = as_array(wanted[name])
            results = second.outputs[index][twin], first.outputs[index][name], as_array(simulated[twin])
            for total, got in zip(sums[name], results, strict=True):
                total.add(want, got) if got.size == want.size else total.merge(ErrorSums(noise=math.inf))
    return [EngineOutput(name, *(total.sqnr_db for total in totals)) for name, totals in sums.items()]


def _warnings(outputs: Sequence[EngineOutput], quantized: Model, version: Version) -> list[str]:
    warnings = [
        f"{x.name!r} has {x.sqnr_db:.1f} dB in the engine, and {x.simulated_sqnr_db:.1f} in onnxruntime. "
        "Do not go by onnxq's other figures for this engine, and try --remainder fp32"
        for x in outputs
        if x.sqnr_db < min(x.simulated_sqnr_db - _ALLOWED_LOSS_DB, _HARMLESS_DB)
    ]
    if "--stronglyTyped" in _quantized_flags(quantized, version) and not has_half(quantized):
        warnings.append("what is not quantized ran in FP32, as the file says. Quantize it with --remainder fp16")
    return warnings
