"""All of refinement's techniques, in the order that they run."""

from onnxq.refine import layer_fit
from onnxq.refine.step import LayerTechnique, RewriteTechnique, Step
from onnxq.refine.techniques import (
    attention,
    bias_correction,
    clipping_search,
    compensated_rounding,
    outlier_clipping,
    per_token_scales,
    rescue,
    rotations,
    sequential_fit,
    smoothing,
    textbook_fallback,
)

# Rewrites are cumulative: rotations include per-token scales, which include smoothing. So the first that applies wins.
REWRITES: tuple[RewriteTechnique, ...] = (
    rotations.TECHNIQUE,  # only with --refine best
    per_token_scales.TECHNIQUE,
    smoothing.TECHNIQUE,
)

LAYER_TECHNIQUES: tuple[LayerTechnique, ...] = (
    clipping_search.TECHNIQUE,
    compensated_rounding.TECHNIQUE,  # not with --refine fast
    bias_correction.TECHNIQUE,
)

STEPS: tuple[Step, ...] = (
    layer_fit.STEP,  # the two lists above, and the ranges between them
    outlier_clipping.STEP,
    rescue.STEP,
    textbook_fallback.STEP,
    attention.STEP,
    sequential_fit.STEP,  # last, as it holds only for one choice of float layers
)
