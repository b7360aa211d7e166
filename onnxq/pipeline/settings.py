"""Settling the options of one job: the user's, a saved table's, and the defaults."""

from collections.abc import Sequence
from dataclasses import replace

from onnxq.errors import Error, quoted
from onnxq.graph.ir import Model
from onnxq.graph.layers import INTEGER_LAYERS, QUANTIZER_OPS, layers_of
from onnxq.options.recipe import Recipe, checked_recipe, formats_in, is_named, with_defaults
from onnxq.pipeline.format_options import require_applicable, with_format_of
from onnxq.pipeline.saved_scales import inherit_settings, not_redone_warnings
from onnxq.pipeline.unused_options import warning_for, without_other_targets, without_unused, without_unused_refinements
from onnxq.storage.table import Table
from onnxq.targets import target_named

_INTEGER_LAYERS = (*INTEGER_LAYERS, "DynamicQuantizeMatMul", "MatMulIntegerToFloat", "MatMulNBits", "QAttention")


def settle_recipe(
    source: Model, recipe: Recipe | None, has_data: bool, has_stats: bool, table: Table | None
) -> tuple[Recipe, list[str]]:
    """The recipe with every default filled in and with no option that does nothing, and a warning for each such."""
    asked = recipe = checked_recipe(recipe)
    require_float_layers(source, recipe)
    recipe = _with_named_percentile(recipe, has_data) if table is None else recipe
    if table is not None:
        recipe = inherit_settings(recipe, table, has_data)
    elif recipe.refresh_weight_scales:
        raise Error(
            "--refresh-weight-scales is about a table's scales, and got no table. Drop it, or apply a table with "
            "`onnxq quantize --scales`"
        )
    recipe = with_format_of(source, recipe)
    require_applicable(asked, recipe)
    has_half_layers = not all(one.quantizes_weights for one in formats_in(recipe))
    if (recipe.remainder == "fp16" or has_half_layers) and not (has_data or has_stats):
        option = "the format fp16" if has_half_layers else "--remainder fp16"
        raise Error(f"{option} needs samples, to show where FP16 would overflow. Give --data or --stats")
    stays_wide = table is not None or not (has_data or has_stats) or any(x.op in QUANTIZER_OPS for x in source.nodes())
    recipe, warnings = without_unused(asked, with_defaults(recipe, has_data, stays_wide), source, table)
    recipe, others = without_unused_refinements(asked, recipe, table, has_stats)
    recipe, for_target = without_other_targets(asked, recipe, source)
    warnings += others + for_target + not_redone_warnings(asked, table, has_data)
    if has_data:
        return recipe, warnings
    warnings += _warnings_if_on(asked, ["set_aside"], "there is no --data to set samples aside from")
    return replace(recipe, set_aside=False), warnings


def settle_for_plan(recipe: Recipe | None, source: Model) -> tuple[Recipe, list[str]]:
    """`settle_recipe` for `plan`, which shows what `quantize` would do with data."""
    asked = checked_recipe(recipe)
    recipe = with_format_of(source, _with_named_percentile(asked, True))
    require_applicable(asked, recipe)
    recipe, warnings = without_unused(asked, with_defaults(recipe), source, None)
    recipe, others = without_unused_refinements(asked, recipe, None, has_stats=False)
    recipe, for_target = without_other_targets(asked, recipe, source)
    others += for_target + _warnings_if_on(asked, ["refresh_weight_scales"], "`plan` applies no table")
    return recipe, warnings + others


def settle_for_ranking(
    source: Model, recipe: Recipe | None, has_data: bool, has_stats: bool = False
) -> tuple[Recipe, list[str]]:
    """`settle_recipe` for `sensitivity`, which neither reads nor writes a table, and keeps the remainder in FP32."""
    asked = checked_recipe(recipe)
    if not any(one.quantizes_weights for one in formats_in(asked)):
        raise Error(
            "`sensitivity` ranks quantized layers, and the format fp16 has none. Use --format int8, fp8 or int4, or "
            "`onnxq compare --layers` on the FP16 model"
        )
    warnings = _warnings_if_on(asked, ["refresh_weight_scales", "all_tensors"], "`sensitivity` uses no table")
    warnings += _warnings_if_on(asked, ["max_batch"], "`sensitivity` builds nothing")
    if is_named(asked, "remainder") and asked.remainder != "fp32":
        warnings.append(warning_for(asked, "remainder", "`sensitivity` measures with an FP32 remainder"))
    if is_named(asked, "max_float") and asked.max_float:
        warnings.append(warning_for(asked, "max_float", "`sensitivity` ranks every layer quantized"))
    ranked = replace(
        asked, refresh_weight_scales=False, all_tensors=False, remainder=None, max_float=0.0, max_batch=None
    )
    recipe, others = settle_recipe(source, ranked, has_data, has_stats, None)
    return replace(recipe, remainder="fp32"), warnings + others


def require_float_layers(source: Model, recipe: Recipe) -> None:
    """Refuse a model of integer ops, unless the target runs those and it has float layers left."""
    ops = dict.fromkeys(node.op for node in source.nodes() if node.op in _INTEGER_LAYERS)
    has_others = any(layer.weight_index is not None for layer in layers_of(source))
    if ops and (target_named(recipe.target).is_tensorrt or not has_others):
        raise Error(
            f"{source.label} is already quantized: it has {quoted(ops)}, which are integer ops and no Q/DQ pairs. "
            "Give the FP32 model that it was made from"
        )


def judging(recipe: Recipe, output_mask: str | None, judge_output: str | Sequence[str] | None) -> Recipe:
    """The recipe with the API's keywords for two of its fields, which win over it."""
    return replace(
        recipe, output_mask=output_mask or recipe.output_mask, judge_output=judge_output or recipe.judge_output
    )


def under_budget(settled: Recipe, asked: Recipe | None) -> Recipe:
    """A budget alone decides what stays in float, unless the user gave --max-float too."""
    is_wanted = is_named(checked_recipe(asked), "max_float") or settled.max_float != Recipe.max_float
    return settled if is_wanted or settled.refine == "none" else replace(settled, max_float=0.0)


def _with_named_percentile(recipe: Recipe, has_data: bool) -> Recipe:
    """Unrefined, `auto` is `mse`, but for a user who gives a percentile."""
    is_refined = recipe.refine != "none" and (has_data or recipe.refine is not None)
    gives_one = is_named(recipe, "percentile") or recipe.percentile != Recipe.percentile
    return replace(recipe, method="percentile") if recipe.method == "auto" and gives_one and not is_refined else recipe


def _warnings_if_on(asked: Recipe, switches: Sequence[str], reason: str) -> list[str]:
    return [warning_for(asked, name, reason) for name in switches if is_named(asked, name) and getattr(asked, name)]
