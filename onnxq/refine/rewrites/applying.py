"""Applying rewrites. In float, the model's outputs stay the same."""

from collections.abc import Mapping, Sequence

import numpy as np

from onnxq.errors import Error
from onnxq.graph.gating import restore_gate_input
from onnxq.graph.ir import FLOAT32, Model, Node, Tensor
from onnxq.graph.layers import LAYER_OPS, Layer, as_layer
from onnxq.graph.linear import (
    add_bias,
    channel_axis,
    channel_counts,
    channel_operand,
    constant_response,
    scale_outputs,
    scale_weight,
)
from onnxq.graph.per_token import add_row_scales
from onnxq.graph.rotation import add_rotation
from onnxq.graph.spill import is_huge_model, spill_weights
from onnxq.numerics.arrays import Array
from onnxq.refine.rewrites.regions import Region, channel_constant, folding_region, inserted_region, sinks_among
from onnxq.storage.metadata import ChannelTransform
from onnxq.storage.table import GATED, RUN_TIME_KINDS, Rewrite

_NORM_GAIN = 1
_NORM_OFFSET = 2


def apply_rewrites(prepared: Model, rewrites: Sequence[Rewrite]) -> tuple[Model, dict[str, ChannelTransform]]:
    """A rewritten copy. Each tensor that now holds other values has a new name, under which its change is returned."""
    if not rewrites:
        return prepared, {}
    model = prepared.copy()
    tensors = model.tensors()
    nodes = model.nodes_by_name()
    changes: dict[str, ChannelTransform] = {}
    is_huge = is_huge_model(model)
    for rewrite in rewrites:
        if rewrite.kind in RUN_TIME_KINDS:
            _rewrite_rows(model, rewrite, nodes)
        else:
            changes |= _rewrite_channels(model, rewrite, tensors, nodes)
        if is_huge:
            spill_weights(model)
    model.tidy()
    spill_weights(model)
    return model, changes


def _misfit(model: Model, rewrite: Rewrite) -> Error:
    return Error(
        f"{model.label}: the table's {rewrite.kind} rewrite of {rewrite.tensor!r} does not fit it. "
        "Expected the architecture that the table was made for"
    )


def _rewrite_rows(model: Model, rewrite: Rewrite, nodes: Mapping[str, Node]) -> None:
    """Add a rotation or per-token scales."""
    layers = _row_readers(rewrite, nodes)
    if not layers:
        raise _misfit(model, rewrite)
    if rewrite.block:
        add_rotation(model, layers, rewrite.block)
    else:
        add_row_scales(model, layers, rewrite.offset or 0)


def _row_readers(rewrite: Rewrite, nodes: Mapping[str, Node]) -> list[Layer]:
    """A run-time rewrite's consumers, if all are products that read its tensor, as earlier rewrites have left it."""
    consumers = [nodes[name] for name in dict.fromkeys(rewrite.consumers) if name in nodes and nodes[name].inputs]
    if not consumers:
        return []
    rows = consumers[0].inputs[0]
    layers = sinks_among([node for node in consumers if node.graph is consumers[0].graph], rows)
    if len(layers) < len(rewrite.consumers) or (rows.origin or rows.name) != rewrite.tensor:
        return []
    block = rewrite.block or 1
    fits = all(channel_axis(layer) == -1 and channel_counts(layer)[0] % block == 0 for layer in layers)
    return layers if fits else []


def _rewrite_channels(
    model: Model, rewrite: Rewrite, tensors: Mapping[str, Tensor], nodes: Mapping[str, Node]
) -> dict[str, ChannelTransform]:
    """Shift and scale a region's channels, and undo that in its sinks. Returns the changes to existing tensors."""
    region = _region_of(rewrite, tensors, nodes)
    if region is None:
        raise _misfit(model, rewrite)
    for sink in region.sinks:
        if rewrite.shifts is not None:
            add_bias(model, sink, constant_response(sink, sink.weight, rewrite.shifts))
        if rewrite.factors is not None:
            scale_weight(model, sink, inputs=rewrite.factors)
    if region.folds:
        return _fold(model, region, rewrite)
    _insert(model, region, rewrite)
    return {}


def _region_of(rewrite: Rewrite, tensors: Mapping[str, Tensor], nodes: Mapping[str, Node]) -> Region | None:
    """A rewrite's region. It is found only at its turn, as an earlier rewrite may have added a bias to it."""
    tensor = tensors.get(rewrite.tensor)
    if tensor is None:
        return None
    sinks = sinks_among([nodes[name] for name in rewrite.consumers if name in nodes], tensor)
    if len(sinks) < len(rewrite.consumers):
        return None
    if rewrite.folded:
        region = folding_region(tensor, sinks[0], through_gates=rewrite.kind == GATED)
    else:
        region = inserted_region(tensor, sinks)
    if region is None or (rewrite.shifts is not None and not region.can_shift):
        return None
    shapes = {values.shape for values in (rewrite.factors, rewrite.shifts, rewrite.means) if values is not None}
    return region if shapes == {(region.channels,)} else None


def _fold(model: Model, region: Region, rewrite: Rewrite) -> dict[str, ChannelTransform]:
    """Change the constants of the region's sources, and rename its tensors, which now hold other values."""
    factors = np.ones(region.channels, np.float32)
    if rewrite.factors is not None:
        factors = rewrite.factors
        for node in (*region.sources, *region.offsets):
            _scale_output(model, node, region, 1 / factors.astype(np.float64))
        for node in region.gates:
            restore_gate_input(model, node, channel_operand(factors, region.axis)[None])
    if rewrite.shifts is not None:
        assert region.anchor.producer is not None
        _shift_output(model, region.anchor.producer, region, -rewrite.shifts.astype(np.float64) / factors)

    no_shifts = np.zeros(region.channels, np.float32)
    changes = {}
    for tensor in region.tensors:
        tensor.origin = tensor.name
        tensor.name = model.names.fresh(f"{tensor.origin}_rescaled")
        shifts = rewrite.shifts if tensor is region.anchor and rewrite.shifts is not None else no_shifts
        changes[tensor.name] = ChannelTransform(tensor.origin, region.axis, factors, shifts)
    return changes


def _insert(model: Model, region: Region, rewrite: Rewrite) -> None:
    """Put an Add, a Mul or both between the region's tensor and its sinks."""
    anchor = region.anchor
    graph = region.sinks[0].node.graph

    def add_node(op: str, tensor: Tensor, values: Array, suffix: str) -> Tensor:
        result = model.variable(f"{anchor.name}_{suffix}", FLOAT32, tensor.shape)
        return model.add(graph, op, [tensor, channel_operand(values, region.axis)], result)

    changed = anchor
    if rewrite.shifts is not None:
        changed = add_node("Add", changed, -rewrite.shifts, "centred")
    if rewrite.factors is not None:
        changed = add_node("Mul", changed, 1 / rewrite.factors, "smoothed")
    changed.origin = anchor.origin or anchor.name
    for sink in region.sinks:
        sink.node.set_input(0, changed)


def _shift_output(model: Model, node: Node, region: Region, amounts: Array) -> None:
    """Add to each channel of the output of a layer, an Add or a normalization."""
    if node.kind in LAYER_OPS:
        add_bias(model, as_layer(node), amounts)
        return
    index = channel_constant(node, region) if node.kind == "Add" else _NORM_OFFSET
    assert index is not None
    old = node.constant(index)
    total = amounts if old is None else old + amounts.reshape(old.shape)
    model.set_constant(node, index, total.astype(np.float32), "bias")


def _scale_output(model: Model, node: Node, region: Region, factors: Array) -> None:
    """Multiply each channel of the constants of a layer, an Add, a Mul or a normalization."""
    if node.kind in LAYER_OPS:
        scale_outputs(model, as_layer(node), factors)
        return
    indices = [channel_constant(node, region)] if node.kind in ("Add", "Mul") else [_NORM_GAIN, _NORM_OFFSET]
    for index in indices:
        assert index is not None
        old = node.constant(index)
        if old is not None:
            model.set_constant(node, index, (old * factors.reshape(old.shape)).astype(np.float32))
