"""Applying rewrites. In float, the model's outputs stay the same."""

from collections.abc import Sequence
from typing import NoReturn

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
from onnxq.numerics.arrays import Array
from onnxq.refine.regions import Region, channel_constant, folding_region, inserted_region, sink_of
from onnxq.storage.metadata import ChannelTransform
from onnxq.storage.table import GATED, RUN_TIME_KINDS, Rewrite


def apply_rewrites(prepared: Model, rewrites: Sequence[Rewrite]) -> tuple[Model, dict[str, ChannelTransform]]:
    """A rewritten copy. Each tensor that now holds other values has a new name, under which its change is returned."""
    if not rewrites:
        return prepared, {}
    model = prepared.copy()
    tensors, nodes = model.tensors(), model.nodes_by_name()
    changes: dict[str, ChannelTransform] = {}
    for rewrite in rewrites:
        if rewrite.kind not in RUN_TIME_KINDS:
            changes |= _apply(model, _region_of(rewrite, tensors, nodes) or _refuse(model, rewrite), rewrite)
            continue
        layers = _row_readers(rewrite, nodes) or _refuse(model, rewrite)
        if rewrite.block:
            add_rotation(model, layers, rewrite.block)
        else:
            add_row_scales(model, layers, rewrite.offset or 0)
    model.tidy()
    return model, changes


def _refuse(model: Model, rewrite: Rewrite) -> NoReturn:
    raise Error(
        f"{model.label}: the table's {rewrite.kind} rewrite of {rewrite.tensor!r} does not fit it. "
        "Expected the architecture that the table was made for"
    )


def _row_readers(rewrite: Rewrite, nodes: dict[str, Node]) -> list[Layer]:
    """A run-time rewrite's consumers, if all are products that read its tensor, as earlier rewrites have left it."""
    found = [nodes[name] for name in dict.fromkeys(rewrite.consumers) if name in nodes and nodes[name].inputs]
    rows = found[0].inputs[0] if found else None
    layers = [x for node in found if rows and node.graph is found[0].graph and (x := sink_of(node, rows))]
    if rows is None or len(layers) < len(rewrite.consumers) or (rows.origin or rows.name) != rewrite.tensor:
        return []
    fits = all(channel_axis(x) == -1 and channel_counts(x)[0] % (rewrite.block or 1) == 0 for x in layers)
    return layers if fits else []


def _region_of(rewrite: Rewrite, tensors: dict[str, Tensor], nodes: dict[str, Node]) -> Region | None:
    """A rewrite's region. It is found only at its turn, as an earlier rewrite may have added a bias to it."""
    tensor = tensors.get(rewrite.tensor)
    sinks = [x for name in rewrite.consumers if tensor and name in nodes and (x := sink_of(nodes[name], tensor))]
    if tensor is None or len(sinks) < len(rewrite.consumers):
        return None
    region = (
        folding_region(tensor, sinks[0], rewrite.kind == GATED) if rewrite.folded else inserted_region(tensor, sinks)
    )
    if region is None or (rewrite.shifts is not None and not region.can_shift):
        return None
    sizes = {values.shape for values in (rewrite.factors, rewrite.shifts, rewrite.means) if values is not None}
    return region if sizes == {(region.channels,)} else None


def _apply(model: Model, region: Region, rewrite: Rewrite) -> dict[str, ChannelTransform]:
    for sink in region.sinks:
        if rewrite.shifts is not None:
            add_bias(model, sink, constant_response(sink, sink.weight, rewrite.shifts))
        if rewrite.factors is not None:
            scale_weight(model, sink, inputs=rewrite.factors)
    if not region.folds:
        _insert(model, region, rewrite)
        return {}
    zeros = np.zeros(region.channels, np.float32)
    factors = zeros + 1 if rewrite.factors is None else rewrite.factors
    if rewrite.factors is not None:
        for node in (*region.sources, *region.offsets):
            _scale(model, node, region, 1 / factors.astype(np.float64))
        for node in region.gates:
            restore_gate_input(model, node, channel_operand(factors, region.axis)[None])
    if rewrite.shifts is not None:
        assert region.anchor.producer is not None
        _shift(model, region.anchor.producer, region, -rewrite.shifts.astype(np.float64) / factors)
    changes = {}
    for tensor in region.tensors:
        tensor.origin, tensor.name = tensor.name, model.names.fresh(f"{tensor.name}_rescaled")
        shifts = rewrite.shifts if tensor is region.anchor and rewrite.shifts is not None else zeros
        changes[tensor.name] = ChannelTransform(tensor.origin, region.axis, factors, shifts)
    return changes


def _insert(model: Model, region: Region, rewrite: Rewrite) -> None:
    tensor, graph = region.anchor, region.sinks[0].node.graph
    steps = [("Add", "centred", -rewrite.shifts)] if rewrite.shifts is not None else []
    steps += [("Mul", "smoothed", 1 / rewrite.factors)] if rewrite.factors is not None else []
    for op, state, values in steps:
        result = model.variable(f"{region.anchor.name}_{state}", FLOAT32, tensor.shape)
        tensor = model.add(graph, op, [tensor, channel_operand(values, region.axis)], result)
    tensor.origin = region.anchor.origin or region.anchor.name
    for sink in region.sinks:
        sink.node.set_input(0, tensor)


def _shift(model: Model, node: Node, region: Region, amounts: Array) -> None:
    if node.kind in LAYER_OPS:
        add_bias(model, as_layer(node), amounts)
        return
    index = channel_constant(node, region) if node.kind == "Add" else 2
    assert index is not None
    old = node.constant(index)
    total = amounts if old is None else old + amounts.reshape(old.shape)
    model.set_constant(node, index, total.astype(np.float32), "bias")


def _scale(model: Model, node: Node, region: Region, factors: Array) -> None:
    if node.kind in LAYER_OPS:
        scale_outputs(model, as_layer(node), factors)
        return
    for index in (channel_constant(node, region),) if node.kind in ("Add", "Mul") else (1, 2):
        assert index is not None
        if (old := node.constant(index)) is not None:
            model.set_constant(node, index, (old * factors.reshape(old.shape)).astype(np.float32))
