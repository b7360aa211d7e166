"""Making a plan, step by step."""

from collections.abc import Sequence

from onnxq.graph.embeddings import embedding_lookups, suits_int8
from onnxq.graph.ir import Model
from onnxq.graph.layers import Layer
from onnxq.numerics.scale import OperandSpec
from onnxq.options.settings import Settings
from onnxq.passes.plan.constraints import Constraints, Reasons
from onnxq.passes.plan.layers import choose_layers
from onnxq.passes.plan.mixtures import Formats, layer_formats, require_float_inputs
from onnxq.passes.plan.placement import by_tensor, place_pairs
from onnxq.passes.plan.scale_groups import scale_groups
from onnxq.passes.plan.selection import UserChoices, user_choices
from onnxq.passes.plan.types import Plan
from onnxq.targets import target_named
from onnxq.targets.formats.base import WeightOptions

_NONE: Reasons = {}


def make_plan(
    model: Model, settings: Settings, kept_float: Reasons = _NONE, unusable: Reasons = _NONE, within: Plan | None = None
) -> Plan:
    """The plan for a model under the settings and their target's rules.

    `kept_float` has a reason for each layer to leave in float, and `unusable` for each tensor that can have no scale.
    With `within`, no tensor is quantized that this earlier plan did not quantize, so its scales are enough.
    """
    target = target_named(settings.target)
    nodes = model.nodes()
    choices = user_choices(model, settings)
    excluded_tensors = {tensor.name: "excluded" for tensor, wanted in choices.tensors.items() if not wanted}
    constraints = Constraints(choices, kept_float, {**unusable, **excluded_tensors}, within)

    formats = layer_formats(nodes, choices, settings)
    planned, to_quantize = choose_layers(nodes, formats, constraints, settings)
    sites = place_pairs(nodes, to_quantize, formats, constraints, target)

    weight_only = [layer for layer in to_quantize if not formats[layer.node].quantizes_activations]
    require_float_inputs(weight_only, sites, target)
    float_inputs = [(layer.node, 0) for layer in weight_only if (layer.node, 0) not in sites]

    return Plan(
        layers=planned,
        sites=by_tensor(sites, nodes),
        groups=scale_groups(nodes, sites, to_quantize, formats, choices, settings),
        weights=_weight_specs(to_quantize, formats, choices, settings),
        embeddings=_int8_lookups(model, to_quantize, constraints) if target.quantizes_tables else [],
        excluded=frozenset(node.name for node in choices.nodes if choices.excludes(node)),
        float_inputs=by_tensor(float_inputs, nodes),
    )


def _weight_specs(
    layers: Sequence[Layer], formats: Formats, choices: UserChoices, settings: Settings
) -> dict[str, OperandSpec]:
    """The number format and granularity of each float weight, by the name of its layer."""
    specs = {}
    for layer in layers:
        if not layer.has_float_weight:
            continue
        options = WeightOptions(
            bits=choices.weight_bits.get(layer.node.name) or settings.weight_bits,
            asymmetric=settings.asymmetric,
            per_tensor=settings.per_tensor_weights,
            full_range=settings.full_range_weights,
            prefers_accuracy=settings.prefer == "accuracy",
            block_size=settings.block_size,
        )
        specs[layer.node.name] = formats[layer.node].weight_spec(layer, options)
    return specs


def _int8_lookups(model: Model, layers: Sequence[Layer], constraints: Constraints) -> list[str]:
    """The Gathers whose table is to be INT8. A table that INT8 would ruin stays float, unless the user includes it."""
    choices = constraints.choices
    lookups = [
        node
        for node in embedding_lookups(model)
        if node.name not in constraints.kept_float and not choices.excludes(node)
    ]
    if constraints.within is not None:
        return [node.name for node in lookups if node.name in constraints.within.embeddings]
    return [node.name for node in lookups if choices.includes(node) or suits_int8(node.inputs[0].values, layers)]
