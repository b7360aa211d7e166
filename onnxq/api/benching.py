"""`onnxq.bench`."""

import math
from typing import Any

import onnxq.report  # noqa: F401  (it makes the result print)
from onnxq.api.arguments import OpLibraries, open_model
from onnxq.api.folders import open_pair, refuse_for_two_models
from onnxq.errors import Error
from onnxq.graph.load import ModelSource
from onnxq.options.validation import is_number, require_choice
from onnxq.pipeline.bench import run_bench
from onnxq.pipeline.folder_compare import bench_folders
from onnxq.results.speed import Speed
from onnxq.runtime.ort_backends import Runtime
from onnxq.speed import RUNTIMES
from onnxq.speed.builders import open_builder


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
    exact_runtime = Runtime.named(provider, op_library)
    with open_builder(runtime) as builder:
        source, other = open_pair(fp32, quantized)
        if source is not None:
            data = source.data_of(data)
        if source is not None and other is not None and source.encoder is not None:
            refuse_for_two_models({f"--runtime {runtime}": builder})
            return bench_folders(source, other, data, exact_runtime, min_speedup)

        fp32_model = open_model(fp32, "the FP32 model") if source is None else source.main
        quantized_model = open_model(quantized, "the quantized model") if other is None else other.main
        return run_bench(fp32_model, quantized_model, data, exact_runtime, builder=builder, min_speedup=min_speedup)
