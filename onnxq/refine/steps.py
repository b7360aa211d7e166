"""Refinement's steps, in the order that they run. The first starts from textbook calibration."""

from onnxq.refine.in_turn import in_turn
from onnxq.refine.step import Step
from onnxq.refine.techniques import (
    attention,
    bias_correction,
    clipping_search,
    compensated_rounding,
    outlier_clipping,
    per_token_scales,
    poor_result,
    ranges,
    rescue,
    rotations,
    smoothing,
    textbook_fallback,
    tiny_layers,
)

STEPS: tuple[Step, ...] = (
    ranges.STEP,
    in_turn(
        # Rewrites are cumulative: rotations include per-token scales, which include smoothing.
        # So only the first of these three that is kept applies.
        rotations.PROPOSAL,  # only with --refine best
        per_token_scales.PROPOSAL,
        smoothing.PROPOSAL,
        clipping_search.PROPOSAL,
        bias_correction.PROPOSAL,
        compensated_rounding.PROPOSAL,  # not with --refine fast
    ),
    poor_result.STEP,
    outlier_clipping.STEP,
    textbook_fallback.STEP,
    rescue.STEP,
    tiny_layers.STEP,
    attention.STEP,
)
