"""Building a quantized model and its FP16 baseline into TensorRT engines, timing them, and checking their outputs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from onnxq.data.batch import Batch
from onnxq.data.samples import Samples
from onnxq.errors import quoted
from onnxq.evaluation.contender import Observed
from onnxq.evaluation.criteria import Criteria, Outputs
from onnxq.evaluation.evaluator import Evaluator
from onnxq.evaluation.pairing import paired_outputs, retyped
from onnxq.evaluation.reference import ReferenceRun
from onnxq.graph.ir import Model
from onnxq.numerics.arrays import Array, as_array
from onnxq.passes.boundary import Cut
from onnxq.passes.half_rounding import with_half_rounding
from onnxq.passes.overflow import has_half
from onnxq.passes.prepare import runnable
from onnxq.results.speed import EngineOutput, Speed
from onnxq.runtime.gpu import TIMED_SECONDS
from onnxq.runtime.ort_backends import Runtime
from onnxq.runtime.runner import TimedRunner, run_batches
from onnxq.runtime.trtexec_backend import UNPRINTED_OUTPUT_FIX
from onnxq.speed.builders import Builder, profile_for
from onnxq.speed.precision_flags import half_baseline, quantized_flags
from onnxq.speed.turns import FEWEST_TURNS, in_turns, speed_of
from onnxq.storage.build_profile import BuildProfile
from onnxq.targets.trtexec import STRONGLY_TYPED

_ALLOWED_LOSS_DB = 3.0
_HARMLESS_DB = 40.0


class _TimedEngine:
    """An engine that takes one batch in each turn. It keeps the outputs, so that checking them needs no more runs."""

    def __init__(self, engine: TimedRunner, model: Model, batches: Sequence[Batch]) -> None:
        self._engine = engine
        self._batches = [retyped(batch, model) for batch in batches]
        self.outputs: list[Outputs] = [{} for _ in batches]
        self.includes_launches = False

    def turn(self, number: int) -> float:
        index = number % len(self._batches)
        run = self._engine.timed_run(self._batches[index].feed)
        self.outputs[index] = run.outputs
        self.includes_launches |= run.includes_launches
        return run.milliseconds

    def has_printed(self, name: str) -> bool:
        return all(name in outputs for outputs in self.outputs)


class EngineStopwatch:
    """Times models against one baseline, each built into an engine."""

    def __init__(self, baseline: Model, batches: Sequence[Batch], builder: Builder, profile: BuildProfile) -> None:
        self._batches = batches
        self._builder = builder
        self._profile = profile
        self._baseline = self._built(baseline)

    def speed(self, model: Model, seconds: float) -> Speed:
        """A model's speed, measured for about this long once it is built."""
        turns = max(int(seconds / 2 / TIMED_SECONDS), len(self._batches), FEWEST_TURNS)
        return _speed(in_turns(self._baseline.turn, self._built(model).turn, turns), self._builder, self._batches)

    def _built(self, model: Model) -> _TimedEngine:
        backend = self._builder.backend("tuned", quantized_flags(model, self._builder.version), self._profile)
        return _TimedEngine(backend.open(model), model, self._batches)


def time_engines(
    fp32: Cut, quantized: Cut, samples: Samples, batches: Sequence[Batch], runtime: Runtime, builder: Builder
) -> Speed:
    """The speed of the two engines on `batches`. All the `samples` show where the baseline must stay FP32."""
    source = runnable(fp32.front)
    profile = profile_for(fp32.source, batches, samples.profile.declared)
    flags = quantized_flags(quantized.source, builder.version)
    engine = builder.backend("quantized", flags, profile).open(quantized.source, is_unedited=True)
    quantized_engine = _TimedEngine(engine, quantized.source, batches)

    baseline, baseline_flags = half_baseline(source, samples.batched(samples), runtime, builder.version)
    baseline = replace(fp32.rejoined(baseline), files=[])  # it is no longer the source's file
    engine = builder.backend("fp16", baseline_flags, profile).open(baseline)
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
    if baseline_engine.includes_launches or quantized_engine.includes_launches:
        warnings.append("an engine could not run as a CUDA graph, so its time includes launching its kernels")
    speed = _speed(times, builder, batches)
    return replace(speed, outputs=outputs, warnings=warnings)


def _speed(times: Array, builder: Builder, batches: Sequence[Batch]) -> Speed:
    return speed_of(times, runtime=builder.runtime, device=builder.title, baseline="fp16", batch_size=batches[0].count)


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
