"""Preparing a model, and checking on real samples that this kept its outputs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import islice

from onnxq.errors import Error, one_line
from onnxq.evaluation.criteria import Criteria
from onnxq.evaluation.evaluator import Evaluator
from onnxq.graph.ir import Model
from onnxq.options.settings import Settings
from onnxq.passes.prepare import prepare
from onnxq.passes.probe import Probe
from onnxq.passes.workload import watch_multiply_adds
from onnxq.runtime.runner import Runner

_VERIFIED_RUNS = 2
_LEAST_PREPARED_DB = 40  # reordered float arithmetic is near 100 dB, and an FP16 source near 55
_LEAST_REQUANTIZED_DB = 15  # a last digit can move a value across a rounding boundary


@dataclass(frozen=True)
class PreparedModel:
    """The user's model, and the form of it that the passes work on, which depends on the settings."""

    source: Model
    model: Model
    settings: Settings
    multiply_adds: Mapping[str, float] = field(default_factory=dict)
    """Of each layer in one run. Empty where there were no samples."""


@dataclass(frozen=True)
class _TrialRun:
    """What a prepared model gave on a few samples."""

    worst_output: str
    sqnr_db: float
    multiply_adds: dict[str, float]


def prepare_verified(source: Model, settings: Settings, evaluator: Evaluator | None) -> PreparedModel:
    """The prepared model. If that does not give the source's outputs, it is prepared again with no folding."""
    if evaluator is None:
        return PreparedModel(source, prepare(source, settings), settings)
    for fold in (True, False):
        model = prepare(source, settings, fold)
        has_quantizers = any(node.op == "QuantizeLinear" for node in model.nodes())
        least_db = _LEAST_REQUANTIZED_DB if has_quantizers else _LEAST_PREPARED_DB
        trial = _trial_run(model, source, evaluator)
        if trial.sqnr_db >= least_db:
            return PreparedModel(source, model, settings, trial.multiply_adds)
    raise Error(
        f"{source.label}: preparing it changed {trial.worst_output!r}: got {trial.sqnr_db:.1f} dB, expected "
        f"{least_db} or more. Export it in FP32 with opset {model.opset}, which needs no conversion"
    )


def _trial_run(model: Model, source: Model, evaluator: Evaluator) -> _TrialRun:
    """Compare a prepared model with the source. The same runs count each layer's multiply-adds."""
    probe = Probe(model)
    factors = watch_multiply_adds(probe)
    runs = list(islice(evaluator.runs, _VERIFIED_RUNS))
    evaluator = replace(evaluator, criteria=Criteria(), task="", runs=runs)
    contender = evaluator.contender(probe.model)
    runner = _open_prepared(contender.model, source, evaluator)
    results = [runner.run(batch.feed, batch.label) for batch in contender.batches(runs)]
    worst_output, sqnr_db = evaluator.accumulate(contender.observed(results)).worst_output_by_energy()
    watched = [probe.picked(result) for result in results]
    multiply_adds = {}
    for node, factor in factors.items():
        total = factor * sum(float(values[node].sum()) for values in watched)
        multiply_adds[node.name] = total / len(watched)
    return _TrialRun(worst_output, sqnr_db, multiply_adds)


def _open_prepared(model: Model, source: Model, evaluator: Evaluator) -> Runner:
    """The source has run by now, so a model that does not load is not the export's fault."""
    try:
        return evaluator.runtime.open(model, optimized=False)
    except Error as error:
        raise Error(
            f"{source.label} runs, but not the form in opset {model.opset} that onnxq made of it: "
            f"{one_line(error.__cause__ or error)}. Export it in FP32 with that opset, which needs no conversion"
        ) from error
