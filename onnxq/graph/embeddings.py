"""Finding a model's embedding tables, and the layers whose weight is the same table."""

import numpy as np

from onnxq.graph.ir import FLOAT32, Constant, Model, Node
from onnxq.graph.layers import CONVOLUTIONS, LAYER_OPS, Layer
from onnxq.graph.linear import as_matrices, is_linear_map
from onnxq.numerics.arrays import Array, largest_magnitude

_LEAST_SHARE = 0.01  # of all the model's constants. A smaller table, such as one of positions, saves too little
_LEAST_ROWS = _LEAST_WIDTH = 16
_ROWS_AT_ONCE = 1024
_SAMPLED_ROWS = 512
_LEVELS = 127
_MOST_NOISE = 1e-3  # 30 dB. An even table has about 43
_LEAST_SMOOTHING_GAIN = 2.0  # 3 dB, as it costs a Mul in every run


def embedding_lookups(model: Model) -> list[Node]:
    """The Gathers that read rows of a large float32 table, which only such Gathers and layers read."""
    found = [node for node in model.nodes() if _is_lookup(node)]
    total = sum(x.values.nbytes for x in model.tensors().values() if isinstance(x, Constant)) if found else 0
    return [
        node
        for node in found
        if (table := node.inputs[0]).values.nbytes >= _LEAST_SHARE * total
        and all(reader in found or reader.kind in LAYER_OPS for reader in table.readers)
        and np.isfinite(largest_magnitude(table.values))
    ]


def suits_int8(table: Array) -> bool:
    """Whether a scale for each row keeps what the columns hold, once they are smoothed."""
    return _row_scale_noise(_sample(table), column_factors(table)) <= _MOST_NOISE


def column_factors(table: Array) -> Array | None:
    """The powers of two that even out a table's columns, if a large one would leave the others few levels."""
    rows = _sample(table)
    sizes = np.sqrt(np.square(rows).mean(0))
    if not sizes.any():
        return None
    ratios = np.where(sizes > 0, sizes / np.median(sizes[sizes > 0]), 1)
    factors = np.exp2(np.rint(np.log2(ratios)).clip(-60, 60)).astype(np.float32)
    gains = _row_scale_noise(rows, None) > _LEAST_SMOOTHING_GAIN * _row_scale_noise(rows, factors)
    return factors if gains else None


def column_noise(table: Array, steps: Array, factors: Array | None) -> float:
    """The noise of these steps, one for each row, over what varies in a column. It is the columns' mean.

    Any column may matter to the layers that follow, however small it is beside the others.
    """
    variances = _sample(table).var(0)
    noises = np.square(_sample(steps)).mean() / 12 * (1 if factors is None else np.square(factors, dtype=np.float64))
    return float(np.divide(noises, variances, np.zeros_like(variances), where=variances > 0).mean())


def _row_scale_noise(rows: Array, factors: Array | None) -> float:
    smoothed = rows if factors is None else rows / factors
    return column_noise(rows, np.abs(smoothed).max(1) / _LEVELS, factors)


def _sample(rows: Array) -> Array:
    """Rows from all over a table, few enough to look at for every plan."""
    return rows[:: max(len(rows) // _SAMPLED_ROWS, 1)].astype(np.float64)


def tie_factors(table: Array, layer: Layer) -> Array | None:
    """What each column of a layer's weight is multiplied by to give the table, if there are such factors.

    Exporters often store tied weights twice, and smoothing rescales the layer's copy, so this goes by the values.
    """
    if layer.node.op in CONVOLUTIONS or not is_linear_map(layer):
        return None
    if (rows := as_matrices(layer, layer.weight)[0, :, :, 0]).shape != table.shape:
        return None
    largest = np.abs(rows).argmax(0), np.arange(rows.shape[1])
    factors = np.divide(table[largest], rows[largest], np.ones(rows.shape[1], np.float32), where=rows[largest] != 0)
    spans = (slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(rows), _ROWS_AT_ONCE))
    return factors if all(np.allclose(rows[span] * factors, table[span], 1e-5, 1e-30) for span in spans) else None


def _is_lookup(node: Node) -> bool:
    table = node.constant(0) if node.kind == "Gather" and node.attrs.get("axis", 0) in (0, -2) else None
    if table is None or table.dtype != FLOAT32 or table.ndim != 2:
        return False
    return len(table) >= _LEAST_ROWS and table.shape[1] >= _LEAST_WIDTH
