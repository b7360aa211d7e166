"""Making a scale fit the type that the model stores it in."""

from dataclasses import replace

from onnxq.numerics.half import fit_half
from onnxq.numerics.scale import Scale
from onnxq.options.settings import Settings

# An FP8 step may grow by this factor, and FP8 still has all its digits down to 1/448 of the largest value.
_SPARE_RANGE = 64


def storable(scale: Scale, settings: Settings) -> Scale:
    """The scale with steps that FP16 holds exactly, if the remainder is FP16."""
    if settings.remainder != "fp16":
        return scale
    spare_factor = _SPARE_RANGE if scale.format.relative_noise else 1
    return replace(scale, step=fit_half(scale.step, spare_factor))
