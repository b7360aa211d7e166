"""Settling the options of one job: the user's, a saved table's, and the defaults."""

from collections.abc import Sequence
from dataclasses import replace

from onnxq.errors import Error
from onnxq.formats.table import Table
from onnxq.graph.ir import Model
from onnxq.graph.layers import QUANTIZER_OPS
from onnxq.pipeline.saved_scales import inherit_settings
from onnxq.recipe import Recipe, checked_recipe, with_defaults


def settle_recipe(
    source: Model, recipe: Recipe | None, has_data: bool, has_stats: bool, table: Table | None
) -> tuple[Recipe, list[str]]:
    """The recipe with every default filled in, and a warning for each option that does nothing."""
    recipe = checked_recipe(recipe)
    if table is not None:
        recipe = inherit_settings(recipe, table)
    elif recipe.refresh_weight_scales:
        raise Error("--refresh-weight-scales is about a table's scales. Give --scales, or drop it")
    if recipe.remainder == "fp16" and not (has_data or has_stats):
        raise Error("--remainder fp16 needs samples, to show where FP16 would overflow. Give --data or --stats")
    stays_wide = table is not None or not (has_data or has_stats) or any(x.op in QUANTIZER_OPS for x in source.nodes())
    return with_defaults(recipe, has_data, stays_wide), []


def settle_for_plan(recipe: Recipe | None) -> tuple[Recipe, list[str]]:
    """`settle_recipe` for `plan`, which shows what `quantize` would do with data."""
    return with_defaults(recipe), []


def judging(recipe: Recipe, output_mask: str | None, judge_output: str | Sequence[str] | None) -> Recipe:
    """The recipe with the API's keywords for two of its fields, which win over it."""
    return replace(
        recipe, output_mask=output_mask or recipe.output_mask, judge_output=judge_output or recipe.judge_output
    )
