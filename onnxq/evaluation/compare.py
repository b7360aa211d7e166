"""Comparing two models on one stream of samples, at their outputs and after each layer.

Unlike an `Evaluator`, it keeps none of FP32's outputs: the two models take each batch in turn.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, islice

from onnxq.data.batch import Batch
from onnxq.data.samples import FEW
from onnxq.errors import Error
from onnxq.evaluation.accumulator import ErrorAccumulator
from onnxq.evaluation.contender import needs_free_run
from onnxq.evaluation.criteria import Criteria
from onnxq.evaluation.layer_watch import LayerWatch
from onnxq.evaluation.observer import Observer, contender_on
from onnxq.evaluation.pairing import paired_outputs
from onnxq.evaluation.reference import Reference
from onnxq.evaluation.stress import StressSource
from onnxq.graph.ir import Model
from onnxq.graph.quantizers import count_layers
from onnxq.passes.probe import Probe
from onnxq.progress import bar
from onnxq.results.comparison import Comparison
from onnxq.runtime.ort_backends import Runtime
from onnxq.runtime.runner import Backend


def compare_models(
    fp32: Model,
    quantized: Model,
    batches: Iterable[Batch],
    runtime: Runtime,
    criteria: Criteria,
    *,
    layers: bool,
    backend: Backend | None = None,
) -> Comparison:
    """The second model's error at its outputs, and with `layers` after each layer, in one pass.

    `runtime` runs the FP32 model. The second runs on `backend`, or by default on `runtime` too.
    """
    backend = backend or runtime
    if layers and not backend.is_simulation:
        raise Error("--layers reads tensors inside the model, which only onnxq's own simulation can give. Drop it")
    reference = Reference(fp32, criteria)
    twins = paired_outputs(fp32, quantized)
    probe = Probe(quantized)
    watch = LayerWatch(reference, probe)
    if layers:
        watch.tap_layers()
    fp32_runner = runtime.open(reference.model)

    # The first few samples show the task, which decides what is summed.
    batches = iter(batches)
    head = [next(batches)]
    head += islice(batches, FEW // head[0].count)
    task, criteria = reference.task_for(reference.run_on(fp32_runner, batch) for batch in head)
    errors = ErrorAccumulator(reference.layout, criteria, task)
    runs_free = needs_free_run(criteria, task, reference.layout.decided)
    contender = contender_on(backend, probe.model, reference.layout, runs_free=runs_free, twins=twins)
    observer = Observer(contender, backend)

    stress_source = StressSource()
    with bar("comparing", "samples") as progress:
        for batch in chain(head, batches):
            want = reference.picked(fp32_runner.run(batch.feed, batch.label))
            expected = reference.run_of(batch, want)
            observed, got = observer.observe_with_taps(expected)
            errors.add(expected, observed)
            if not criteria.state:
                stress_source.add(batch)
            watch.add(want, probe.picked(got), criteria.mask_of(batch), batch.count)
            del want, got  # or two batches of activations would be alive at once
            progress.update(batch.samples)

    stress = stress_source.stress(reference, lambda: fp32_runner, criteria.output_mask)
    errors.add_stress(stress, observer.observe(stress.runs))
    return with_layer_counts(replace(errors.result(), layers=watch.result()), quantized)


def with_layer_counts(result: Comparison, *quantized: Model) -> Comparison:
    """The result with the number of these models' weighted layers in each format."""
    counts: Counter[str] = Counter()
    weighted = 0
    for model in quantized:
        own_counts, own_weighted = count_layers(model)
        counts.update(own_counts)
        weighted += own_weighted
    return replace(result, int8_layers=counts["int8"], weighted_layers=weighted, layer_formats=dict(counts))
