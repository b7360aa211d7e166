"""Bounds on an activation's range that follow from the graph alone, with no calibration."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Bounds:
    """The range outside which an activation needs no levels: it has no values there, or its consumers clip them."""

    low: float = -math.inf
    high: float = math.inf
    is_lopsided: bool = False
    """Whether it is mostly positive, so that a zero point gains up to one bit of precision."""

    @staticmethod
    def covering(several: Sequence["Bounds"]) -> "Bounds":
        """The bounds for tensors that share a scale."""
        return Bounds(
            low=min(bounds.low for bounds in several),
            high=max(bounds.high for bounds in several),
            is_lopsided=any(bounds.is_lopsided for bounds in several),
        )


UNBOUNDED = Bounds()
