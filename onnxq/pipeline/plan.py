"""The whole job of `plan`: what `quantize` would do with data, found without any."""

from onnxq.errors import quoted
from onnxq.graph.ir import Model
from onnxq.options.job import Job
from onnxq.options.recipe import Recipe
from onnxq.options.resolve import resolve
from onnxq.passes.boundary import Cut
from onnxq.passes.plan import Plan
from onnxq.passes.plan.selection import user_choices
from onnxq.pipeline.planning import prepare_and_plan
from onnxq.pipeline.summary import layer_summaries
from onnxq.results.summary import PlanResult, QuantizerSummary
from onnxq.runtime.ort_backends import Runtime
from onnxq.runtime.support import unsupported_ops
from onnxq.targets import target_named


def describe_plan(source: Model, recipe: Recipe) -> PlanResult:
    """The layers and quantizers that the recipe would give."""
    options = resolve(recipe, Job(command="plan", source=source, has_data=True))
    planning = prepare_and_plan(Cut(source, source), options, split=None)
    planned = planning.planned
    settings = planned.settings
    plan = planned.keeping_float(user_choices(planned.model, settings).reverted).plan
    warnings = list(planning.warnings)
    if ops := unsupported_ops(source, Runtime()):
        warnings.append(
            f"onnxruntime cannot run {quoted(ops)}, so with samples the layers after it stay float. "
            "Give --op-library to quantize those too"
        )
    layers = layer_summaries(plan, multiply_adds={})
    hardware = target_named(settings.target).hardware_for(layer.format for layer in layers)
    return PlanResult(settings.target, layers, _quantizers(plan), warnings, settings.format, hardware)


def _quantizers(plan: Plan) -> list[QuantizerSummary]:
    quantizers = []
    for group in plan.groups:
        method = "amax" if group.amax else group.method
        for name in group.tensors:
            readers = list(dict.fromkeys(site.node for site in plan.sites[name]))
            others = [other for other in group.tensors if other != name]
            quantizers.append(QuantizerSummary(name, readers, others, method, group.spec.format.bits, group.amax))
    return quantizers
