"""Timing two models in turns, so that whatever else the machine does slows both alike."""

from collections.abc import Callable

import numpy as np

from onnxq.numerics.arrays import Array
from onnxq.numerics.intervals import median_ratio
from onnxq.progress import bar
from onnxq.results.speed import Speed

Turn = Callable[[int], float]
"""Takes the turn with this number, and returns the milliseconds of one run."""
FEWEST_TURNS = 6


def in_turns(first: Turn, second: Turn, count: int) -> Array:
    """Milliseconds as [2, count]. The two go first alternately, as whichever does finds the caches colder."""
    sides = (first, second)
    times = np.zeros((2, count))
    for turn in bar("timing", "turns", range(count)):
        order = (0, 1) if turn % 2 == 0 else (1, 0)
        for side in order:
            times[side, turn] = sides[side](turn)
    return times


def speed_of(times: Array, *, runtime: str, device: str, baseline: str, batch_size: int) -> Speed:
    """The figures for what `in_turns` measured, with the baseline first."""
    baseline_ms, quantized_ms = np.median(times, 1).tolist()
    speedup, low, high = median_ratio(times[0], times[1])
    return Speed(
        runtime=runtime,
        device=device,
        baseline=baseline,
        baseline_ms=baseline_ms,
        quantized_ms=quantized_ms,
        speedup=speedup,
        speedup_low=low,
        speedup_high=high,
        turns=times.shape[1],
        batch_size=batch_size,
    )
