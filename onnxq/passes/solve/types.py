"""A solution and its parts. Like a plan, they refer to layers and tensors by name."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field

from onnxq.numerics.arrays import Array
from onnxq.numerics.scale import Scale


@dataclass
class QuantizedWeight:
    """A weight's levels and their scales."""

    scale: Scale
    levels: Array
    """Their values never change, but a huge model's move to a file."""
    is_nearest: bool = True
    """Whether each value was rounded to its nearest level. Adaptive rounding picks others, so that errors cancel."""
    factors: Array | None = None
    """For an embedding table: what each column was divided by before it was quantized."""


@dataclass(frozen=True)
class Tie:
    """A layer that shares its weight with an embedding table: the table is the weight times `factors`."""

    layer: str
    factors: Array
    """One for each input channel of the layer."""


@dataclass(frozen=True)
class Solution:
    """The scales, levels and bias corrections for a plan."""

    activations: Mapping[str, Scale]
    """By tensor."""
    weights: Mapping[str, QuantizedWeight]
    """By layer, and by embedding lookup."""
    bias_shifts: Mapping[str, Array] = field(default_factory=dict)
    """The bias corrections by layer: what to add to its outputs while it is quantized."""
    input_shifts: Mapping[str, Array] = field(default_factory=dict)
    """The part of `bias_shifts` that corrects the input's rounding. The rest corrects the weight's."""
    ties: Mapping[str, Tie] = field(default_factory=dict)
    """By embedding lookup."""


@dataclass(frozen=True)
class FrozenScales:
    """Scales from a saved table or from the source's own Q/DQ nodes, which `solve` uses as they are."""

    activations: Mapping[str, Scale] = field(default_factory=dict)
    weights: Mapping[str, Scale] = field(default_factory=dict)
    ranges_are_free: bool = True
    """False where the ranges come from a table or saved statistics. Rewrites and float layers are then ruled out."""
    widenable: Container[str] = ()
    """The activations whose scale is from a calibration cache. Where several must share one, all take the largest."""
    column_factors: Mapping[str, Array] = field(default_factory=dict)
    """By embedding lookup: the factors that its scales in `weights` were found with."""
