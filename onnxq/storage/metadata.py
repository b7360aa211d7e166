"""What onnxq records in a model's metadata, as one JSON value under one key."""

import base64
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxq.data.profile import DataProfile
from onnxq.graph.ir import Model
from onnxq.numerics.arrays import Array, along

_KEY = "onnxq"
_VERSION = 1
_CORRECTIONS = "corrections"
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
        """The values of the source's tensor, from those of the changed one."""
        return values * along(self.factor, self.axis, values.ndim) + along(self.shift, self.axis, values.ndim)

    def to_json(self) -> list[Any]:
        return [self.origin, self.axis, _packed(np.array([self.factor, self.shift]))]


def write_metadata(model: Model, **entries: Any) -> None:
    """Replace onnxq's entry in a model. Its corrections stay, as they are part of the model's biases."""
    kept = {key: value for key, value in read_metadata(model).items() if key == _CORRECTIONS}
    remove_metadata(model)
    model.header.metadata_props.add(key=_KEY, value=json.dumps({"version": _VERSION, **kept, **entries}))


def record_corrections(model: Model, corrections: Mapping[str, Array]) -> None:
    """Note, by layer, the part of its bias that offsets the rounding of a Q node, and is wrong without that node."""
    if corrections:
        merged = {**recorded_corrections(model), **corrections}
        entries = read_metadata(model)
        entries[_CORRECTIONS] = {name: _packed(shift) for name, shift in merged.items()}
        write_metadata(model, **entries)


def recorded_corrections(model: Model) -> dict[str, Array]:
    """What `record_corrections` noted, or nothing if that is damaged."""
    try:
        return {name: _unpacked(text) for name, text in read_metadata(model).get(_CORRECTIONS, {}).items()}
    except (AttributeError, TypeError, ValueError):
        return {}


def remove_metadata(model: Model) -> None:
    """Take onnxq's entry out of a model, and keep the others."""
    kept = [entry for entry in model.header.metadata_props if entry.key != _KEY]
    model.header.ClearField("metadata_props")
    model.header.metadata_props.extend(kept)


def read_metadata(model: Model) -> dict[str, Any]:
    """onnxq's entry in a model, or nothing. It only saves the user some options, so damage is no error."""
    text = next((entry.value for entry in model.header.metadata_props if entry.key == _KEY), "{}")
    try:
        entries = json.loads(text)
    except ValueError:
        return {}
    return entries if isinstance(entries, dict) else {}


def recorded_profile(model: Model) -> DataProfile:
    """The shapes that calibration saw, and the values of each small integer input."""
    entries = read_metadata(model)
    least = entries.get("least_values", {})
    integers = {name: (least.get(name, most), most) for name, most in entries.get("values", {}).items()}
    return DataProfile.between(entries.get("shapes", {}), integers)


def profile_entries(profile: DataProfile) -> dict[str, Any]:
    """What `write_metadata` takes for `recorded_profile` to read."""
    least = {name: low for name, (low, _) in profile.integers.items()}
    most = {name: high for name, (_, high) in profile.integers.items()}
    return {"shapes": profile.shapes, "values": most, "least_values": least}


def changed_tensors(model: Model) -> dict[str, ChannelTransform]:
    """The layer outputs that rewrites changed, each with its transform."""
    transforms = {}
    for name, (origin, axis, packed) in read_metadata(model).get("changed", {}).items():
        factor, shift = _unpacked(packed).reshape(2, -1)
        transforms[name] = ChannelTransform(origin, axis, factor, shift)
    return transforms


def _packed(values: Array) -> str:
    return base64.b64encode(values.astype("<f4").tobytes()).decode()


def _unpacked(text: str) -> Array:
    return np.frombuffer(base64.b64decode(text), "<f4")
