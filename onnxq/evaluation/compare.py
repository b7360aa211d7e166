"""Comparing two models on one stream of samples, at their outputs and after each layer."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np
import onnx

from onnxq.data.batch import Batch
from onnxq.data.samples import FEW
from onnxq.errors import Error, quoted
from onnxq.evaluation.accumulator import ErrorAccumulator
from onnxq.evaluation.contender import Contender, Observed, needs_free_run
from onnxq.evaluation.criteria import Criteria, at_real_tokens
from onnxq.evaluation.reference import Reference, ReferenceRun, sample_rows
from onnxq.evaluation.stress import StressSource
from onnxq.graph.ir import FLOAT32, Model, Node, Tensor
from onnxq.graph.layers import INTEGER_LAYERS, LAYER_OPS, QUANTIZER_OPS
from onnxq.graph.per_token import biased_result
from onnxq.graph.quantizers import count_layers
from onnxq.graph.rotation import is_rotation
from onnxq.graph.taps import can_tap
from onnxq.numerics.arrays import Array
from onnxq.numerics.signal import SignalAndNoise
from onnxq.passes.half_rounding import with_half_rounding
from onnxq.passes.probe import Probe
from onnxq.progress import bar
from onnxq.results.comparison import Comparison, LayerError
from onnxq.runtime.session import Runtime, Session
from onnxq.storage.metadata import ChannelTransform, changed_tensors, read_metadata

_ANY_LAYER = (*LAYER_OPS, *INTEGER_LAYERS)
_MOST_STEPS = 4


def compare_models(
    fp32: Model, quantized: Model, batches: Iterable[Batch], runtime: Runtime, criteria: Criteria, layers: bool
) -> Comparison:
    """The second model's error at its outputs, and with `layers` after each layer, in one pass."""
    reference, twins = Reference(fp32, criteria), paired_outputs(fp32, quantized)
    other = Probe(quantized)
    watched = _watch_layers(reference, other) if layers else {}
    differences, changes = {node: SignalAndNoise() for node in watched}, changed_tensors(quantized)
    first, seen = Session(reference.model, runtime), StressSource()

    def expected_for(batch: Batch) -> tuple[ReferenceRun, dict[Any, Any]]:
        values = reference.picked(first.run(batch.feed, batch.label))
        return reference.run_of(batch, values), values

    batches = iter(batches)
    head = [next(batches)]
    head += islice(batches, FEW // head[0].count)
    task, criteria = reference.task_for(expected_for(batch)[0] for batch in head)
    accumulator = ErrorAccumulator(reference.layout, criteria, task)
    runs_free = needs_free_run(criteria, task, reference.layout.decided)
    contender = Contender(with_half_rounding(other.model, runtime), reference.layout, runs_free, twins)
    second = Session(contender.model, runtime)

    def observe(run: ReferenceRun) -> tuple[Observed, dict[Any, Any]]:
        results = [second.run(retyped(x, quantized).feed, x.label) for x in contender.batches([run])]
        return next(contender.observed(results)), other.picked(results[0])

    observed = Observed({}, {})
    with bar("comparing", "samples") as progress:
        for batch in chain(head, batches):
            run, want = expected_for(batch)
            observed, got = observe(replace(run, batch=batch.after(observed.held)))
            accumulator.add(run, observed)
            if not criteria.state:
                seen.add(batch)
            mask = criteria.mask_of(batch)
            for node, name in watched.items():
                if want[node].shape == got[node].shape:
                    values = changes[name].undo(got[node]) if name in changes else got[node]
                    _add_samples(differences[node], want[node], values, mask, batch.count)
            del want, got  # or two batches of activations would be alive at once
            progress.update(batch.samples)
    stress = seen.stress(reference, lambda: first, criteria.output_mask)
    accumulator.add_stress(stress, (observe(run)[0] for run in (*stress.peaks, *stress.blends)))
    errors = [
        LayerError(node.name, node.op, error.sqnr_db, error.sums.cosine, error.sums.largest)
        for node, error in differences.items()
        if error.sums.count
    ]
    return with_layer_counts(replace(accumulator.result(), layers=errors), quantized)


def _add_samples(error: SignalAndNoise, want: Array, got: Array, mask: Array | None, count: int) -> None:
    for rows in sample_rows([want], count):
        own_mask = None if mask is None else mask[rows]
        error.add(at_real_tokens(want[rows], own_mask), at_real_tokens(got[rows], own_mask))


def with_layer_counts(result: Comparison, quantized: Model) -> Comparison:
    """The result with the number of the model's weighted layers in each format."""
    counts, weighted = count_layers(quantized)
    return replace(result, int8_layers=counts.get("int8", 0), weighted_layers=weighted, layer_formats=counts)


def require_same_inputs(fp32: Model, quantized: Model) -> None:
    """Refuse two models that cannot take the same feed."""
    wanted, got = ([tensor.name for tensor in model.graph.inputs] for model in (fp32, quantized))
    if set(wanted) != set(got):
        raise _differing("inputs", fp32, quantized, wanted, got)


def paired_outputs(fp32: Model, quantized: Model) -> dict[str, str]:
    """Each FP32 output's twin: by name, or by position where another tool has renamed them."""
    wanted, got = ([tensor.name for tensor in model.graph.outputs] for model in (fp32, quantized))
    if set(wanted) <= set(got):
        return {name: name for name in wanted}
    if len(wanted) != len(got):
        raise _differing("outputs", fp32, quantized, wanted, got)
    spare = (name for name in got if name not in wanted)
    return {name: name if name in got else next(spare) for name in wanted}


def _differing(what: str, fp32: Model, quantized: Model, wanted: list[str], got: list[str]) -> Error:
    return Error(f"{quantized.label}: got the {what} {quoted(got)}, expected those of {fp32.label}: {quoted(wanted)}")


def retyped(batch: Batch, model: Model) -> Batch:
    """The batch in the model's own float types, as some tools make the inputs FP16."""
    floats = [tensor for tensor in model.graph.inputs if tensor.dtype is not None and "float" in tensor.dtype.name]
    return replace(batch, feed=batch.feed | {x.name: np.asarray(batch.feed[x.name], x.dtype) for x in floats})


def _watch_layers(reference: Probe, other: Probe) -> dict[Node, str]:
    """Watch the first tensor after each layer that both models have. Returns its name in the second."""
    changes, watched = changed_tensors(other.model), {}
    is_rewritten = read_metadata(other.model).get("rewritten")
    for node in [node for node in other.nodes.values() if node.kind in _ANY_LAYER and can_tap(node.graph)]:
        if is_rotation(node):
            continue
        is_shared = is_rewritten and _origin(biased_result(node), changes) in reference.tensors
        tensor: Tensor | None = biased_result(node) if is_shared else node.outputs[0]
        for _ in range(_MOST_STEPS):
            if tensor is None:
                break
            twin = reference.tensors.get(_origin(tensor, changes))
            if twin is not None and twin.producer is not None:
                key = reference.nodes.get(node.name, node)
                _watch_float(reference, key, twin)
                _watch_float(other, key, _after_fused_relu(tensor, twin))
                watched[key] = tensor.name
                break
            tensor = reader.outputs[0] if (reader := tensor.only_reader) else None
    return watched


def _origin(tensor: Tensor, changes: dict[str, ChannelTransform]) -> str:
    return changes[tensor.name].origin if tensor.name in changes else tensor.name


def _after_fused_relu(tensor: Tensor, twin: Tensor) -> Tensor:
    """The tensor that holds a layer's values after its ReLU.

    onnxruntime's quantizer drops a ReLU, gives the layer its output's name, and lets the next pair clip.
    """
    if twin.producer and twin.producer.kind in ("Relu", "Clip") and tensor.producer and tensor.producer.op in LAYER_OPS:
        while (reader := tensor.only_reader) and reader.op in QUANTIZER_OPS:
            tensor = reader.outputs[0]
    return tensor


def _watch_float(probe: Probe, key: Node, tensor: Tensor) -> None:
    graph = probe.home(tensor.name)
    result = probe.model.variable("layer", FLOAT32)
    probe.watch(key, probe.model.add(graph, "Cast", [tensor], result, to=onnx.TensorProto.FLOAT), graph)
