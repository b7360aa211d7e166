"""Trying a finished model as users open it: in an onnxruntime session with no options.

onnxq's figures are of exact Q/DQ arithmetic. A plain session rewrites the graph, and what it then computes depends on
onnxruntime's version and on the CPU.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from onnxq.data.batch import Batch
from onnxq.errors import Error, one_line
from onnxq.evaluation.criteria import Outputs
from onnxq.evaluation.output_sums import TensorSums
from onnxq.evaluation.reference import ReferenceRun
from onnxq.graph.ir import Model
from onnxq.graph.quantizers import model_encodings
from onnxq.graph.shapes import infer_shapes
from onnxq.graph.spill import is_huge_model
from onnxq.numerics.arrays import Array, as_array
from onnxq.passes.prepare.widen import widen_half_precision
from onnxq.runtime.ort_backends import PlainBackend, Runtime
from onnxq.runtime.ort_setup import CPU, EXACT_OPTION
from onnxq.runtime.runner import Backend, run_batches
from onnxq.storage.metadata import read_metadata

_Arrays = dict[str, Array]
"""One run's outputs."""

_MOST_RUNS = 4
_MOST_KEPT_BYTES = 1 << 26
_ALLOWED_LOSS_DB = 3.0
_CHANCE_DB = 10.0  # what rounding another way may add to the noise of one value; it falls with the root of their count
_HARMLESS_DB = 60.0
_ALLOWED_WRONG_SHARE = 0.01
_ALLOWED_SIZE_SHARE = 0.1


def plain_session_warnings(finished: Model, runs: Iterable[ReferenceRun], runtime: Runtime) -> list[str]:
    """A warning with the option to set, if a plain session fails on `finished` or is clearly worse than an exact one.

    It repeats the first few of FP32's runs, in one session at a time. With none, it only loads the model.
    """
    try:
        problem = _problem(finished, list(islice(runs, _MOST_RUNS)), runtime)
    except Error:  # an exact session fails too, as with a custom op that has no library, so no option would help
        return []
    return [] if problem is None else [f"A plain onnxruntime session {problem}. {_advice(finished)}"]


def _problem(finished: Model, runs: Sequence[ReferenceRun], runtime: Runtime) -> str | None:
    """What goes wrong only in a plain session. It raises if an exact one fails."""
    batches = [run.batch for run in runs]
    plain = []
    failure = None
    try:
        plain = _as_many_as_fit(_outputs(PlainBackend(runtime), finished, batches))
    except Error as error:
        failure = one_line(error.__cause__ or error).rstrip(".")
    if failure is not None:
        list(_outputs(runtime, finished, batches[:1]))
        return f"fails on this model: {failure}"
    if not plain:
        return None
    exact = list(_outputs(runtime, _as_computed(finished, runtime), batches[: len(plain)]))
    wanted = [_as_arrays(run.outputs) for run in runs[: len(plain)]]
    loss = _systematic_loss(wanted, exact, plain)
    return None if loss is None else f"is less accurate than reported on this machine: {loss}"


def _as_computed(finished: Model, runtime: Runtime) -> Model:
    """On a CPU, an exact session of an FP16 graph holds each weight in both precisions. A huge one is widened first."""
    if runtime.provider != CPU or not is_huge_model(finished):
        return finished
    widened = finished.copy()
    infer_shapes(widened)
    widen_half_precision(widened)
    return widened


def _advice(finished: Model) -> str:
    encodings = model_encodings(finished)
    if any(encoding.has_float_levels for encoding in encodings):
        return "Its optimizer misreads FP8. Set graph_optimization_level to ORT_DISABLE_ALL on its SessionOptions"
    if encodings and all(encoding.is_weights_only for encoding in encodings):
        exact_sums = 'add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")'
        return f"MatMulNBits rounds its input to INT8. To keep that float, call {exact_sums} on its SessionOptions"
    metadata = read_metadata(finished)
    if metadata.get("full_range_weights"):
        return "This CPU's integer sums may saturate. Drop --full-range-weights, unless it is for another CPU"
    option = f'Call add_session_config_entry("{EXACT_OPTION}", "1") on its SessionOptions'
    if metadata.get("target") == "onnxruntime":
        return f"{option}, which also turns its integer kernels off"
    return f"{option}, or quantize with --target onnxruntime to deploy there"


def _outputs(backend: Backend, model: Model, batches: Iterable[Batch]) -> Iterator[_Arrays]:
    return map(_as_arrays, run_batches(backend.open(model), batches))


def _as_arrays(outputs: Outputs) -> _Arrays:
    """Copies, as an output of onnxruntime keeps all its session's working memory from being freed."""
    return {name: as_array(value).copy() for name, value in outputs.items()}


def _as_many_as_fit(runs: Iterable[_Arrays]) -> list[_Arrays]:
    """The first runs, up to the one that makes them too large to keep cheaply."""
    kept = []
    size = 0
    for outputs in runs:
        kept.append(outputs)
        size += sum(values.nbytes for values in outputs.values())
        if size > _MOST_KEPT_BYTES:
            break
    return kept


def _systematic_loss(wanted: list[_Arrays], exact: list[_Arrays], plain: list[_Arrays]) -> str | None:
    """What an output loses in at least half of the runs. In fewer, a near tie may just have gone the other way."""
    shared_names = [name for name in wanted[0] if name in plain[0]]
    for name in shared_names:
        losses = []
        for want, exact_run, plain_run in zip(wanted, exact, plain, strict=True):
            loss = _loss(want[name], exact_run[name], plain_run[name])
            if loss is not None:
                losses.append(loss)
        if 2 * len(losses) >= len(wanted):
            return f"output {name!r} has {losses[0]}"
    return None


def _loss(want: Array, exact: Array, plain: Array) -> str | None:
    """How `plain` is clearly further from `want` than `exact` is, if it is."""
    if not want.shape == exact.shape == plain.shape:
        allowed = 2 * abs(exact.size - want.size) + _ALLOWED_SIZE_SHARE * want.size
        return f"{plain.size} values instead of {exact.size}" if abs(plain.size - want.size) > allowed else None
    exact_sums = TensorSums.of_one_run(want, exact)
    plain_sums = TensorSums.of_one_run(want, plain)
    if want.dtype.kind != "f":
        exact_wrong = exact_sums.disagreements
        plain_wrong = plain_sums.disagreements
        allowed = 2 * exact_wrong + _ALLOWED_WRONG_SHARE * want.size
        return f"{plain_wrong} of {want.size} values wrong instead of {exact_wrong}" if plain_wrong > allowed else None
    exact_db = exact_sums.error.sqnr_db
    plain_db = plain_sums.error.sqnr_db
    chance_db = _CHANCE_DB / math.sqrt(want.size or 1)
    least_db = min(exact_db - _ALLOWED_LOSS_DB - chance_db, _HARMLESS_DB)
    return f"an SQNR of {plain_db:.1f} dB instead of {exact_db:.1f}" if plain_db < least_db else None
