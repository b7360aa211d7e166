"""Per-token scales: each row of a product's input is divided by its largest magnitude at run time.

That is added work, so the regions that would gain least at the outputs keep a static scale. What a region would gain is
predicted in `rewrites/row_forms.py`.
"""

from dataclasses import dataclass

import numpy as np

from onnxq.numerics.arrays import Array
from onnxq.refine.rewrites.choice import RegionForms, RewriteChoice, worth_the_cost
from onnxq.refine.rewrites.pricing import InputForm
from onnxq.refine.step import RewriteTechnique
from onnxq.storage.table import Rewrite


@dataclass(frozen=True)
class PerTokenConstants:
    """The tuned constants of the choice of per-token scales."""

    forgone_share: float = 0.025
    """What all the regions that keep a static scale may together add to the outputs' noise. It is 0.1 dB."""
    standard_errors: int = 2
    """How many are added to each region's measured harm, as too few per-token scales cost far more than too many."""


CONSTANTS = PerTokenConstants()


def _choose(choice: RewriteChoice) -> list[Rewrite]:
    """Smoothing and centring, with per-token scales where they pay. Empty if that is nowhere."""
    if not any(forms.gains_by_token for forms in choice.regions):
        return []
    none_rotated = np.zeros(len(choice.regions), bool)
    chosen = unrotated_forms(choice, choice.output_noise.total, none_rotated)
    return choice.rewrites(chosen) if any(form.per_token for form in chosen) else []


TECHNIQUE = RewriteTechnique("per-token scales", _choose)


def unrotated_forms(choice: RewriteChoice, total_noise: float, is_rotated: Array) -> list[InputForm]:
    """For each region, its per-token form if that pays and else its static one. Rotated regions count for nothing."""
    noise = choice.output_noise
    harms = (noise.by_region + CONSTANTS.standard_errors * noise.standard_errors) * np.logical_not(is_rotated)
    savings = harms * [_noise_added_by_static_scale(forms) for forms in choice.regions]
    pays = worth_the_cost(savings, np.ones(len(savings)), CONSTANTS.forgone_share * total_noise)
    return [forms.per_token if wanted else forms.static for forms, wanted in zip(choice.regions, pays, strict=True)]


def _noise_added_by_static_scale(forms: RegionForms) -> float:
    """As a multiple of the region's noise with per-token scales."""
    return forms.static.noise / forms.per_token.noise - 1 if forms.gains_by_token else 0
