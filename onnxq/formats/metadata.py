"""What onnxq records in a model's metadata, as one JSON value under one key."""

import base64
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxq.graph.ir import Model
from onnxq.numerics.arrays import Array, along

_KEY, _VERSION = "onnxq", 1
ShapeRanges = Mapping[str, tuple[list[int], list[int]]]
"""The least and the greatest length along each axis of each input."""


@dataclass(frozen=True)
class ChannelTransform:
    """How a rewrite changed a layer's output: it now holds (origin - shift) / factor along a channel axis."""

    origin: str
    axis: int
    factor: Array
    shift: Array

    def undo(self, values: Array) -> Array:
        return values * along(self.factor, self.axis, values.ndim) + along(self.shift, self.axis, values.ndim)

    def to_json(self) -> list[Any]:
        packed = base64.b64encode(np.array([self.factor, self.shift], "<f4").tobytes()).decode()
        return [self.origin, self.axis, packed]


def write_metadata(model: Model, **entries: Any) -> None:
    """Replace onnxq's entry in a model."""
    remove_metadata(model)
    model.header.metadata_props.add(key=_KEY, value=json.dumps({"version": _VERSION, **entries}))


def remove_metadata(model: Model) -> None:
    """Take onnxq's entry out of a model, and keep the others."""
    kept = [entry for entry in model.header.metadata_props if entry.key != _KEY]
    model.header.ClearField("metadata_props")
    model.header.metadata_props.extend(kept)


def read_metadata(model: Model) -> dict[str, Any]:
    """onnxq's entry in a model, or nothing. It only saves the user some options, so damage is no error."""
    try:
        entries = json.loads(next((entry.value for entry in model.header.metadata_props if entry.key == _KEY), "{}"))
    except ValueError:
        return {}
    return entries if isinstance(entries, dict) else {}


def recorded_profile(model: Model) -> tuple[dict[str, Any], dict[str, list[int]]]:
    """The shapes that calibration saw, and a sample of each small integer input."""
    entries = read_metadata(model)
    return entries.get("shapes", {}), entries.get("values", {})


def changed_tensors(model: Model) -> dict[str, ChannelTransform]:
    """The layer outputs that rewrites changed, each with its transform."""
    return {
        name: ChannelTransform(origin, axis, *np.frombuffer(base64.b64decode(packed), "<f4").reshape(2, -1))
        for name, (origin, axis, packed) in read_metadata(model).get("changed", {}).items()
    }
