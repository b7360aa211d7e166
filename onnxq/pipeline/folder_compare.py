"""The jobs of `compare` and `bench` for an encoder and a decoder."""

from dataclasses import replace

from onnxq.data.options import Data
from onnxq.evaluation.gates import Gates
from onnxq.evaluation.pairing import require_same_inputs
from onnxq.pipeline.bench import SECONDS, speed_failures, warnings_on_target
from onnxq.pipeline.compare import Compared
from onnxq.pipeline.folder_models import FolderModels, judged_together, timed_together, with_generation_verdict
from onnxq.results.speed import Speed
from onnxq.runtime.ort_backends import Runtime
from onnxq.speed.batches import timing_batches


def compare_folders(
    fp32: FolderModels, quantized: FolderModels, data: Data, runtime: Runtime, gates: Gates, min_verdict: str | None
) -> Compared:
    """Generate with both, and judge the second by its texts."""
    require_same_inputs(fp32.models[0], quantized.models[0])
    samples = fp32.encoder_samples(data, runtime)
    result = judged_together(fp32, quantized, samples, [samples], runtime)
    result = with_generation_verdict(result, gates, min_verdict, "evaluation")
    return Compared(result, files=[*fp32.files, *quantized.files, *samples.files])


def bench_folders(
    fp32: FolderModels, quantized: FolderModels, data: Data, runtime: Runtime, min_speedup: float | None
) -> Speed:
    """Time both in turns, from a sample to its whole text."""
    require_same_inputs(fp32.models[0], quantized.models[0])
    samples = fp32.encoder_samples(data, runtime)
    speed = timed_together(fp32, quantized, timing_batches(samples, fp32.models[0]), runtime, SECONDS)
    warnings = [*samples.notes, *warnings_on_target(quantized.main, runtime)]
    return replace(speed, warnings=warnings, failures=speed_failures(speed, min_speedup))
