"""Finding a model's embedding tables, and the layers whose weight is the same table."""

from collections.abc import Iterable

import numpy as np

from onnxq.graph.ir import FLOAT32, Constant, Model, Node, upstream_of
from onnxq.graph.layers import CONVOLUTIONS, LAYER_OPS, Layer
from onnxq.graph.linear import as_matrices, is_linear_map
from onnxq.numerics.arrays import Array, largest_magnitude

_LEAST_SHARE = 0.01  # of all the model's constants. A smaller table, such as one of positions, saves too little
_LEAST_ROWS = 16
_LEAST_WIDTH = 16
_ROWS_AT_ONCE = 1024
_SAMPLED_ROWS = 512
_LEVELS = 127
_MOST_NOISE = 1e-3  # 30 dB. An even table has about 43
_MOST_NOISE_IF_TIED = 4e-3  # 24 dB
_LEAST_SMOOTHING_GAIN = 2.0  # 3 dB, as it costs a Mul in every run


def embedding_lookups(model: Model) -> list[Node]:
    """The Gathers that read rows of a large float32 table, which only such Gathers and layers read."""
    lookups = [node for node in model.nodes() if _is_lookup(node)]
    if not lookups:
        return []
    constant_bytes = sum(tensor.values.nbytes for tensor in model.tensors().values() if isinstance(tensor, Constant))
    all_lookups = set(lookups)
    found = []
    for node in lookups:
        table = node.inputs[0]
        if table.values.nbytes < _LEAST_SHARE * constant_bytes:
            continue
        has_other_readers = any(reader not in all_lookups and reader.kind not in LAYER_OPS for reader in table.readers)
        if not has_other_readers and np.isfinite(largest_magnitude(table.values)):
            found.append(node)
    return found


def suits_int8(table: Array, layers: Iterable[Layer]) -> bool:
    """Whether a table is accurate enough in INT8, with a scale for each row and its columns smoothed.

    Less will do if it is the weight of one of these quantized layers, as a float copy would be most of the file.
    """
    noise = _row_scale_noise(_sample(table), column_factors(table))
    if noise <= _MOST_NOISE:
        return True
    return noise <= _MOST_NOISE_IF_TIED and any(tie_factors(table, layer) is not None for layer in layers)


def column_factors(table: Array) -> Array | None:
    """The powers of two that even out a table's columns, or None if smoothing by them gains too little."""
    rows = _sample(table)
    sizes = np.sqrt(np.square(rows).mean(0))
    if not sizes.any():
        return None
    ratios = np.where(sizes > 0, sizes / np.median(sizes[sizes > 0]), 1)
    factors = np.exp2(np.rint(np.log2(ratios)).clip(-60, 60)).astype(np.float32)
    gains = _row_scale_noise(rows, None) > _LEAST_SMOOTHING_GAIN * _row_scale_noise(rows, factors)
    return factors if gains else None


def column_noise(table: Array, steps: Array, factors: Array | None) -> float:
    """The rounding noise of these steps, one for each row, as a share of a column's variance.

    It is the mean of the columns' shares, as a small column may matter as much as a large one to the layers after it.
    """
    variances = _sample(table).var(0)
    noises = np.square(_sample(steps)).mean() / 12
    if factors is not None:
        noises = noises * np.square(factors, dtype=np.float64)
    shares = np.divide(noises, variances, out=np.zeros_like(variances), where=variances > 0)
    return float(shares.mean())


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
    rows = as_matrices(layer, layer.weight)[0, :, :, 0]
    if rows.shape != table.shape:
        return None
    width = rows.shape[1]
    peaks = np.abs(rows).argmax(0), np.arange(width)  # where each column has its largest magnitude
    factors = np.divide(table[peaks], rows[peaks], out=np.ones(width, np.float32), where=rows[peaks] != 0)
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        span = slice(start, start + _ROWS_AT_ONCE)
        if not np.allclose(rows[span] * factors, table[span], rtol=1e-5, atol=1e-30):
            return None
    return factors


def tied_layers(model: Model, layers: Iterable[Layer]) -> set[str]:
    """Those of the layers whose weight is also an embedding table."""
    tables = {node.inputs[0] for node in embedding_lookups(model)}
    return {layer.node.name for layer in layers for table in tables if tie_factors(table.values, layer) is not None}


def table_read_by(node: Node) -> Array | None:
    """The constant matrix that a Gather reads, if it does. A tied one may be stored transposed, for its layer."""
    if node.kind != "Gather":
        return None
    stored = upstream_of(node.inputs[0], ["Transpose"])
    if not isinstance(stored, Constant) or stored.rank != 2:
        return None
    return stored.values if stored is node.inputs[0] else stored.values.T


def _is_lookup(node: Node) -> bool:
    if node.kind != "Gather" or node.attrs.get("axis", 0) not in (0, -2):
        return False
    table = node.constant(0)
    if table is None or table.dtype != FLOAT32 or table.ndim != 2:
        return False
    return len(table) >= _LEAST_ROWS and table.shape[1] >= _LEAST_WIDTH
