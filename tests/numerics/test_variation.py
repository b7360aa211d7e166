"""The streaming sum of squares, against numpy's variance."""

import numpy as np
import pytest

from onnxq.numerics.variation import Variation
from tests.nets import normal


def variance_of(samples, masks=None):
    variation = Variation()
    added = [variation.add(sample, mask) for sample, mask in zip(samples, masks or [None] * len(samples), strict=True)]
    return sum(part.squares for part in added) / sum(part.freedom for part in added)


def test_each_position_has_its_own_mean():
    samples = normal(9, 4, 3) + 100 * normal(4, 3, seed=2)
    assert variance_of(samples) == pytest.approx(samples.astype(float).var(0, ddof=1).mean())


def test_positions_along_an_axis_that_varies_share_a_mean():
    samples = [normal(length, 3, seed=length) + np.arange(3) for length in (2, 5, 1, 4)]
    assert variance_of(samples) == pytest.approx(np.concatenate(samples).var(0, ddof=1).mean())


def test_samples_of_different_ranks_share_one_mean_and_masked_values_are_left_out():
    samples = [normal(2, 3), normal(5, seed=2)]
    kept = np.concatenate([samples[0].ravel(), samples[1][:4]])
    assert variance_of(samples, [None, np.arange(5) < 4]) == pytest.approx(kept.astype(float).var(ddof=1))
