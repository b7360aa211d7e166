"""Checking on real samples that preparing a model kept its outputs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import islice

from onnxq.errors import Error, one_line
from onnxq.evaluation.criteria import Criteria
from onnxq.evaluation.evaluator import Evaluator
from onnxq.graph.ir import FLOAT16, Model
from onnxq.options.recipe import Recipe
from onnxq.passes.plan import Plan
from onnxq.passes.prepare import prepare
from onnxq.passes.probe import Probe
from onnxq.passes.workload import watch_multiply_adds
from onnxq.results.summary import LayerSummary
from onnxq.runtime.runner import Runner
from onnxq.targets.formats.fp16 import LEFT_FOR_FP16, UNSAFE_IN_FP16

_VERIFIED_RUNS = 2
_LEAST_PREPARED_DB = 40  # reordered float arithmetic is near 100 dB, and an FP16 source near 55
_LEAST_REQUANTIZED_DB = 15  # a last digit can move a value across a rounding boundary


@dataclass(frozen=True)
class PreparedModel:
    """The user's model, and the form of it that the passes work on, which depends on the recipe."""

    source: Model
    model: Model
    recipe: Recipe
    multiply_adds: Mapping[str, float] = field(default_factory=dict)
    """Of each layer in one run. Empty where there were no samples."""

    def summaries(self, plan: Plan, finished: Model | None = None) -> list[LayerSummary]:
        """Each layer as the plan has it. Only the `finished` model shows which of those meant for FP16 became so."""
        halves = (
            {x.name for x in finished.nodes() if any(y.dtype == FLOAT16 for y in (*x.inputs, *x.outputs))}
            if finished
            else None
        )
        found = []
        for layer in plan.layers:
            reason = layer.float_reason
            if reason == LEFT_FOR_FP16:
                reason = None if halves is None or layer.name in halves else UNSAFE_IN_FP16
            name, count = None if reason else layer.format, self.multiply_adds.get(layer.name)
            found.append(LayerSummary(layer.name, layer.op, layer.weighted, name == "int8", reason, count, name))
        return found


def prepare_verified(source: Model, recipe: Recipe, evaluator: Evaluator | None) -> PreparedModel:
    """The prepared model. If that does not give the source's outputs, it is prepared again with no folding."""
    if evaluator is None:
        return PreparedModel(source, prepare(source, recipe), recipe)
    for fold in (True, False):
        model = prepare(source, recipe, fold)
        least = _LEAST_REQUANTIZED_DB if any(x.op == "QuantizeLinear" for x in model.nodes()) else _LEAST_PREPARED_DB
        probe = Probe(model)
        layers = watch_multiply_adds(probe)
        plain = replace(evaluator, criteria=Criteria(), task="", runs=list(islice(evaluator.runs, _VERIFIED_RUNS)))
        contender = plain.contender(probe.model)
        session = _open_prepared(contender.model, source, evaluator)
        results = [session.run(batch.feed, batch.label) for batch in contender.batches(plain.runs)]
        worst, sqnr_db = plain.accumulate(contender.observed(results)).worst_output_by_energy()
        runs = list(map(probe.picked, results))
        del session
        if sqnr_db >= least:
            counts = {x.name: factor * sum(float(run[x].sum()) for run in runs) for x, factor in layers.items()}
            return PreparedModel(source, model, recipe, {name: count / len(runs) for name, count in counts.items()})
    raise Error(
        f"{source.label}: preparing it changed {worst!r}: got {sqnr_db:.1f} dB, expected "
        f"{least} or more. Export it in FP32 with opset {model.opset}, which needs no conversion"
    )


def _open_prepared(model: Model, source: Model, evaluator: Evaluator) -> Runner:
    """The source has run by now, so a model that does not load is not the export's fault."""
    try:
        return evaluator.runtime.open(model, optimized=False)
    except Error as error:
        raise Error(
            f"{source.label} runs, but not the form in opset {model.opset} that onnxq made of it: "
            f"{one_line(error.__cause__ or error)}. Export it in FP32 with that opset, which needs no conversion"
        ) from error
