"""Building a quantized model and its FP16 baseline into TensorRT engines, timing them, and checking their outputs."""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from onnxq.data.batch import Batch
from onnxq.data.profile import DataProfile
from onnxq.data.samples import Samples
from onnxq.errors import Error, quoted
from onnxq.evaluation.compare import paired_outputs, retyped
from onnxq.evaluation.speed import FEWEST_TURNS, in_turns, speed_of
from onnxq.files import write_together
from onnxq.formats.build_profile import BuildProfile, build_profile
from onnxq.formats.metadata import read_metadata
from onnxq.graph.ir import Model
from onnxq.graph.quantizers import quantizer_formats
from onnxq.graph.recurrent import shield_recurrent_ops
from onnxq.graph.save import model_writers
from onnxq.numerics.arrays import Array, as_array
from onnxq.numerics.metrics import ErrorSums
from onnxq.passes.collect import collect
from onnxq.passes.half import convert_to_half
from onnxq.passes.half.safety import float_outputs, safe_nodes
from onnxq.passes.overflow import has_half
from onnxq.passes.prepare import prepare, runnable
from onnxq.pipeline.boundary import Cut
from onnxq.recipe import Recipe, with_defaults
from onnxq.results.speed import EngineOutput, Speed
from onnxq.runtime.session import Runtime, Session
from onnxq.runtime.trtexec import Trtexec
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
    outputs: dict[int, dict[str, Array]] = field(default_factory=dict)

    def turn(self, number: int) -> float:
        index = number % len(self.batches)
        feed = self.batches[index].feed
        # An input that sets a shape is given by its values, among the shapes.
        shapes = {x: feed[x].shape for x in self.profile.shapes} | {x: feed[x].ravel() for x in self.profile.values}
        inputs = {name: values for name, values in feed.items() if name not in self.profile.values}
        milliseconds, self.outputs[index] = self.trtexec.run(self.name, shapes, inputs)
        return milliseconds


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
        folder = Path(scratch)
        trtexec = Trtexec(folder)
        flags = _quantized_flags(quantized, trtexec.version)
        path = quantized.files[0].absolute() if quantized.files else _saved(quantized, folder / "quantized.onnx")
        trtexec.build(path, "quantized", [*flags, *profile_flags(profile)])
        baseline, flags = half_baseline(source, samples, runtime, trtexec.version)
        trtexec.build(_saved(fp32.rejoined(baseline), folder / "fp16.onnx"), "fp16", [*flags, *profile_flags(profile)])
        first = _Engine(trtexec, "fp16", profile, [retyped(batch, fp32.source) for batch in batches])
        second = _Engine(trtexec, "quantized", profile, [retyped(batch, quantized) for batch in batches])
        times = in_turns(first.turn, second.turn, max(len(batches), FEWEST_TURNS))
    # What follows a plugin has no FP32 result to be compared with.
    outputs = [] if fp32.ops else _errors(source, runnable(other.front), batches, first, second, runtime)
    speed = speed_of("trtexec", f"TensorRT {version_text(trtexec.version)}", "fp16", times, batches[0].count)
    return replace(speed, outputs=outputs, warnings=_warnings(outputs, quantized, trtexec.version))


def _quantized_flags(model: Model, version: Version) -> list[str]:
    """A file with an FP32 remainder leaves FP16 to the builder, in the versions that can choose it."""
    has_types = has_half(model) or read_metadata(model).get("target") == "tensorrt"
    has_types = has_types or any(name != "int8" for name in quantizer_formats(model))
    is_strong = version >= (_FIRST_STRONGLY_TYPED if has_types else _ONLY_STRONGLY_TYPED)
    return ["--stronglyTyped"] if is_strong else ["--int8", "--fp16"]


def half_baseline(source: Model, samples: Samples, runtime: Runtime, version: Version) -> tuple[Model, list[str]]:
    """The source with the flags that make it FP16, but for the nodes that the quantized model's remainder spares."""
    is_strong = version >= _FIRST_STRONGLY_TYPED
    model = prepare(source, with_defaults(Recipe(target="tensorrt" if is_strong else "tensorrt8")))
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
    guards = ["--precisionConstraints=obey", f"--layerPrecisions={layers}", f"--layerOutputTypes={layers}"]
    return model, ["--fp16", *(guards if spared else [])]


def _saved(model: Model, path: Path) -> Path:
    write_together(model_writers(model, path))
    return path


def _errors(
    source: Model, quantized: Model, batches: Sequence[Batch], first: _Engine, second: _Engine, runtime: Runtime
) -> list[EngineOutput]:
    twins, sessions = paired_outputs(source, quantized), [Session(model, runtime) for model in (source, quantized)]
    sums = {name: (ErrorSums(), ErrorSums(), ErrorSums()) for name in twins}
    for index, batch in enumerate(batches):
        wanted, simulated = sessions[0].run(batch.feed), sessions[1].run(retyped(batch, quantized).feed)
        for name, twin in twins.items():
            want = as_array(wanted[name])
            results = second.outputs[index].get(twin), first.outputs[index].get(name), as_array(simulated[twin])
            for total, got in zip(sums[name], results, strict=True):
                if got is None:
                    raise Error(f"trtexec wrote no values for the output {name!r}. Check the engine by hand")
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
