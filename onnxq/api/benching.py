"""`onnxq.bench`."""

import math
from dataclasses import replace
from typing import Any

import onnxq.report.speed  # noqa: F401  (it makes the result print)
from onnxq.api.arguments import OpLibraries, open_model
from onnxq.errors import Error
from onnxq.evaluation.compare import require_same_inputs
from onnxq.graph.load import ModelSource
from onnxq.options.validation import is_number, require_choice
from onnxq.passes.boundary import Cut
from onnxq.passes.prepare import runnable
from onnxq.pipeline.data_split import timing_batches
from onnxq.results.speed import Speed
from onnxq.runtime.opening import open_samples
from onnxq.runtime.session import Runtime
from onnxq.speed.engines import time_engines
from onnxq.speed.stopwatch import Stopwatch
from onnxq.storage.metadata import read_metadata
from onnxq.targets import RUNTIMES

_SECONDS = 5.0


def bench(
    fp32: ModelSource,
    quantized: ModelSource,
    data: Any,
    *,
    runtime: str = "onnxruntime",
    min_speedup: float | None = None,
    provider: str | None = None,
    op_library: OpLibraries = None,
) -> Speed:
    """Time two models in turns on this machine: in onnxruntime, or as TensorRT engines, where the baseline is FP16.

    `min_speedup` is about the interval's low end. A gate that fails raises nothing: see `passed` and `failures`.
    """
    require_choice("runtime", runtime, RUNTIMES)
    if min_speedup is not None and not (is_number(min_speedup) and 0 < min_speedup < math.inf):
        raise Error(f"min_speedup: got {min_speedup!r}, expected a ratio over 0, such as 1.2")
    sessions = Runtime.named(provider, op_library)
    cuts = (
        Cut.of(open_model(fp32, "the FP32 model"), sessions),
        Cut.of(open_model(quantized, "the quantized model"), sessions),
    )
    source, other = (runnable(cut.front) for cut in cuts)
    require_same_inputs(source, other)
    samples = open_samples(data, source, sessions, True)
    batches = timing_batches(samples)
    if runtime == "trtexec":
        result = time_engines(*cuts, samples, batches, sessions)
    else:
        result = replace(Stopwatch(source, batches, sessions).speed(other, _SECONDS), warnings=cuts[0].warnings)
        is_for_tensorrt = str(read_metadata(other).get("target")).startswith("tensorrt")
        if is_for_tensorrt and "tensorrt" not in sessions.provider.lower():
            reason = "this file is for TensorRT, and its time here says nothing about an engine's"
            result = replace(
                result,
                warnings=[*result.warnings, f"{reason}. Use --runtime trtexec, or quantize with --target onnxruntime"],
            )
    result = replace(result, warnings=[*result.warnings, *samples.notes])
    if min_speedup is None or result.speedup_low >= min_speedup:
        return result
    figures = f"the speed-up is {result.speedup:.2f}x, and may be as low as {result.speedup_low:.2f}"
    return replace(result, failures=[f"{figures}, under {min_speedup:g}"])
