"""Trying a finished model as users open it: in an onnxruntime session with no options.

onnxq's figures are of exact Q/DQ arithmetic. A plain session rewrites the graph, and what it then computes depends on
onnxruntime's version and on the CPU.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from onnxq.data.batch import Batch
from onnxq.errors import Error, one_line
from onnxq.graph.ir import Model
from onnxq.graph.quantizers import quantizer_formats
from onnxq.numerics.arrays import Array, as_array
from onnxq.numerics.signal import SignalAndNoise
from onnxq.passes.prepare import runnable
from onnxq.runtime.session import EXACT_OPTION, Runtime, Session
from onnxq.storage.metadata import read_metadata

Outputs = dict[str, Array]
_MOST_RUNS, _MOST_KEPT_BYTES = 4, 1 << 26
_ALLOWED_LOSS_DB = 3.0
_CHANCE_DB = 10.0  # what rounding another way may add to the noise of one value; it falls with the root of their count
_HARMLESS_DB = 60.0
_ALLOWED_WRONG_SHARE, _ALLOWED_SIZE_SHARE = 0.01, 0.1


def plain_session_warnings(source: Model, finished: Model, batches: Sequence[Batch], runtime: Runtime) -> list[str]:
    """A warning with the option to set, if a plain session fails on `finished` or is clearly worse than an exact one.

    It runs the first few batches, in one session at a time. With none, it only loads the model.
    """
    plain, failure = [], None
    try:
        plain = _first_outputs(Session(finished, runtime, exact=False), batches[:_MOST_RUNS])
        batches = batches[: len(plain)]
        if not batches:
            return []
    except Error as error:
        batches, failure = batches[:1], one_line(error.__cause__ or error)
    try:
        exact = _outputs(finished, batches, runtime)
        if failure is not None:
            return [f"A plain onnxruntime session fails on this model: {failure.rstrip('.')}. {_advice(finished)}"]
        # The source is the largest of the models, and is not needed where the two sessions agree.
        if _systematic_loss(exact, exact, plain) is None:
            return []
        loss = _systematic_loss(_outputs(runnable(source), batches, runtime), exact, plain)
    except Error:  # as with a custom op that has no library: the option would not help
        return []
    if loss is None:
        return []
    return [f"A plain onnxruntime session is less accurate than reported on this machine: {loss}. {_advice(finished)}"]


def _advice(finished: Model) -> str:
    option = f'Call add_session_config_entry("{EXACT_OPTION}", "1") on its SessionOptions'
    if "fp8" in (formats := quantizer_formats(finished)):
        return "Its optimizer misreads FP8. Set graph_optimization_level to ORT_DISABLE_ALL on its SessionOptions"
    if formats == ["int4"]:
        exact_sums = 'add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")'
        return f"MatMulNBits rounds its input to INT8. To keep that float, call {exact_sums} on its SessionOptions"
    if read_metadata(finished).get("full_range_weights"):
        return "This CPU's integer sums may saturate. Drop --full-range-weights, unless it is for another CPU"
    if read_metadata(finished).get("target") == "onnxruntime":
        return f"{option}, which also turns its integer kernels off"
    return f"{option}, or quantize with --target onnxruntime to deploy there"


def _first_outputs(session: Session, batches: Iterable[Batch]) -> list[Outputs]:
    """The outputs of as many batches as are cheap to keep."""
    runs, size = [], 0
    for batch in batches:
        runs.append(_run(session, batch))
        size += sum(values.nbytes for values in runs[-1].values())
        if size > _MOST_KEPT_BYTES:
            break
    return runs


def _outputs(model: Model, batches: Iterable[Batch], runtime: Runtime) -> list[Outputs]:
    session = Session(model, runtime)
    return [_run(session, batch) for batch in batches]


def _run(session: Session, batch: Batch) -> Outputs:
    return {name: as_array(value) for name, value in session.run(batch.feed, batch.label).items()}


def _systematic_loss(wanted: list[Outputs], exact: list[Outputs], plain: list[Outputs]) -> str | None:
    """What an output loses in at least half of the runs. In fewer, a near tie may just have gone the other way."""
    for name in (name for name in wanted[0] if name in plain[0]):
        runs = zip(wanted, exact, plain, strict=True)
        losses = [loss for run in runs if (loss := _loss(*(outputs[name] for outputs in run))) is not None]
        if 2 * len(losses) >= len(wanted):
            return f"output {name!r} has {losses[0]}"
    return None


def _loss(want: Array, exact: Array, plain: Array) -> str | None:
    """How `plain` is clearly further from `want` than `exact` is, if it is."""
    if not want.shape == exact.shape == plain.shape:
        is_worse = abs(plain.size - want.size) > 2 * abs(exact.size - want.size) + _ALLOWED_SIZE_SHARE * want.size
        return f"{plain.size} values instead of {exact.size}" if is_worse else None
    if want.dtype.kind != "f":
        exact_wrong, plain_wrong = (int(np.count_nonzero(got != want)) for got in (exact, plain))
        is_worse = plain_wrong > 2 * exact_wrong + _ALLOWED_WRONG_SHARE * want.size
        return f"{plain_wrong} of {want.size} values wrong instead of {exact_wrong}" if is_worse else None
    exact_db, plain_db = _sqnr_db(want, exact), _sqnr_db(want, plain)
    least_db = min(exact_db - _ALLOWED_LOSS_DB - _CHANCE_DB / math.sqrt(want.size or 1), _HARMLESS_DB)
    return f"an SQNR of {plain_db:.1f} dB instead of {exact_db:.1f}" if plain_db < least_db else None


def _sqnr_db(want: Array, got: Array) -> float:
    error = SignalAndNoise()
    error.add(want, got)
    return error.sqnr_db
