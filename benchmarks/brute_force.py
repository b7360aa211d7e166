"""Heavy-tailed data, and the entropy searches done the slow way over all of it."""

import numpy as np
from scipy.stats import entropy

HEAVY_TAILS = {
    "student": lambda random, shape: random.standard_t(4, shape),
    "laplace": lambda random, shape: random.laplace(size=shape),
    "lognormal": lambda random, shape: -random.lognormal(0, 0.8, shape),
    "rectified": lambda random, shape: np.maximum(random.standard_t(5, shape), 0),
}


def draw(kind, shape):
    return HEAVY_TAILS[kind](np.random.default_rng(3), shape).astype(np.float32)


def brute_force_kl(values):
    counts, edges = np.histogram(np.abs(values), 2048, (0, np.abs(values).max()))
    counts[0] = counts[1]
    divergences = []
    for kept in range(128, 2049):
        p = counts[:kept].astype(float)
        level = np.arange(kept) * 128 // kept
        filled = p > 0
        q = filled * (np.bincount(level, p) / np.maximum(np.bincount(level, filled), 1))[level]
        p[-1] += counts[kept:].sum()
        divergences.append(entropy(p, q))
    return edges[2048 - np.argmin(divergences[::-1])]


def brute_force_tvm(values):
    largest = np.abs(values).max()
    counts, edges = np.histogram(values, 8001, (-largest, largest))

    def smoothed(bins):
        empty = bins == 0
        return np.where(empty, 1e-4, bins - 1e-4 * empty.sum() / max((~empty).sum(), 1))

    divergences = {}
    for reach in range(127, 4001):
        kept = counts[4000 - reach : 4001 + reach].astype(float)
        p = kept.copy()
        level = np.minimum(np.arange(len(kept)) // (len(kept) // 255), 254)
        p[0] += counts[: 4000 - reach].sum()
        p[-1] += counts[4001 + reach :].sum()
        q = (p > 0) * (np.bincount(level, kept) / np.maximum(np.bincount(level, kept > 0), 1))[level]
        divergences[edges[4001 + reach]] = entropy(smoothed(p), smoothed(q))
    return min(divergences, key=divergences.get)
