"""The job of `compare`: judging one model against the FP32 model that it was made from."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnxq.evaluation.compare import compare_models
from onnxq.evaluation.criteria import Criteria
from onnxq.evaluation.input_checks import with_inputs
from onnxq.evaluation.pairing import require_same_inputs
from onnxq.evaluation.verdict import with_least_verdict, with_verdict
from onnxq.graph.functions import inline_local_functions
from onnxq.graph.ir import Model
from onnxq.passes.boundary import Cut
from onnxq.passes.overflow import has_half, overflowing_tensors
from onnxq.passes.prepare import runnable
from onnxq.results.comparison import Comparison
from onnxq.runtime.opening import open_samples
from onnxq.runtime.ort_backends import Runtime
from onnxq.speed.builders import Builder, profile_for
from onnxq.speed.precision_flags import quantized_flags


@dataclass(frozen=True)
class Compared:
    """A comparison with its verdict, and the files that were read for it, which no report may overwrite."""

    comparison: Comparison
    files: list[Path]


def run_compare(
    fp32: Model,
    quantized: Model,
    data: Any,
    runtime: Runtime,
    criteria: Criteria,
    *,
    builder: Builder | None,
    layers: bool,
    min_verdict: str | None,
) -> Compared:
    """Run both models on the data, and judge the second by the criteria and their gates.

    With a `builder`, the second runs as an engine.
    """
    # Take the part of each model that onnxruntime can run.
    fp32_cut = Cut.of(fp32, runtime)
    quantized_cut = Cut.of(quantized, runtime)
    fp32 = runnable(fp32_cut.front)
    quantized = runnable(quantized_cut.front)
    require_same_inputs(fp32, quantized)
    if layers:
        fp32 = inline_local_functions(fp32)
        quantized = inline_local_functions(quantized)

    # Open the samples. Looking for FP16 overflow, and for an engine's shapes, takes more passes over them.
    may_overflow = has_half(quantized)
    builds = builder is not None
    samples = open_samples(data, fp32, runtime, may_overflow or builds, criteria.label_files, builds=builds)
    mask = criteria.output_mask or samples.mask
    criteria = replace(criteria, output_mask=mask).for_samples(samples)
    example = samples.peek(1)[0]

    # Measure.
    backend = None
    if builder is not None:
        profile = profile_for(fp32, samples.batched(samples), samples.profile.declared)
        backend = builder.backend("quantized", quantized_flags(quantized, builder.version), profile)
    result = compare_models(
        fp32, quantized, samples.batched(samples), runtime, criteria, layers=layers, backend=backend
    )
    criteria.require_label_count(samples)
    if may_overflow:
        overflows = overflowing_tensors(quantized, samples.batched(samples), runtime)
        result = replace(result, overflows=list(overflows))

    # Say what the figures stand on, and give the verdict.
    result = with_inputs(result, fp32, [samples], example, runtime)
    result = replace(
        result,
        left_over_samples=samples.profile.left_over,
        notes=result.notes + fp32_cut.warnings,
        engine=None if builder is None else builder.title,
        unjudged_ops=list(dict.fromkeys(fp32_cut.ops + quantized_cut.ops)),
        unjudged_differs=not fp32_cut.has_rest_of(quantized_cut),
    )
    result = with_verdict(result, criteria.gates)
    result = with_least_verdict(result, min_verdict, criteria.gates)
    return Compared(result, files=[*fp32.files, *quantized.files, *samples.files, *criteria.label_files])
