"""Leaving in float the regions of a model that measure slower when quantized on this machine."""

from collections.abc import Callable

import numpy as np

from onnxq.graph.ir import Model
from onnxq.passes.candidate import Candidate
from onnxq.passes.layer_groups import layer_groups
from onnxq.progress import bar
from onnxq.results.summary import SLOWER
from onnxq.speed.engines import EngineStopwatch
from onnxq.speed.stopwatch import Stopwatch

_REGION_COUNTS = (4, 12)  # the layers are cut into this many regions, in each round
_SECONDS = 0.6  # for one trial
LEAST_SPEEDUP = 1.005
"""What the low end of an interval must reach. Two sessions of one model can differ by this much."""


def tune(
    candidate: Candidate, finish: Callable[[Candidate], Model], against: Callable[[Model], Stopwatch | EngineStopwatch]
) -> Candidate:
    """Leave a region in float if that makes the whole model faster. At least one layer stays quantized.

    A region is a stretch of neighbouring layers, as each border between the two types costs conversions. Only whole
    models are timed: a node's own time leaves those out. Large regions are tried first, and then smaller ones.
    `against` gives a stopwatch that times other models against the given one.
    """
    groups = layer_groups(candidate)
    counts = sorted({min(count, len(groups)) for count in _REGION_COUNTS})
    regions = [set(part.tolist()) for count in counts for part in np.array_split(np.arange(len(groups)), count)]

    def variant(in_float: set[int]) -> Candidate:
        return candidate.keeping_float({name: SLOWER for index in in_float for name in groups[index].names})

    slower: set[int] = set()
    stopwatch = against(finish(candidate))
    for region in bar("tuning", "regions", regions):
        # A small region inside a large one that went to float is tried quantized again.
        tried = slower - region if region <= slower else slower | region
        if len(tried) < len(groups):
            model = finish(variant(tried))
            if stopwatch.speed(model, _SECONDS).speedup_low > LEAST_SPEEDUP:
                slower = tried
                stopwatch = against(model)
    return variant(slower)
