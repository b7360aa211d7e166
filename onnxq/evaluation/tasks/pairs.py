"""Telling the two texts of a pair apart, by their tokens alone."""

import numpy as np

from onnxq.evaluation.tasks.base import Example
from onnxq.numerics.arrays import Array


def pair_of(example: Example, ids: str) -> tuple[Array, Array] | None:
    """The positions of each text, or None if the sample is one text.

    A pair ends in a separator, and has the same token between its two texts.
    """
    tokens = example.feed[ids][0]
    real = np.flatnonzero(example.real_tokens(len(tokens)))
    if not len(real):
        return None
    separators = real[tokens[real] == tokens[real[-1]]]
    first = real[real < separators[0]]
    second = np.setdiff1d(real[real > separators[0]], separators)
    return (first, second) if len(first) and len(second) else None
