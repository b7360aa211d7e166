"""Resolving the user's recipe into the settings of one job. The user wins over a table, and that over the defaults."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from onnxq.errors import Error, quoted
from onnxq.graph.ir import Model
from onnxq.graph.layers import INTEGER_LAYERS, layers_of
from onnxq.graph.quantizers import model_encodings
from onnxq.options.applicability import AFTER_PLANNING, BEFORE_PLANNING, UNREAD_BY_SENSITIVITY, Rule
from onnxq.options.format_options import flag_for, has_fp16_layers, require_applicable
from onnxq.options.job import Job, OpenScales
from onnxq.options.recipe import Recipe, given_options, requested_options
from onnxq.options.recorded import ADDED_TO, is_symmetric, recorded_refinement
from onnxq.options.settings import Settings, require_runnable
from onnxq.storage.metadata import read_metadata
from onnxq.storage.table import PER_TOKEN, Table
from onnxq.targets import target_named
from onnxq.targets.formats import spelled

_INTEGER_OPS = (*INTEGER_LAYERS, "DynamicQuantizeMatMul", "MatMulIntegerToFloat", "MatMulNBits", "QAttention")


@dataclass(frozen=True)
class Resolved:
    """A job's settings, with a warning for each option of the recipe that does nothing."""

    recipe: Recipe
    job: Job
    settings: Settings
    warnings: tuple[str, ...] = ()
    reported: frozenset[str] = frozenset()
    """The options that a rule has already held for. The first reason is enough."""

    def after_planning(self, scales: OpenScales) -> "Resolved":
        """Without the options that the plan leaves nothing to decide."""
        return _apply(AFTER_PLANNING, self, scales)


def resolve(recipe: Recipe, job: Job) -> Resolved:
    """The settings for a job, or an error if the recipe asks for what the job cannot do."""
    options = given_options(recipe)
    if job.table is not None:
        _require_fitting(job.table, job.recorded, options)
        recorded = dict(job.recorded)
        if recipe.refresh_weight_scales and "weight_bits" not in job.table.recipe:
            recorded.pop("weight_bits", None)  # it was inferred from rows that are now replaced, maybe from just one
        options = _with_recorded(options, recorded)
    elif recipe.refresh_weight_scales and job.command == "quantize":
        raise Error(
            "--refresh-weight-scales is about a table's scales, and got no table. Drop it, or apply a table with "
            "`onnxq quantize --scales`"
        )
    settings = Settings(**options)
    if job.command != "plan":
        _require_float_layers(job.source, settings)
    settings = _with_format_of_source(settings, job, recipe)
    require_applicable(recipe, settings, unread=UNREAD_BY_SENSITIVITY if job.command == "sensitivity" else ())
    settings = replace(settings, **_defaults_for(job, settings, recipe))
    resolved = _apply(BEFORE_PLANNING, Resolved(recipe, job, settings, _lost_refinement(recipe, job)))
    _require_samples(job, resolved.settings, recipe)
    return resolved


def _require_fitting(table: Table, recorded: dict[str, Any], given: dict[str, Any]) -> None:
    """Refuse a target, a format or static scales that the table's scales are not for."""
    recalibrate = "calibrate again with --data and no --scales"
    target = given.get("target")
    made_for = recorded.get("target", target)
    if target is not None and target != made_for and target_named(target).needs_symmetric_scales:
        for row in table.rows:
            if row.consumers and row.dtype != "int32" and not is_symmetric(row):
                raise Error(
                    f"{table.label} was made for the target {made_for!r}: {row.name!r} is not symmetric {row.format}, "
                    f"which the target {target!r} needs. Use --target {made_for}, or {recalibrate}"
                )
    if given.get("format", recorded["format"]) != recorded["format"]:
        raise Error(
            f"got --format {given['format']}, and {table.label} is for {recorded['format']}. "
            f"Drop --format, or {recalibrate}"
        )
    if given.get("static_scales") and any(rewrite.kind == PER_TOKEN for rewrite in table.rewrites):
        raise Error(
            f"got --static-scales, and {table.label} has per-token scales. Calibrate with --data and no --scales"
        )


def _with_recorded(given: dict[str, Any], recorded: dict[str, Any]) -> dict[str, Any]:
    """The user's options, with the table's for those that were not given. The user's lists add to the table's."""
    options = recorded | given
    options["format"] = recorded["format"]
    for option in ADDED_TO:
        added = given.get(option, ())
        options[option] = (*(entry for entry in recorded.get(option, ()) if entry not in added), *added)
    return options


def _with_format_of_source(settings: Settings, job: Job, recipe: Recipe) -> Settings:
    """The settings with the format of the source's own quantizers, if it has any."""
    own = [encoding.name for encoding in model_encodings(job.source) if encoding.is_supported]
    for name in own:
        require_runnable(settings.target, name)
    if not own or settings.format in own:
        return settings
    if recipe.format is not None or settings.format != Settings.format:
        raise Error(
            f"got --format {settings.format}, and {job.source.label} is already quantized in {spelled(own)}. "
            "Drop --format, or run `onnxq strip` first"
        )
    written_as = read_metadata(job.source).get("format")
    return replace(settings, format=written_as if written_as in own else own[0])


def _defaults_for(job: Job, settings: Settings, recipe: Recipe) -> dict[str, Any]:
    """The values of the options whose default depends on the job."""
    requested = requested_options(recipe)
    method = settings.method
    is_refined = recipe.refine != "none" and (job.has_data or recipe.refine is not None)
    if method == "auto" and "percentile" in requested and job.table is None and not is_refined:
        method = "percentile"  # without refinement, auto would be mse, which has no use for a percentile
    refine = recipe.refine or _default_refinement(job, method)
    if not any(layer_format.quantizes_weights for layer_format in settings.formats):
        refine = "none"
    max_float = settings.max_float
    if (job.has_budget or job.command == "sensitivity") and refine != "none" and recipe.max_float is None:
        max_float = 0.0  # a budget alone decides what stays in float, and a ranking needs every layer quantized
    weights = recipe.weights
    if weights is None and any(layer_format.name == "int8" for layer_format in settings.formats):
        weights = target_named(settings.target).weight_forms[0]
    return {
        "method": method,
        "refine": refine,
        "max_float": max_float,
        "remainder": recipe.remainder or _default_remainder(job, settings),
        "weights": weights,
    }


def _default_refinement(job: Job, method: str) -> str:
    if not job.has_data:
        return "none"
    if job.table is not None:  # no table holds bias corrections or rounded weights, so they are redone
        return recorded_refinement(job.table)
    return "full" if method == "auto" else "none"


def _default_remainder(job: Job, settings: Settings) -> str:
    """The target's own, but FP32 where the scales are given, or no samples show where FP16 would overflow."""
    if job.command == "sensitivity":
        return "fp32"
    has_given_scales = job.table is not None or job.source_is_quantized
    is_measured = job.has_data or job.has_stats
    if has_fp16_layers(settings) or (is_measured and not has_given_scales):
        return target_named(settings.target).remainders[0]
    return "fp32"


def _require_float_layers(source: Model, settings: Settings) -> None:
    """Refuse a model of integer ops, unless the target runs those and it has float layers left."""
    ops = dict.fromkeys(node.op for node in source.nodes() if node.op in _INTEGER_OPS)
    if not ops:
        return
    has_float_layers = any(layer.weight_index is not None for layer in layers_of(source))
    if target_named(settings.target).is_tensorrt or not has_float_layers:
        raise Error(
            f"{source.label} is already quantized: it has {quoted(ops)}, which are integer ops and no Q/DQ pairs. "
            "Give the FP32 model that it was made from"
        )


def _require_samples(job: Job, settings: Settings, recipe: Recipe) -> None:
    """Refuse settings that take samples, in a job that has none."""
    if settings.remainder == "fp16" and not job.has_data and not job.has_stats:
        option = "the format fp16" if has_fp16_layers(settings) else "--remainder fp16"
        raise Error(f"{option} needs samples, to show where FP16 would overflow. Give --data or --stats")
    if settings.refine != "none" and not job.has_data:
        raise Error(f"--refine {recipe.refine} needs samples. Give --data, or use --refine none")


def _lost_refinement(recipe: Recipe, job: Job) -> tuple[str, ...]:
    """A warning where a table was made with refinement, and there are no samples to redo that with."""
    if job.table is None or job.has_data or recipe.refine is not None:
        return ()
    refinement = recorded_refinement(job.table)
    if refinement == "none":
        return ()
    steps = "bias correction" if refinement == "fast" else "bias correction and compensated rounding"
    return (
        f"with no samples, the {steps} of the run that made {job.table.label} could not be redone, so this file may "
        "be less accurate than that run's. Add --data, or --refine none to go without",
    )


def _apply(rules: Sequence[Rule], resolved: Resolved, *facts: OpenScales) -> Resolved:
    """Drop each option that was given or inherited, and that one of the rules holds for."""
    job = resolved.job
    chosen = given_options(resolved.recipe).keys() | job.recorded.keys()
    for rule in rules:
        options = [option for option in rule.options if option in chosen and option not in resolved.reported]
        if options and rule.holds(job, resolved.settings, *facts):
            for option in options:
                resolved = _without(option, rule, resolved)
    return resolved


def _without(option: str, rule: Rule, resolved: Resolved) -> Resolved:
    settings = resolved.settings
    warnings = resolved.warnings
    if _expects_effect(option, resolved):
        reason = rule.reason.format(target=settings.target)
        warnings += (f"{_as_typed(option, getattr(resolved.recipe, option))} {rule.effect}: {reason}",)
    if not rule.keeps_value:
        settings = replace(settings, **{option: _value_in_effect(option, rule, resolved)})
    return replace(resolved, settings=settings, warnings=warnings, reported=resolved.reported | {option})


def _value_in_effect(option: str, rule: Rule, resolved: Resolved) -> Any:
    if rule.instead is not None:
        return rule.instead
    if option == "weights":
        return target_named(resolved.settings.target).weight_forms[0]
    return resolved.job.recorded.get(option, getattr(Settings, option))


def _expects_effect(option: str, resolved: Resolved) -> bool:
    """Whether to warn: the user's value differs from the table's or, with no table, turns the option on."""
    value = getattr(resolved.recipe, option)
    if option in resolved.job.recorded:
        return value is not None and value != resolved.job.recorded[option]
    return bool(requested_options(resolved.recipe).get(option))


def _as_typed(option: str, value: object) -> str:
    if option == "set_aside" or value is False:  # no flag gives these, so they are shown as TOML
        return f"{option} = {str(value).lower()}"
    if value is True or isinstance(value, tuple):
        return flag_for(option)
    return f"{flag_for(option)} {value}"
