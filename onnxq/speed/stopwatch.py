"""Timing two models in turns, so that whatever else the machine does slows both alike."""

from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter

import numpy as np

from onnxq.data.batch import Batch
from onnxq.data.samples import spread
from onnxq.evaluation.compare import retyped
from onnxq.graph.ir import Model
from onnxq.numerics.arrays import Array
from onnxq.numerics.intervals import median_ratio
from onnxq.progress import bar
from onnxq.results.speed import Speed
from onnxq.runtime.session import Runtime, Session

Turn = Callable[[int], float]
"""Takes the turn with this number, and returns the milliseconds of one run."""
FEWEST_TURNS = 6
_MOST_TURNS = 200
_SHORTEST_TURN, _LONGEST_TURN = 0.001, 0.05  # in seconds


class Stopwatch:
    """Times models against one baseline, in onnxruntime sessions with the default options."""

    def __init__(self, baseline: Model, batches: Sequence[Batch], runtime: Runtime) -> None:
        self._runtime, self._session = runtime, Session(baseline, runtime, exact=False, whole=True)
        one_run = min(_milliseconds(self._session, batches[:1]) for _ in range(2)) / 1000
        self._batches = [batches[index] for index in spread(len(batches), max(int(_LONGEST_TURN / one_run), 1))]
        self._repeats = max(int(_SHORTEST_TURN / one_run / len(self._batches)), 1)
        self._turn_seconds = one_run * len(self._batches) * self._repeats

    def speed(self, model: Model, seconds: float) -> Speed:
        """A model's speed, measured for about this long."""
        other = Session(model, self._runtime, exact=False, whole=True)
        runs = (self._session, self._batches), (other, [retyped(batch, model) for batch in self._batches])
        first, second = (partial(_turn, session, batches, self._repeats) for session, batches in runs)
        for turn in (first, second, second):  # the first runs of each shape allocate memory and choose kernels
            turn(0)
        turns = min(max(int(seconds / 2 / self._turn_seconds), FEWEST_TURNS), _MOST_TURNS)
        device, batch_size = self._runtime.provider, self._batches[0].count
        return speed_of("onnxruntime", device, "fp32", in_turns(first, second, turns), batch_size)


def in_turns(first: Turn, second: Turn, count: int) -> Array:
    """Milliseconds as [2, count]. The two go first alternately, as whichever does finds the caches colder."""
    times = np.zeros((2, count))
    for turn in bar("timing", "turns", range(count)):
        for side in (turn % 2, 1 - turn % 2):
            times[side, turn] = (first, second)[side](turn)
    return times


def speed_of(runtime: str, device: str, baseline: str, times: Array, batch_size: int) -> Speed:
    """The figures for what `in_turns` measured, with the baseline first."""
    baseline_ms, quantized_ms = np.median(times, 1).tolist()
    speedup, low, high = median_ratio(*times)
    return Speed(runtime, device, baseline, baseline_ms, quantized_ms, speedup, low, high, times.shape[1], batch_size)


def _turn(session: Session, batches: list[Batch], repeats: int, _: int) -> float:
    return _milliseconds(session, batches * repeats)


def _milliseconds(session: Session, batches: Sequence[Batch]) -> float:
    start = perf_counter()
    for batch in batches:
        session.run(batch.feed, batch.label)
    return 1000 * (perf_counter() - start) / len(batches)
