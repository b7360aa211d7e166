"""Refusing a plan that does not do what the user asked for."""

from collections import Counter

from onnxq.errors import Error
from onnxq.graph.ir import Model
from onnxq.options.settings import Settings
from onnxq.passes.plan.types import Plan

_MOST_REASONS_SHOWN = 3


def require_quantized(plan: Plan, settings: Settings, label: str) -> Plan:
    """The plan, or an error that says why none of its layers is quantized. The format FP16 needs none to be."""
    if any(layer.is_quantized for layer in plan.layers) or not settings.formats[0].quantizes_weights:
        return plan
    if not plan.layers:
        raise Error(f"nothing in {label} can be quantized: it has no Conv, ConvTranspose, Gemm or MatMul")
    reasons = Counter(layer.float_reason for layer in plan.layers).most_common(_MOST_REASONS_SHOWN)
    listed = "; ".join(f"{count} layer(s): {reason}" for reason, count in reasons)
    raise Error(
        f"nothing in {label} can be quantized. {listed}. "
        "`onnxq plan` lists every layer, and --include quantizes one that is only too small"
    )


def require_effect(model: Model, settings: Settings, plan: Plan) -> None:
    """Refuse a request about one tensor that the plan could not follow."""
    _require_requested_pairs(model, settings, plan)
    _require_pairs_for_ranges(settings, plan)


def _require_requested_pairs(model: Model, settings: Settings, plan: Plan) -> None:
    tensors = model.tensors()
    by_override = [override.tensor for override in settings.overrides if override.tensor and override.quantize]
    excluded = {override.tensor for override in settings.overrides if override.quantize is False}
    for name in (*settings.quantize_tensor, *by_override):
        if name in plan.sites or name in excluded:
            continue
        # An override may name a weight, which stands for its layers and has no site.
        if name in settings.quantize_tensor or tensors[name].producer is not None:
            raise Error(
                f"tensor {name!r} cannot get a quantizer: expected a float32 activation that has none yet, and "
                "whose readers are not all excluded. For a weight, name its layer with --include"
            )


def _require_pairs_for_ranges(settings: Settings, plan: Plan) -> None:
    for override in settings.overrides:
        sets_range = override.method or override.amax or override.activation_bits
        if override.tensor and sets_range and override.quantize is None and override.tensor not in plan.sites:
            raise Error(f"{override.label} has no effect: that is no activation with a quantizer. Add quantize = true")
