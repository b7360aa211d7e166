"""The options that a saved scale table was made with, which a job that applies it inherits."""

from collections import Counter
from typing import Any

import numpy as np

from onnxq.errors import Error
from onnxq.graph.encodings import require_supported
from onnxq.numerics.integer_format import PACKED_BITS
from onnxq.options.recipe import Recipe, given_options
from onnxq.options.settings import Settings
from onnxq.storage.table import Table, TableRow

_INHERITED = (
    "target",
    "format",
    "block_size",
    "method",
    "percentile",
    "kl_variant",
    "global_scale",
    "asymmetric",
    "activation_bits",
    "weight_scale",
    "per_tensor_weights",
    "weight_bits",
    "full_range_weights",
    "prefer",
    "output_mask",
    "judge_output",
)
ADDED_TO = ("include", "quantize_tensor", "overrides")
"""The lists that the user's own entries add to, and do not replace."""


def recorded_options(table: Table) -> dict[str, Any]:
    """The options that a table records. One that was read out of a model shows its formats by its rows."""
    require_supported((row.encoding for row in table.rows), table.label, "Calibrate with --data and no --scales")
    options = {option: table.recipe[option] for option in (*_INHERITED, *ADDED_TO) if option in table.recipe}
    rows_by_format = Counter(row.format for row in table.rows)
    if "format" not in options:
        options["format"] = rows_by_format.most_common(1)[0][0] if table.rows else Settings.format
        options["overrides"] = [*options.get("overrides", ()), *_format_overrides(table, options["format"])]
    if any(row.format == "int8" and row.dtype.endswith("int4") for row in weight_rows(table)):
        options.setdefault("weight_bits", PACKED_BITS)  # this raises the opset for them
    # A table with no target is checked against one that runs all of it.
    widest_target = "tensorrt" if any(row.encoding.has_float_levels for row in table.rows) else "onnxruntime"
    try:
        recipe = Recipe(**{"target": widest_target, **options})
    except Error as refusal:
        raise Error(f'{table.label}, under "recipe": {refusal}') from None
    return {option: value for option, value in given_options(recipe).items() if option in options}


def recorded_refinement(table: Table) -> str:
    """The level of refinement that redoes the table's. What `best` adds to `full` is stored among its rewrites."""
    recorded = table.recipe.get("refine")
    if recorded in ("full", "best"):
        return "full"
    return "fast" if recorded == "fast" else "none"


def weight_rows(table: Table) -> list[TableRow]:
    """The rows of weights, without those of biases."""
    return [row for row in table.rows if row.kind == "weight" and row.dtype != "int32"]


def is_symmetric(row: TableRow) -> bool:
    """Whether a row is of a signed type that TensorRT has, with no zero point."""
    if np.any(row.zero_point):
        return False
    if row.block_size:
        return row.dtype == "int4"
    return row.dtype == "int8" or row.encoding.has_float_levels


def _format_overrides(table: Table, usual_format: str) -> list[dict[str, str]]:
    """An override for each layer whose weight is in another format than most rows."""
    formats: dict[str, str] = {}
    for row in weight_rows(table):
        if row.format != usual_format:
            formats |= dict.fromkeys(row.consumers, row.format)
    return [{"nodes": layer, "format": name} for layer, name in formats.items()]
