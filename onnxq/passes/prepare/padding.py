"""Folding a Pad with zeros into the Conv that reads it, as TensorFlow's exports need."""

from onnxq.graph.ir import Model, Node


def fold_padding(model: Model) -> None:
    """Move each Pad with zeros into the `pads` of the Conv that reads it."""
    for conv in model.nodes():
        if conv.kind != "Conv" or conv.attrs.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
            continue
        padded = conv.inputs[0]
        pad = padded.producer
        if pad is None or padded.is_output:
            continue
        amounts = _spatial_zeros(pad)
        if amounts is not None:
            own_amounts = conv.attrs.get("pads", [0] * len(amounts))
            conv.attrs["pads"] = [own + added for own, added in zip(own_amounts, amounts, strict=True)]
            conv.attrs.pop("auto_pad", None)
            conv.set_input(0, pad.inputs[0])


def _spatial_zeros(pad: Node) -> list[int] | None:
    """The amounts in Conv's order, if the node is a Pad that only adds zeros around the spatial axes."""
    if pad.kind != "Pad" or pad.attrs.get("mode", "constant") != "constant":
        return None
    amounts = pad.constant(1)
    has_axes = pad.input(3) is not None
    if amounts is None or has_axes or not _fills_with_zero(pad):
        return None
    by_end = amounts.reshape(2, -1)  # a row for the starts of the axes, and one for their ends
    pads_batch_or_channels = by_end[:, :2].any()
    crops = by_end.min() < 0
    if pads_batch_or_channels or crops:
        return None
    return by_end[:, 2:].reshape(-1).tolist()


def _fills_with_zero(pad: Node) -> bool:
    if pad.input(2) is None:
        return True
    value = pad.constant(2)
    return value is not None and not value.any()
