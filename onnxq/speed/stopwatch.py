"""Timing by the wall clock, which includes copying the inputs and outputs."""

from collections.abc import Sequence
from time import perf_counter

from onnxq.data.batch import Batch
from onnxq.data.samples import spread
from onnxq.evaluation.pairing import retyped
from onnxq.graph.ir import Model
from onnxq.numerics.arrays import Array
from onnxq.results.speed import Speed
from onnxq.runtime.ort_backends import PlainBackend, Runtime
from onnxq.runtime.runner import Runner
from onnxq.speed.turns import FEWEST_TURNS, Turn, in_turns, speed_of

_MOST_TURNS = 200
_SHORTEST_TURN_SECONDS = 0.001
_LONGEST_TURN_SECONDS = 0.05


class RunnerTimer:
    """Times runners of any backend against one baseline."""

    def __init__(self, baseline: Runner, batches: Sequence[Batch]) -> None:
        """It tries the baseline, to find how many batches fill a turn and how often they must be repeated."""
        run_seconds = min(_milliseconds(baseline, batches[:1]) for _ in range(2)) / 1000
        most_batches = max(int(_LONGEST_TURN_SECONDS / run_seconds), 1)
        self.batches = [batches[index] for index in spread(len(batches), most_batches)]
        self._repeats = max(int(_SHORTEST_TURN_SECONDS / run_seconds / len(self.batches)), 1)
        self._turn_seconds = run_seconds * len(self.batches) * self._repeats
        self._baseline = baseline

    def times(self, runner: Runner, batches: Sequence[Batch], seconds: float) -> Array:
        """What `in_turns` measures in about this long. `batches` are `self.batches`, as the runner takes them."""
        baseline_turn = self._turn(self._baseline, self.batches)
        other_turn = self._turn(runner, batches)
        # The first runs of each shape allocate memory and choose kernels.
        for warm_up in (baseline_turn, other_turn, other_turn):
            warm_up(0)
        affordable = int(seconds / 2 / self._turn_seconds)
        return in_turns(baseline_turn, other_turn, min(max(affordable, FEWEST_TURNS), _MOST_TURNS))

    def _turn(self, runner: Runner, batches: Sequence[Batch]) -> Turn:
        repeated = list(batches) * self._repeats
        return lambda _: _milliseconds(runner, repeated)


class Stopwatch:
    """Times models against one FP32 baseline, in plain onnxruntime sessions."""

    def __init__(self, baseline: Model, batches: Sequence[Batch], runtime: Runtime) -> None:
        self._provider = runtime.provider
        self._backend = PlainBackend(runtime, never_cut=True)
        self._timer = RunnerTimer(self._backend.open(baseline), batches)

    def speed(self, model: Model, seconds: float) -> Speed:
        """A model's speed, measured for about this long."""
        runner = self._backend.open(model)
        batches = [retyped(batch, model) for batch in self._timer.batches]
        times = self._timer.times(runner, batches, seconds)
        batch_size = batches[0].count
        return speed_of(times, runtime="onnxruntime", device=self._provider, baseline="fp32", batch_size=batch_size)


def _milliseconds(runner: Runner, batches: Sequence[Batch]) -> float:
    """The mean time of one run."""
    start = perf_counter()
    for batch in batches:
        runner.run(batch.feed, batch.label)
    return 1000 * (perf_counter() - start) / len(batches)
