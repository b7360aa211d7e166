"""Block Hadamard rotations, which spread each large value over a block of channels (QuaRot, arXiv 2404.00456)."""

import numpy as np

from onnxq.numerics.arrays import Array

BLOCKS = (64, 16)
"""Powers of four, so that the entries, ±1 / sqrt(block), are exact in FP16."""


def block_for(channels: int) -> int | None:
    """The widest block that divides the number of channels, if any does."""
    return next((block for block in BLOCKS if channels % block == 0), None)


def hadamard(block: int) -> Array:
    """[block, block]: Sylvester's Hadamard matrix, scaled so that it is its own inverse."""
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < block:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix / np.float32(np.sqrt(block))


def rotated(values: Array, block: int) -> Array:
    """`values`, [..., channels], with each block of channels rotated."""
    blocks = values.reshape(-1, block)
    return (blocks @ hadamard(block)).reshape(values.shape)
