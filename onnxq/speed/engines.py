"""Building a quantized model and its FP16 baseline into TensorRT engines, timing them, and checking their outputs."""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from onnxq.data.batch import Batch
from onnxq.data.profile import DataProfile
from onnxq.data.samples import Samples
from onnxq.errors import Error, quoted
from onnxq.evaluation.contender import Observed
from onnxq.evaluation.criteria import Criteria, Outputs
from onnxq.evaluation.evaluator import Evaluator
from onnxq.evaluation.pairing import paired_outputs, retyped
from onnxq.evaluation.reference import ReferenceRun
from onnxq.graph.ir import Model
from onnxq.numerics.arrays import as_array
from onnxq.passes.boundary import Cut
from onnxq.passes.half_rounding import with_half_rounding
from onnxq.passes.overflow import has_half
from onnxq.passes.prepare import runnable
from onnxq.results.speed import EngineOutput, Speed
from onnxq.runtime.ort_backends import Runtime
from onnxq.runtime.runner import run_batches
from onnxq.runtime.trtexec import Trtexec
from onnxq.runtime.trtexec_backend import UNPRINTED_OUTPUT_FIX, Engine, TrtexecBackend
from onnxq.speed.precision_flags import STRONGLY_TYPED, half_baseline, quantized_flags
from onnxq.speed.turns import FEWEST_TURNS, in_turns, speed_of
from onnxq.storage.build_profile import BuildProfile, build_profile
from onnxq.targets.tensorrt_ops import version_text

_ALLOWED_LOSS_DB = 3.0
_HARMLESS_DB = 40.0


class _TimedEngine:
    """An engine that takes one batch in each turn. It keeps the outputs, so that checking them needs no more runs."""

    def __init__(self, engine: Engine, model: Model, batches: Sequence[Batch]) -> None:
        self._engine = engine
        self._batches = [retyped(batch, model) for batch in batches]
        self.outputs: list[Outputs] = [{} for _ in batches]

    def turn(self, number: int) -> float:
        index = number % len(self._batches)
        run = self._engine.timed_run(self._batches[index].feed)
        self.outputs[index] = run.outputs
        return run.milliseconds

    def has_printed(self, name: str) -> bool:
        return all(name in outputs for outputs in self.outputs)


def time_engines(fp32: Cut, quantized: Cut, samples: Samples, batches: Sequence[Batch], runtime: Runtime) -> Speed:
    """The speed of the two engines on `batches`. All the `samples` show where the baseline must stay FP32."""
    source = runnable(fp32.front)
    _require_plain_input_names(source)
    profile = _profile_for(fp32.source, batches)
    with tempfile.TemporaryDirectory() as folder:
        trtexec = Trtexec(Path(folder))
        flags = quantized_flags(quantized.source, trtexec.version)
        engine = TrtexecBackend(trtexec, "quantized", flags, profile).open(quantized.source, is_unedited=True)
        quantized_engine = _TimedEngine(engine, quantized.source, batches)

        baseline, baseline_flags = half_baseline(source, samples, runtime, trtexec.version)
        baseline = replace(fp32.rejoined(baseline), files=[])  # it is no longer the source's file
        engine = TrtexecBackend(trtexec, "fp16", baseline_flags, profile).open(baseline)
        baseline_engine = _TimedEngine(engine, baseline, batches)

        times = in_turns(baseline_engine.turn, quantized_engine.turn, max(len(batches), FEWEST_TURNS))

    # What follows a plugin has no FP32 result to be compared with.
    twins = {} if fp32.ops else paired_outputs(source, quantized.front)
    printed = {
        name: twin
        for name, twin in twins.items()
        if baseline_engine.has_printed(name) and quantized_engine.has_printed(twin)
    }
    outputs = []
    if printed:
        evaluator = Evaluator.of(source, batches, runtime, Criteria(judged_outputs=list(printed)), "evaluation")
        outputs = _errors(evaluator, printed, runnable(quantized.front), quantized_engine, baseline_engine)

    warnings = _accuracy_warnings(outputs)
    if STRONGLY_TYPED in flags and not has_half(quantized.source):
        warnings.append("what is not quantized ran in FP32, as the file says. Quantize it with --remainder fp16")
    if unprinted := [name for name in twins if name not in printed]:
        warnings.append(
            f"trtexec printed no values for {quoted(unprinted)}, so the engines were not checked there. "
            f"{UNPRINTED_OUTPUT_FIX}"
        )
    device = f"TensorRT {version_text(trtexec.version)}"
    speed = speed_of(times, runtime="trtexec", device=device, baseline="fp16", batch_size=batches[0].count)
    return replace(speed, outputs=outputs, warnings=warnings)


def _require_plain_input_names(model: Model) -> None:
    if names := [tensor.name for tensor in model.graph.inputs if "," in tensor.name or "'" in tensor.name]:
        raise Error(f"trtexec's flags cannot name an input with a comma or a quote in it. Rename {quoted(names)}")


def _profile_for(model: Model, batches: Sequence[Batch]) -> BuildProfile:
    """The range of shapes that covers the batches."""
    seen = DataProfile()
    for batch in batches:
        seen.note(batch)
    profile = build_profile(model, seen)
    if profile.unknown or not all(isinstance(values, np.ndarray) for values in batches[0].feed.values()):
        raise Error("TensorRT takes only tensors, and this model has other inputs. Use --runtime onnxruntime")
    return profile


def _errors(
    evaluator: Evaluator, twins: Mapping[str, str], quantized: Model, engine: _TimedEngine, baseline: _TimedEngine
) -> list[EngineOutput]:
    """Each output's SQNR in both engines, and for the quantized model in onnxruntime."""
    batches = (retyped(batch, quantized) for batch in evaluator.batches())
    # FP16 is rounded as on a GPU. FP32's discrete choices are not followed, as the engine cannot follow them either.
    simulation = evaluator.runtime.open(with_half_rounding(quantized, evaluator.runtime))
    simulated_db = _sqnrs_db(evaluator, run_batches(simulation, batches), twins)
    engine_db = _sqnrs_db(evaluator, engine.outputs, twins)
    baseline_db = _sqnrs_db(evaluator, baseline.outputs, {name: name for name in twins})
    return [EngineOutput(name, engine_db[name], baseline_db[name], simulated_db[name]) for name in twins]


def _sqnrs_db(evaluator: Evaluator, results: Iterable[Outputs], twins: Mapping[str, str]) -> dict[str, float]:
    """The SQNR of each FP32 output's twin, from a model's results for the evaluator's runs."""

    def as_observed(run: ReferenceRun, result: Outputs) -> Observed:
        outputs = {}
        for name, twin in twins.items():
            want = as_array(run.outputs[name])
            got = as_array(result[twin])
            # TensorRT may give an output other axes of length 1.
            outputs[name] = got.reshape(want.shape) if got.size == want.size else got
        return Observed(held=outputs, free=outputs)

    observed = map(as_observed, evaluator.runs, results)
    return {output.name: output.sqnr_db for output in evaluator.accumulate(observed).result().outputs}


def _accuracy_warnings(outputs: Sequence[EngineOutput]) -> list[str]:
    return [
        f"{output.name!r} has {output.sqnr_db:.1f} dB in the engine, and {output.simulated_sqnr_db:.1f} in "
        "onnxruntime. Do not go by onnxq's other figures for this engine, and try --remainder fp32"
        for output in outputs
        if output.sqnr_db < min(output.simulated_sqnr_db - _ALLOWED_LOSS_DB, _HARMLESS_DB)
    ]
