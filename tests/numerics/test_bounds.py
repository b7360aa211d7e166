"""The lower bound on SQNR."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxq.numerics.sqnr_bound import sqnr_lower_bound, tail_exponent


@given(st.integers(0, 999))
def test_the_margin_for_chance_is_the_bootstraps(seed):
    rng = np.random.default_rng(seed)
    signals = rng.uniform(1, 9, 200)
    noises = signals * rng.exponential(0.01, 200)
    judged, fresh = (rng.integers(200, size=(1000, count)) for count in (200, 1000))
    ratios = [noises[draws].sum(1) / signals[draws].sum(1) for draws in (judged, fresh)]
    expected = -10 * np.log10(noises.sum() / signals.sum() * np.quantile(ratios[1] / ratios[0], 0.95))
    assert sqnr_lower_bound(noises, signals) == pytest.approx(expected, abs=0.12)


def test_samples_that_differ_only_in_length_need_little_margin():
    signals = np.arange(1.0, 20)
    assert 19.8 < sqnr_lower_bound(signals / 100, signals) < 20
    assert sqnr_lower_bound(np.array([0.01]), np.ones(1)) < 17
    assert sqnr_lower_bound(np.array([np.inf, np.nan]), np.ones(2)) == -np.inf


@pytest.mark.parametrize("exponent", [0.1, 0.5])
def test_the_tail_of_a_power_law(exponent):
    assert tail_exponent(np.random.default_rng(0).random(8000) ** -exponent) == pytest.approx(exponent, rel=0.1)
