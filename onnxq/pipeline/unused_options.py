"""Finding the options that would do nothing. Each gets a warning and leaves the recipe, so that no file records it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from onnxq.errors import Error, quoted
from onnxq.graph.ir import Model, Node
from onnxq.graph.layers import QUANTIZER_OPS
from onnxq.options.override import Override
from onnxq.options.recipe import Recipe, formats_in, is_given, is_named
from onnxq.passes.candidate import PlannedModel
from onnxq.passes.plan.selection import user_choices
from onnxq.passes.prepare import prepare
from onnxq.pipeline.calibration import plan_model
from onnxq.pipeline.format_options import flag_for
from onnxq.pipeline.saved_scales import plan_from_table, table_settings
from onnxq.storage.build_profile import batch_axes
from onnxq.storage.metadata import read_metadata
from onnxq.storage.table import PER_TOKEN, Table
from onnxq.targets import target_named

_METHOD_OF = {"percentile": "percentile", "kl_variant": "kl", "global_scale": "global"}
_RANGE_OPTIONS = ("method", *_METHOD_OF)
_WEIGHT_OPTIONS = ("weight_bits", "per_tensor_weights", "weight_scale", "full_range_weights", "block_size")
_SCALE_OPTIONS = (*_RANGE_OPTIONS, "activation_bits", "asymmetric", *_WEIGHT_OPTIONS)
_STAGE_OPTIONS = ("refine", "remainder", "weights")
_SCALE_SETTINGS = ("format", "method", "amax", "activation_bits", "weight_bits")
_AS_OVERRIDE: dict[str, tuple[str, bool]] = {
    "include": ("nodes", True),
    "exclude": ("nodes", False),
    "exclude_op": ("op", False),
    "quantize_tensor": ("tensor", True),
}
_OWN_SCALES = "the model's own Q/DQ nodes are kept as they are. Run `onnxq strip` first to quantize it anew"
_REFRESH = "the table's weight scales are frozen. Add --refresh-weight-scales to choose them again"
_RECALIBRATE = "the table's activation scales are frozen. Calibrate with --data and no --scales to choose them again"
_REWRITTEN = (
    "the table smooths or centres that tensor, or divides its rows, which changes its range. "
    "Use a table made with --refine none"
)


def without_unused(
    asked: Recipe, settled: Recipe, source: Model | None, table: Table | None
) -> tuple[Recipe, list[str]]:
    """The settled recipe without what would do nothing, and a warning for each such thing that was asked for.

    An option that leaves takes the value that is really in effect: the table's, or else the default.
    """
    usual = Recipe() if table is None else table_settings(table)
    reasons: dict[str, str] = {}
    warnings: list[str] = []
    methods = {settled.method, *(x.method for x in settled.overrides)}
    if source is not None and _needs_plan(asked, usual, source, table):
        # This option decides what is folded, and a table fits only the form that it was made for.
        folding = settled if table is None else replace(settled, per_tensor_weights=usual.per_tensor_weights)
        model = prepare(source, folding)
        planned = plan_model(model, settled) if table is None else plan_from_table(model, settled, table)
        effects = _Effects(planned, table, _is_quantized(source))
        settled, warnings = _without_unused_entries(asked, settled, usual, effects)
        reasons, methods = dict(effects.unused_options(asked)), {*effects.methods}
    if table is None or reasons:
        reasons = dict(_without_their_method(methods)) | reasons
    idle = {"refine": "none", "remainder": "fp32", "weights": target_named(settled.target).weight_forms[0]}
    values: dict[str, Any] = {option: idle.get(option, getattr(usual, option)) for option in reasons}
    unused = [option for option in reasons if option in idle or _asks(asked, option, usual, table)]
    warnings[:0] = [warning_for(asked, option, reasons[option]) for option in unused]
    settled = replace(settled, **values)
    if table is not None and settled.all_tensors and is_named(asked, "method") and settled.method != usual.method:
        warnings.append(f"--method {settled.method} applies only to the rows that --all-tensors adds: {_RECALIBRATE}")
    return settled, warnings + _percentile_under_refinement(asked, settled, methods, table)


def without_unused_refinements(
    asked: Recipe, settled: Recipe, table: Table | None, has_stats: bool
) -> tuple[Recipe, list[str]]:
    """`without_unused` for the options that steer only a refinement which may rewrite the model."""
    if settled.static_scales and table is not None and any(one.kind == PER_TOKEN for one in table.rewrites):
        raise Error(
            f"got --static-scales, and {table.label} has per-token scales. Calibrate with --data and no --scales"
        )
    reasons: dict[str, str] = {}
    if settled.refine == "none":
        reasons = dict.fromkeys(("static_scales", "max_float"), "it is about refinement, and there is none")
    elif table is not None or has_stats:
        options = ("static_scales", "max_float", *(["refine"] if settled.refine == "best" else []))
        reasons = dict.fromkeys(options, "saved scales or statistics leave refinement only the weights and biases")
    elif not any(one.has_per_token_scales for one in formats_in(settled)):
        reasons = {"static_scales": f"the target {settled.target} never gets per-token scales"}
    usual: dict[str, Any] = {"static_scales": False, "max_float": Recipe.max_float, "refine": "full"}
    wished = [x for x in reasons if getattr(asked, x) and (is_named(asked, x) or getattr(asked, x) != usual[x])]
    warnings = [warning_for(asked, option, reasons[option]) for option in wished]
    is_searched = settled.refine != "none" and not any(x.quantizes_activations for x in formats_in(settled))
    if is_searched and is_named(asked, "weight_scale"):
        reason = "refinement searches for the blocks' ranges, and uses it only if that fails. Add --refine none"
        warnings.append(f"--weight-scale {asked.weight_scale} most likely does nothing: {reason}")
    return replace(settled, **{option: usual[option] for option in reasons}), warnings


def without_other_targets(asked: Recipe, settled: Recipe, source: Model) -> tuple[Recipe, list[str]]:
    """`without_unused` for the options that only some targets or models have a use for."""
    target, reasons = target_named(settled.target), {}
    if settled.full_range_weights and target.is_tensorrt:
        reasons["full_range_weights"] = f"the target {target.name} always gets the full range"
    if settled.max_batch and not target.is_tensorrt:
        reasons["max_batch"] = f"it is for TensorRT's build, and the target is {target.name}"
    elif settled.max_batch and not batch_axes(source):
        reasons["max_batch"] = "no input has a dynamic axis 0. Export the model with a dynamic batch"
    warnings = [warning_for(asked, option, why) for option, why in reasons.items() if getattr(asked, option)]
    return replace(settled, **{option: getattr(Recipe, option) for option in reasons}), warnings


def warning_for(recipe: Recipe, option: str, reason: str) -> str:
    """The warning that an option does nothing, with the option as it is typed."""
    value = getattr(recipe, option)
    if option == "set_aside" or value is False:  # neither has a flag
        return f"{option} = {str(value).lower()} does nothing: {reason}"
    return f"{flag_for(option)}{'' if value is True else f' {value}'} does nothing: {reason}"


class _Effects:
    """What a plan leaves for options to decide: the scales that neither a table nor the model has frozen."""

    def __init__(self, planned: PlannedModel, table: Table | None, is_quantized: bool) -> None:
        self._planned, self._has_table, self._is_quantized = planned, table is not None, is_quantized
        plan, frozen, recipe = planned.plan, planned.frozen, planned.settings
        groups = [group for group in plan.groups if frozen.activations.keys().isdisjoint(group.tensors)]
        self._free_tensors = {name for group in groups for name in group.tensors}
        self._free_weights = plan.weights.keys() - frozen.weights.keys()
        self._quantized = {layer.name for layer in plan.layers if layer.is_quantized}
        self.methods = {group.method for group in groups if group.amax is None}
        """Those that choose a range."""
        self._adds_rows = recipe.all_tensors and not (table is not None and table.recipe.get("all_tensors"))
        self.methods |= {recipe.method} if self._adds_rows else set()

    def unused_options(self, asked: Recipe) -> Iterator[tuple[str, str]]:
        """Each option that has nothing to decide, with the reason."""
        plan, recipe = self._planned.plan, self._planned.settings
        if not self._has_table and not self._is_quantized:
            if recipe.method not in self.methods and plan.groups:
                yield "method", "overrides choose every activation's range"
            return
        ranges, weights = (_RECALIBRATE, _REFRESH) if self._has_table else (_OWN_SCALES, _OWN_SCALES)
        has_activations = bool(self._free_tensors) or self._adds_rows
        for options, reason, is_used in (
            (_RANGE_OPTIONS, ranges, self.methods),
            (["activation_bits"], ranges, has_activations),
            (["asymmetric"], ranges, has_activations or self._free_weights),
            (_WEIGHT_OPTIONS, weights, self._free_weights),
        ):
            yield from ((option, reason) for option in options if not is_used)
        if is_named(asked, "refine") and asked.refine != "none" and not (plan.weights or self._free_tensors):
            yield "refine", _OWN_SCALES
        if not (plan.sites or plan.weights) and read_metadata(self._planned.model).get("target") == recipe.target:
            reason = "onnxq has already finished this model for that target. Quantize its source again"
            yield from ((option, reason) for option in ("remainder", "weights") if is_named(asked, option))

    def unused_settings(self, override: Override) -> Iterator[tuple[str, str]]:
        """Each setting of an override that has nothing to decide, with the reason."""
        nodes, tensors = self._reach(override)
        if override.quantize is not None and (reason := self._why_not_placed(override, nodes, tensors)):
            yield "quantize", reason
        if override.format and not any(x.name in nodes and not x.given for x in self._planned.plan.layers):
            yield "format", _OWN_SCALES if self._quantized & nodes else "it matches no layer"
        if override.weight_bits and self._free_weights.isdisjoint(nodes):
            if not self._planned.plan.weights.keys().isdisjoint(nodes):
                yield "weight_bits", _REFRESH
            else:
                is_kept = self._is_quantized and not self._quantized.isdisjoint(nodes)
                yield "weight_bits", _OWN_SCALES if is_kept else "it matches no quantized layer with a weight"
        if self._free_tensors.isdisjoint(tensors):
            for key in ("method", "amax", "activation_bits"):
                if getattr(override, key) is not None:
                    yield key, self._why_no_range(override, key, nodes, tensors)

    def frozen_in_reach(self, override: Override) -> list[str]:
        """The source's tensors that an override is about, but whose scales stay frozen."""
        by_name = self._planned.model.tensors()
        return [by_name[name].origin or name for name in self._reach(override)[1] if name not in self._free_tensors]

    def _reach(self, override: Override) -> tuple[set[str], list[str]]:
        """The nodes that an override names, and the activations with a quantizer that it is about."""
        subject = {key: getattr(override, key) for key in ("nodes", "op", "tensor")}
        choices = user_choices(self._planned.model, Recipe(overrides=[Override(**subject, quantize=True)]))
        readers = {x.name for x in choices.ranges[0][0] if isinstance(x, Node)}
        sites = self._planned.plan.sites.items()
        tensors = [name for name, reads in sites if name == override.tensor or any(x.node in readers for x in reads)]
        return {node.name for node in choices.nodes}, tensors

    def _why_not_placed(self, override: Override, nodes: set[str], tensors: list[str]) -> str | None:
        wanted = override.quantize
        # With no table, the summary gives the reason for each float layer, and a tensor with no pair is an error.
        if wanted and self._has_table and not tensors and self._quantized.isdisjoint(nodes):
            return "the table has no scale for it, or leaves it in float. Calibrate with --data and no --scales"
        kept, plan = nodes & self._quantized, self._planned.plan
        if wanted or not self._is_quantized:
            return None
        if not nodes and (tensor := self._planned.model.tensors().get(override.tensor or "")) is not None:
            return _OWN_SCALES if all(node.op in QUANTIZER_OPS for node in tensor.readers) else None
        return _OWN_SCALES if kept and (kept == nodes or not (plan.sites or plan.weights)) else None

    def _why_no_range(self, override: Override, key: str, nodes: set[str], tensors: list[str]) -> str:
        by_name = self._planned.model.tensors()
        origins = {tensor.origin for tensor in by_name.values()}
        if key == "amax" and (override.tensor in origins or any(by_name[name].origin for name in tensors)):
            return _REWRITTEN
        if tensors and self._has_table:
            return _RECALIBRATE
        if self._is_quantized and (tensors or not self._quantized.isdisjoint(nodes)):
            return _OWN_SCALES
        return "it matches no activation that gets a quantizer. `onnxq plan` lists those that do"


def _needs_plan(asked: Recipe, usual: Recipe, source: Model, table: Table | None) -> bool:
    """Whether anything was asked that only a plan can show the effect of. That costs preparing the model twice."""
    overrides = _new_overrides(asked, usual)
    if any(getattr(override, key) is not None for override in overrides for key in _SCALE_SETTINGS):
        return True
    if table is None and not _is_quantized(source):
        return False
    places = overrides or any(set(getattr(asked, option)) - set(getattr(usual, option)) for option in _AS_OVERRIDE)
    stages = table is None and any(is_named(asked, option) for option in _STAGE_OPTIONS)
    return bool(places or stages) or any(_asks(asked, option, usual, table) for option in _SCALE_OPTIONS)


def _asks(asked: Recipe, option: str, usual: Recipe, table: Table | None) -> bool:
    """Whether the user expects something of an option. A default that is only listed, or a table's own, is no wish."""
    if is_given(asked, option) and getattr(asked, option) != getattr(usual, option):
        return True
    return option in _RANGE_OPTIONS and is_named(asked, option) and (table is None or option not in table.recipe)


def _new_overrides(asked: Recipe, usual: Recipe) -> list[Override]:
    return [x for x in asked.overrides if not x.after_calibration and x not in usual.overrides]


def _without_unused_entries(
    asked: Recipe, settled: Recipe, usual: Recipe, effects: _Effects
) -> tuple[Recipe, list[str]]:
    """The recipe without the names and the overrides' settings that do nothing, and a warning for each."""
    warnings: list[str] = []
    kept: dict[str, Any] = {option: [] for option in (*_AS_OVERRIDE, "overrides")}
    for option, (subject, wanted) in _AS_OVERRIDE.items():
        for name in getattr(settled, option):
            entry: dict[str, Any] = {subject: name, "quantize": wanted}
            unused = {} if name in getattr(usual, option) else dict(effects.unused_settings(Override(**entry)))
            warnings += [f"{flag_for(option)} {name!r} does nothing: {reason}" for reason in unused.values()]
            kept[option] += [] if unused else [name]
    new = set(_new_overrides(asked, usual))
    for override in settled.overrides:
        unused = dict(effects.unused_settings(override)) if override in new else {}
        warnings += [f"{key} in {override.label} does nothing: {reason}" for key, reason in unused.items()]
        has_range = override in new and override.amax and "amax" not in unused and is_named(asked, "overrides")
        if has_range and (frozen := effects.frozen_in_reach(override)):
            warnings.append(f"amax in {override.label} does nothing for {quoted(frozen, 3)}, whose scales are frozen")
        if any(getattr(override, key) is not None for key in ("quantize", *_SCALE_SETTINGS) if key not in unused):
            kept["overrides"].append(replace(override, **dict.fromkeys(unused)))
    return replace(settled, **kept), warnings


def _without_their_method(methods: set[str | None]) -> Iterator[tuple[str, str]]:
    for option, method in _METHOD_OF.items():
        if method not in methods and not (method == "percentile" and "auto" in methods):  # auto starts from it
            yield option, f"no activation's range comes from that method. Add --method {method}"


def _percentile_under_refinement(
    asked: Recipe, settled: Recipe, methods: set[str | None], table: Table | None
) -> list[str]:
    """Refinement under `auto` searches for the ranges. It falls back on the percentile, which so stays recorded."""
    searches = table is None and settled.refine != "none" and "auto" in methods and "percentile" not in methods
    if not (searches and is_named(asked, "percentile")):
        return []
    reason = "refinement searches for the ranges, and uses it only if that fails. Add --method percentile"
    return [f"--percentile {asked.percentile} most likely does nothing: {reason}"]


def _is_quantized(source: Model) -> bool:
    return any(node.op in QUANTIZER_OPS for node in source.nodes())
