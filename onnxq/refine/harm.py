"""How much noise each of many error sources causes at the outputs, from far fewer runs than there are sources.

One sample is run a dozen times, each time with every error let in faintly and with a random sign. Faint errors add up
linearly, and those of different sources are nearly orthogonal. So the squared distance between two runs' outputs is

    sum over sources of (sign in one run - sign in the other) ** 2 * the source's noise

Twelve runs give 66 such equations, and least squares solves those of a few samples for the noises.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice

import numpy as np

from onnxq.evaluation.accumulator import judged_values
from onnxq.evaluation.contender import Observed
from onnxq.evaluation.evaluator import Evaluator
from onnxq.evaluation.reference import ReferenceRun
from onnxq.graph.ir import Model
from onnxq.numerics.arrays import Array
from onnxq.passes.perturb import ErrorSource, perturbed
from onnxq.progress import bar
from onnxq.runtime.parallel import map_in_threads, plan_threads

_RUNS_PER_SAMPLE = 12
_FAINT = 2.0**-7  # enough to stand out from float32's own error, and too little to change how later tensors round
_EQUATIONS_PER_SOURCE = 3
_MOST_UNKNOWNS = 256  # more sources than this are measured in bundles of neighbours
_MOST_VALUES = 1 << 17  # of one output in one run


@dataclass(frozen=True)
class Harms:
    """Each source's noise in the worst output, relative to that output's signal."""

    noises: Array
    standard_errors: Array


class HarmMeter:
    """A float model with its sources of error, ready to measure."""

    def __init__(self, model: Model, sources: Sequence[ErrorSource], evaluator: Evaluator) -> None:
        model, self._amounts = perturbed(model, sources)
        self._evaluator, self._contender, self._count = evaluator, evaluator.contender(model), len(sources)
        self._parallel_runs, runtime = plan_threads(model, evaluator.runtime)
        self._session = runtime.open(self._contender.model)

    def measure(self, least_samples: int, without: Sequence[int] = ()) -> Harms:
        """The harm of each source. Those in `without` are left out, so that they do not drown the others."""
        active = np.setdiff1d(np.arange(self._count), without)
        unknowns, random = min(len(active), _MOST_UNKNOWNS), np.random.default_rng(0)
        bundles = np.arange(len(active)) * unknowns // len(active)
        needed = math.ceil(_EQUATIONS_PER_SOURCE * unknowns / math.comb(_RUNS_PER_SAMPLE, 2))
        runs = list(islice(self._evaluator.runs, max(least_samples, needed)))
        equations: dict[str, list[Array]] = {}
        signals: dict[str, list[float]] = {}
        for run in bar("measuring each layer's harm", "samples", list(islice(cycle(runs), max(len(runs), needed)))):
            signs, (first, second) = _design(unknowns, random)
            amounts = np.zeros((len(signs), self._count), np.float32)
            amounts[:, active] = _FAINT * signs[:, bundles]
            for name, (signal, distances) in self._distances(run, amounts).items():
                rows = np.column_stack([np.square(signs[first] - signs[second]), distances[first, second] / _FAINT**2])
                equations.setdefault(name, []).append(rows)
                signals.setdefault(name, []).append(signal)
        harms = np.zeros((2, self._count))
        systems = [(np.concatenate(equations[name]), float(np.mean(x))) for name, x in signals.items() if any(x)]
        if systems:
            worst, signal = max(systems, key=lambda system: system[0][:, -1].mean() / system[1])
            harms[:, active] = (_solved(worst[:, :-1], worst[:, -1] / signal) / np.bincount(bundles))[:, bundles]
        return Harms(*harms)

    def _distances(self, run: ReferenceRun, amounts: Array) -> dict[str, tuple[float, Array]]:
        """For each tensor that is judged: its signal, and the squared distances between the runs."""
        (batch,), weighed = self._contender.batches([run]), self._evaluator.weighed(run, run.outputs)
        wanted = judged_values(
            self._evaluator.layout,
            self._evaluator.criteria,
            run,
            Observed(weighed, weighed, dict(enumerate(run.choices))),
        )
        kept, signals = {}, {}
        for name, wanted_values in wanted.items():
            sums = self._evaluator.signals[name]
            real = np.flatnonzero(wanted_values > sums.floor)
            is_weighed = name == self._evaluator.token_logits
            kept[name] = real[_kept_values(wanted_values[real], largest=is_weighed)]
            signals[name] = sums.signal_per_value * len(real if is_weighed else kept[name])

        def values(one: Array) -> dict[str, Array]:
            (observed,) = self._contender.observed([self._session.run(batch.feed | {self._amounts: one}, batch.label)])
            observed = replace(observed, held=self._evaluator.weighed(run, observed.held))
            judged = judged_values(self._evaluator.layout, self._evaluator.criteria, run, observed)
            return {name: x[kept[name]].astype(np.float64) for name, x in judged.items()}

        results, found = list(map_in_threads(values, amounts, self._parallel_runs)), {}
        for name in (name for name in results[0] if all(name in one for one in results)):
            stacked = np.stack([one[name] for one in results])
            stacked = stacked[:, np.isfinite(stacked).all(0)]
            deviations = stacked - stacked[0]
            products = deviations @ deviations.T
            squares = np.diag(products)
            found[name] = signals[name], squares[:, None] + squares - 2 * products
        return found


def _kept_values(values: Array, largest: bool) -> Array | slice:
    """Which of a tensor's values stand for all. Of weighted logits nearly all are zero, so there the largest do."""
    if largest and values.size > _MOST_VALUES:
        return np.argpartition(np.abs(values), -_MOST_VALUES)[-_MOST_VALUES:]
    return slice(None, None, (values.size // _MOST_VALUES) | 1)


def _design(unknowns: int, random: np.random.Generator) -> tuple[Array, tuple[Array, ...]]:
    """The signs as [runs, unknowns], and the pairs of runs to compare. A few sources are let in one at a time."""
    if unknowns < _RUNS_PER_SAMPLE:
        return np.eye(unknowns + 1, unknowns), (np.arange(unknowns), np.full(unknowns, unknowns))
    return random.choice([-1.0, 1.0], (_RUNS_PER_SAMPLE, unknowns)), np.triu_indices(_RUNS_PER_SAMPLE, 1)


def _solved(weights: Array, distances: Array) -> Array:
    """The noises that explain the distances best and are not negative, above their standard errors."""
    from scipy.optimize import nnls  # slow to import

    unit = distances.max() or 1.0
    noises = unit * nnls(weights, distances / unit, maxiter=30 * weights.shape[1])[0]
    variances = np.square(np.linalg.pinv(weights)) @ np.square(distances - weights @ noises)  # White's estimate
    return np.array([noises, np.sqrt(variances * len(weights) / max(len(weights) - np.count_nonzero(noises), 1))])
