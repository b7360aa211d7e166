"""Rotations: blocks of channels are multiplied by a Hadamard matrix at run time, which spreads large values (QuaRot).

That is added work, so the regions that would gain least at the outputs for their cost go without. What a region would
gain is predicted in `rewrites/row_forms.py`.
"""

from dataclasses import dataclass

import numpy as np

from onnxq.refine.rewrites.choice import RegionForms, RewriteChoice, worth_the_cost
from onnxq.refine.step import RewriteTechnique
from onnxq.refine.techniques.per_token_scales import unrotated_forms
from onnxq.storage.table import Rewrite


@dataclass(frozen=True)
class RotationConstants:
    """The tuned constants of the choice of rotations."""

    forgone_share: float = 0.06
    """What all the regions that go without a rotation may together add to the outputs' noise. It is 0.25 dB."""


CONSTANTS = RotationConstants()


def _choose(choice: RewriteChoice) -> list[Rewrite]:
    """Smoothing, centring and per-token scales, with rotations where they pay. Empty if that is nowhere."""
    if not any(forms.gains_by_rotation for forms in choice.regions):
        return []
    noise = choice.output_noise
    noise_left = np.array([_noise_left_by_rotation(forms) for forms in choice.regions])
    savings = (noise.by_region + noise.standard_errors) * (1 - noise_left)
    costs = np.array([_multiply_adds(forms, choice) for forms in choice.regions], float)
    noise_with_all = noise.from_others + noise.by_region @ noise_left
    is_rotated = worth_the_cost(savings, costs, CONSTANTS.forgone_share * noise_with_all)
    if not is_rotated.any():
        return []
    chosen = unrotated_forms(choice, noise_with_all, is_rotated)
    for index in np.flatnonzero(is_rotated):
        chosen[index] = choice.regions[index].rotated
    return choice.rewrites(chosen)


TECHNIQUE = RewriteTechnique("rotations", _choose)


def _noise_left_by_rotation(forms: RegionForms) -> float:
    """As a share of the region's noise without one."""
    return forms.rotated.noise / forms.per_token.noise if forms.gains_by_rotation else 1


def _multiply_adds(forms: RegionForms, choice: RewriteChoice) -> int:
    """Those of a region's rotation, over all the calibration data."""
    positions = choice.channels[forms.region.anchor.name].positions
    return forms.region.channels * (forms.rotated.block or 1) * positions
