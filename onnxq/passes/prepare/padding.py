"""Folding a Pad with zeros into the Conv that reads it, as TensorFlow's exports need."""

from onnxq.graph.ir import Model, Node


def fold_padding(model: Model) -> None:
    """Move each Pad with zeros into the `pads` of the Conv that reads it."""
    for conv in model.nodes():
        pad = conv.inputs[0].producer if conv.kind == "Conv" else None
        if pad is None or conv.inputs[0].is_output or conv.attrs.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
            continue
        if (amounts := _spatial_zeros(pad)) is not None:
            own = conv.attrs.get("pads", [0] * len(amounts))
            conv.attrs["pads"] = [first + second for first, second in zip(own, amounts, strict=True)]
            conv.attrs.pop("auto_pad", None)
            conv.set_input(0, pad.inputs[0])


def _spatial_zeros(pad: Node) -> list[int] | None:
    """The amounts in Conv's order, if the node only adds zeros around the spatial axes."""
    if pad.kind != "Pad" or pad.attrs.get("mode", "constant") != "constant" or pad.input(3) is not None:
        return None
    amounts, value = pad.constant(1), pad.constant(2)
    if amounts is None or (pad.input(2) is not None and (value is None or value.any())):
        return None
    by_end = amounts.reshape(2, -1)
    return None if by_end[:, :2].any() or by_end.min() < 0 else by_end[:, 2:].reshape(-1).tolist()
