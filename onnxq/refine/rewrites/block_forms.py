"""Choosing a region's factors where the weights have a scale for each block, and the input stays float.

This is activation-aware scaling: each input channel's weight error counts by the variance of what it multiplies (AWQ,
arXiv 2306.00978).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from onnxq.numerics.arrays import Array
from onnxq.numerics.scale import Granularity
from onnxq.refine.measuring.rows import channel_variances, floored
from onnxq.refine.rewrites.pricing import UNCHANGED, InputForm, Sink, best_form, normalized, total_gains
from onnxq.refine.rewrites.regions import Region


@dataclass(frozen=True)
class BlockScalingConstants:
    """The tuned constants of activation-aware scaling."""

    variance_powers: tuple[float, ...] = (0.125, 0.1875, 0.25)
    """The values of a that are tried in the factors variance ** a / gain ** b."""
    gain_powers: tuple[float, ...] = (0.125, 0.25, 0.375)
    """The values of b."""
    inserted_gain: float = 1.12
    """The ratio by which a Mul before the layer must lower the region's noise, to pay for its time. It is 0.5 dB."""


CONSTANTS = BlockScalingConstants()


def block_form(region: Region, sinks: list[Sink], rows: Sequence[Array], block: int) -> InputForm:
    """The factors under which rounding the weights adds the least noise."""
    variances = channel_variances(rows)
    if variances is None:
        return UNCHANGED
    gains = floored(total_gains(sinks))
    blocks = Granularity(1, block)

    def noise(factors: Array) -> float:
        block_variances = blocks.reduce(np.add, (variances / factors**2)[None])[0]
        noises = []
        for sink in sinks:
            largest_weights = blocks.reduce(np.maximum, np.abs(sink.priced_rows) * factors)
            noises.append(sink.output_shares @ np.square(largest_weights) @ block_variances / sink.signal)
        return sum(noises)

    forms = [InputForm(noise(np.ones(region.channels)))]
    for variance_power, gain_power in product(CONSTANTS.variance_powers, CONSTANTS.gain_powers):
        factors = normalized(variances**variance_power / gains**gain_power)
        forms.append(InputForm(noise(factors), factors.astype(np.float32)))
    return best_form(region, forms, CONSTANTS.inserted_gain)
