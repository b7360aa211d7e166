"""Settling the options of one job: the user's, a saved table's, and the defaults."""

from collections.abc import Sequence
from dataclasses import replace

from onnxq.errors import Error
from onnxq.formats.table import Table
from onnxq.graph.ir import Model
from onnxq.graph.layers import QUANTIZER_OPS
from onnxq.pipeline.saved_scales import inherit_settings
from onnxq.pipeline.unused_options import warning_for, without_unused
from onnxq.recipe import Recipe, checked_recipe, is_named, with_defaults


def settle_recipe(
    source: Model, recipe: Recipe | None, has_data: bool, has_stats: bool, table: Table | None
) -> tuple[Recipe, list[str]]:
    """The recipe with every default filled in and with no option that does nothing, and a warning for each such."""
    asked = recipe = checked_recipe(recipe)
    if table is not None:
        recipe = inherit_settings(recipe, table)
    elif recipe.refresh_weight_scales:
        raise Error(
            "--refresh-weight-scales is about a table's scales, and got no table. Drop it, or apply a table with "
            "`onnxq quantize --scales`"
        )
    if recipe.remainder == "fp16" and not (has_data or has_stats):
        raise Error("--remainder fp16 needs samples, to show where FP16 would overflow. Give --data or --stats")
    stays_wide = table is not None or not (has_data or has_stats) or any(x.op in QUANTIZER_OPS for x in source.nodes())
    recipe, warnings = without_unused(asked, with_defaults(recipe, has_data, stays_wide), source, table)
    if has_data:
        return recipe, warnings
    warnings += _warnings_if_on(asked, ["set_aside"], "there is no --data to set samples aside from")
    return replace(recipe, set_aside=False), warnings


def settle_for_plan(recipe: Recipe | None, source: Model) -> tuple[Recipe, list[str]]:
    """`settle_recipe` for `plan`, which shows what `quantize` would do with data."""
    asked = checked_recipe(recipe)
    recipe, warnings = without_unused(asked, with_defaults(asked), source, None)
    return recipe, warnings + _warnings_if_on(asked, ["refresh_weight_scales"], "`plan` applies no table")


def settle_for_ranking(source: Model, recipe: Recipe | None, has_data: bool) -> tuple[Recipe, list[str]]:
    """`settle_recipe` for `sensitivity`, which neither reads nor writes a table, and keeps the remainder in FP32."""
    asked = checked_recipe(recipe)
    warnings = _warnings_if_on(asked, ["refresh_weight_scales", "all_tensors"], "`sensitivity` uses no table")
    if is_named(asked, "remainder") and asked.remainder != "fp32":
        warnings.append(warning_for(asked, "remainder", "`sensitivity` measures with an FP32 remainder"))
    ranked = replace(asked, refresh_weight_scales=False, all_tensors=False, remainder=None)
    recipe, others = settle_recipe(source, ranked, has_data, True, None)
    return replace(recipe, remainder="fp32"), warnings + others


def judging(recipe: Recipe, output_mask: str | None, judge_output: str | Sequence[str] | None) -> Recipe:
    """The recipe with the API's keywords for two of its fields, which win over it."""
    return replace(
        recipe, output_mask=output_mask or recipe.output_mask, judge_output=judge_output or recipe.judge_output
    )


def _warnings_if_on(asked: Recipe, switches: Sequence[str], reason: str) -> list[str]:
    return [warning_for(asked, name, reason) for name in switches if is_named(asked, name) and getattr(asked, name)]
