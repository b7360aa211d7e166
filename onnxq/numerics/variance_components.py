"""Estimating the noise of each of many sources, from a few runs that each let in all of them with known signs.

Run r gives the output sum over sources of signs[r, source] * error[source]. The errors of different sources are nearly
orthogonal, so the products of two runs' outputs are about signs @ diag(noises) @ signs.T. That is linear in the noises.

Plain least squares would let the largest source blur all the others. So the runs are mixed until they are expected to
be uncorrelated, which confines a large source to one of the mixtures, and the noises are fitted again. A few such
rounds approach the maximum likelihood.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxq.numerics.arrays import Array

_ROUNDS = 5
_FLOOR = 0.02  # of all the noise. It is spread over the sources for the mixing, as none is known to have no noise


@dataclass(frozen=True)
class Experiment:
    """Some runs of one sample, each as its difference from one more run."""

    signs: Array
    """[runs, sources]"""
    products: Array
    """[runs, runs]: the dot products of their outputs."""

    def equations(self, expected_noises: Array) -> Array:
        """A row for each pair of mixtures: the coefficients of the noises, and last the product that was measured."""
        variances, directions = np.linalg.eigh((self.signs * expected_noises) @ self.signs.T)
        is_informative = variances > 1e-12 * variances[-1]
        mixing = (directions[:, is_informative] / np.sqrt(variances[is_informative])).T
        signs = mixing @ self.signs
        products = mixing @ self.products @ mixing.T
        first, second = np.triu_indices(len(signs))
        weights = np.where(first == second, np.sqrt(0.5), 1)  # a square varies twice as much as a product
        return np.column_stack([signs[first] * signs[second], products[first, second]]) * weights[:, None]


def fit_noises(experiments: Sequence[Experiment]) -> tuple[Array, Array]:
    """Each source's noise, which is never negative, and its standard error."""
    from scipy.optimize import nnls  # slow to import

    sources = experiments[0].signs.shape[1]
    mean_noise = np.mean([np.trace(one.products) / np.square(one.signs).sum() for one in experiments])
    if not 0 < mean_noise < np.inf:
        return np.zeros(sources), np.zeros(sources)
    expected = np.full(sources, mean_noise)
    for _ in range(_ROUNDS):
        equations = np.concatenate([one.equations(expected) for one in experiments])
        coefficients = equations[:, :-1] * expected  # in units of what is expected, so that all are of one size
        measured = equations[:, -1]
        ratios = nnls(coefficients, measured, maxiter=30 * sources)[0]
        units = expected
        noises = ratios * units
        expected = noises + _FLOOR * max(noises.mean(), _FLOOR * mean_noise)

    residuals = measured - coefficients @ ratios
    variances = np.square(np.linalg.pinv(coefficients)) @ np.square(residuals)  # White's estimate
    degrees_of_freedom = max(len(measured) - np.count_nonzero(ratios), 1)
    return noises, units * np.sqrt(variances * len(measured) / degrees_of_freedom)
