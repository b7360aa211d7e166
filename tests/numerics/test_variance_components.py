"""Each source's noise from runs with random signs, against the noises that were put in."""

import numpy as np
import pytest

from onnxq.numerics.variance_components import Experiment, fit_noises


def experiments(noises, samples, seed, values=200):
    random = np.random.default_rng(seed)
    for _ in range(samples):
        errors = random.normal(size=(len(noises), values)) * np.sqrt(noises / values)[:, None]
        signs = random.choice([-1.0, 1.0], (12, len(noises)))
        signs = signs[1:] - signs[0]
        outputs = signs @ errors
        yield Experiment(signs, outputs @ outputs.T)


@pytest.mark.parametrize("seed", range(5))
def test_small_sources_are_seen_beside_ones_a_thousand_times_as_large(seed):
    noises = np.full(40, 0.1)
    noises[:5] = 1000, 300, 1, 1, 1
    found, standard_errors = fit_noises(list(experiments(noises, 8, seed)))
    assert found[:5] == pytest.approx(noises[:5], rel=0.3)
    assert found[5:].max() < 0.4
    assert np.mean(np.abs(found - noises) < 3 * standard_errors) > 0.8


def test_no_noise_gives_zeros():
    assert not np.any(fit_noises(list(experiments(np.zeros(20), 2, seed=0))))
