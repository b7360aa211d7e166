"""Quantizing embedding tables to INT8, with a scale for each row.

A language model often uses its table again as the weight of its last layer. Such a *tied* table is stored once.
"""

from collections.abc import Mapping
from dataclasses import replace

from onnxq.graph.embeddings import column_factors, column_noise, tie_factors
from onnxq.graph.ir import Model, Tensor
from onnxq.numerics.arrays import Array
from onnxq.numerics.integer_format import INT8
from onnxq.numerics.scale import Granularity, OperandSpec
from onnxq.numerics.weight_ranges import choose_weight_scale
from onnxq.passes.plan import Plan
from onnxq.passes.solve.types import FrozenScales, QuantizedWeight, Tie

_MOST_TIED_NOISE = 1 / 64  # 18 dB. With more noise than that, the table is worth storing a second time
_BY_ROW = OperandSpec(replace(INT8, low=-INT8.high), Granularity(axis=0))


def quantized_tables(model: Model, plan: Plan, frozen: FrozenScales) -> dict[str, QuantizedWeight]:
    """The quantized table of each lookup in the plan. Lookups in the same table share it."""
    nodes = model.nodes_by_name()
    by_table: dict[Tensor, QuantizedWeight] = {}
    by_lookup = {}
    for lookup in plan.embeddings:
        table = nodes[lookup].inputs[0]
        if table not in by_table:
            by_table[table] = _quantized_table(lookup, table.values, frozen)
        by_lookup[lookup] = by_table[table]
    return by_lookup


def _quantized_table(lookup: str, table: Array, frozen: FrozenScales) -> QuantizedWeight:
    """The columns are evened out first, so that one large column does not set the scale of every row."""
    factors = frozen.column_factors.get(lookup) if lookup in frozen.weights else column_factors(table)
    smoothed = table if factors is None else table / factors
    scale = frozen.weights.get(lookup) or choose_weight_scale(smoothed, _BY_ROW, "max")
    return QuantizedWeight(scale, scale.quantize(smoothed), factors=factors)


def find_ties(model: Model, plan: Plan, weights: Mapping[str, QuantizedWeight]) -> dict[str, Tie]:
    """The lookups that can read a layer's symmetric INT8 levels in place of their own table."""
    nodes = model.nodes_by_name()
    layers = [layer for layer in plan.quantized_layers(model) if layer.has_float_weight]
    ties = {}
    for lookup in plan.embeddings:
        table = nodes[lookup].inputs[0].values
        nearby = [layer for layer in layers if layer.node.graph is nodes[lookup].graph]
        for layer in nearby or layers:
            scale = weights[layer.node.name].scale
            if scale.format.dtype != "int8" or scale.zero_point.any():
                continue
            factors = tie_factors(table, layer)
            if factors is not None and column_noise(table, scale.step.reshape(-1), factors) <= _MOST_TIED_NOISE:
                ties[lookup] = Tie(layer.node.name, factors)
    return ties
