"""How much noise each of many error sources causes at the outputs, from far fewer runs than there are sources.

One sample is run a dozen times, each time with every error let in faintly and with a random sign. Faint errors add up
linearly, so twelve runs give 66 equations. `numerics/variance_components.py` solves those of a few samples.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxq.evaluation.accumulator import judged_values
from onnxq.evaluation.contender import Observed
from onnxq.evaluation.evaluator import Evaluator
from onnxq.evaluation.reference import ReferenceRun
from onnxq.graph.ir import Model
from onnxq.numerics.arrays import Array
from onnxq.numerics.variance_components import Experiment, fit_noises
from onnxq.passes.perturb import ErrorSource, perturbed
from onnxq.progress import bar
from onnxq.runtime.parallel import map_in_threads, plan_threads


@dataclass(frozen=True)
class HarmConstants:
    """The constants of the measurement."""

    runs_per_sample: int = 12
    """How often each sample is run. Each pair of those runs gives one equation."""
    faintness: float = 2.0**-7
    """How much of each error is let in: enough to stand out from float32's own, too little to change later rounding."""
    least_samples: int = 3
    equations_per_unknown: int = 3
    """Samples are added, or used again, until there are this many."""
    most_unknowns: int = 256
    """More sources than this are measured in bundles of neighbours, which bounds the runs."""
    most_values: int = 1 << 17
    """About how many values of one output are kept from one run."""


CONSTANTS = HarmConstants()


@dataclass(frozen=True)
class Harms:
    """Each source's noise in the worst output, relative to that output's signal."""

    noises: Array
    standard_errors: Array


@dataclass(frozen=True)
class _Excerpt:
    """The values of an output that stand for all of it."""

    indices: Array
    signal: float


class HarmMeter:
    """A float model with its sources of error, ready to measure."""

    def __init__(self, model: Model, sources: Sequence[ErrorSource], evaluator: Evaluator) -> None:
        model, self._amounts_input = perturbed(model, sources)
        self._evaluator = evaluator
        self._contender = evaluator.contender(model)
        self._source_count = len(sources)
        self._parallel_runs, runtime = plan_threads(model, evaluator.runtime)
        self._runner = runtime.open(self._contender.model, in_order=True)

    def measure(self, least_samples: int, sample_noises: Array | None = None) -> Harms:
        """The harm of each source. With the quantized model's noise in each sample, the noisy ones are preferred."""
        unknowns = min(self._source_count, CONSTANTS.most_unknowns)
        bundles = np.arange(self._source_count) * unknowns // self._source_count  # each source's unknown
        equations_per_sample = math.comb(CONSTANTS.runs_per_sample, 2)
        needed = math.ceil(CONSTANTS.equations_per_unknown * unknowns / equations_per_sample)
        draws = _draws(self._run_noises(sample_noises), max(least_samples, needed, CONSTANTS.least_samples))
        random = np.random.default_rng(0)
        experiments: dict[str, list[Experiment]] = {}
        signals: dict[str, list[float]] = {}
        for run, weight in bar("measuring each layer's harm", "samples", self._drawn(draws), total=len(draws)):
            signs = _signs(unknowns, random)
            amounts = (CONSTANTS.faintness * signs[:, bundles]).astype(np.float32)
            excerpts = self._excerpts(run)
            for name, products in self._products(run, amounts, excerpts).items():
                at_full_size = weight * products / CONSTANTS.faintness**2
                experiments.setdefault(name, []).append(Experiment(signs[1:] - signs[0], at_full_size))
                signals.setdefault(name, []).append(excerpts[name].signal)

        mean_signals = {name: float(np.mean(values)) for name, values in signals.items() if any(values)}
        if not mean_signals:
            return Harms(np.zeros(self._source_count), np.zeros(self._source_count))
        worst = max(mean_signals, key=lambda name: _mean_square(experiments[name]) / mean_signals[name])
        noises, standard_errors = fit_noises(experiments[worst])
        divisors = np.bincount(bundles) * mean_signals[worst]
        return Harms((noises / divisors)[bundles], (standard_errors / divisors)[bundles])

    def _run_noises(self, sample_noises: Array | None) -> Array:
        """How much each run should be preferred. They are alike where the samples' noises cannot tell."""
        by_run = None if sample_noises is None else self._evaluator.by_run(sample_noises)
        if by_run is None or not 0 < by_run.sum() < np.inf:
            return np.ones(sum(1 for _ in self._evaluator.runs))
        return by_run

    def _drawn(self, draws: Sequence[tuple[int, float]]) -> Iterator[tuple[ReferenceRun, float]]:
        for index, run in enumerate(self._evaluator.runs):
            yield from ((run, weight) for drawn, weight in draws if drawn == index)

    def _excerpts(self, run: ReferenceRun) -> dict[str, _Excerpt]:
        """For each tensor that is judged, the values to compare the runs by."""
        evaluator = self._evaluator
        weighed = evaluator.weighed(run, run.outputs)
        reference = Observed(weighed, weighed, dict(enumerate(run.choices)))
        excerpts = {}
        for name, values in judged_values(evaluator.layout, evaluator.criteria, run, reference).items():
            sums = evaluator.signals[name]
            unmasked = np.flatnonzero(values > sums.floor)
            if name == evaluator.token_logits:
                # Nearly all weighted logits are zero, so the largest hold the signal of all.
                indices = unmasked[_largest(values[unmasked])]
                represented = len(unmasked)
            else:
                indices = unmasked[_evenly_spread(len(unmasked))]
                represented = len(indices)
            excerpts[name] = _Excerpt(indices, sums.signal_per_value * represented)
        return excerpts

    def _products(self, run: ReferenceRun, amounts: Array, excerpts: Mapping[str, _Excerpt]) -> dict[str, Array]:
        """For each tensor that is judged, what `_products_of` gives. `amounts` has a row for each run."""
        evaluator = self._evaluator
        (batch,) = self._contender.batches([run])

        def run_with(run_amounts: Array) -> dict[str, Array]:
            outputs = self._runner.run(batch.feed | {self._amounts_input: run_amounts}, batch.label)
            (observed,) = self._contender.observed([outputs])
            del outputs
            observed = replace(observed, held=evaluator.weighed(run, observed.held))
            judged = judged_values(evaluator.layout, evaluator.criteria, run, observed)
            return {name: values[excerpts[name].indices].astype(np.float64) for name, values in judged.items()}

        results = list(map_in_threads(run_with, amounts, self._parallel_runs))
        in_every_run = [name for name in results[0] if all(name in result for result in results)]
        return {name: _products_of([result[name] for result in results]) for name in in_every_run}


def _signs(unknowns: int, random: np.random.Generator) -> Array:
    """[runs, unknowns]. A few unknowns are let in one at a time, after a first run that has none."""
    if unknowns < CONSTANTS.runs_per_sample:
        return np.eye(unknowns + 1, unknowns, -1)
    return random.choice([-1.0, 1.0], (CONSTANTS.runs_per_sample, unknowns))


def _mean_square(experiments: Sequence[Experiment]) -> float:
    return float(np.mean([np.trace(experiment.products) for experiment in experiments]))


def _draws(noises: Array, count: int) -> list[tuple[int, float]]:
    """Runs drawn in proportion to their noise, each with the weight that makes its errors stand for an average run's.

    A few samples often hold most of the noise, as those near a classifier's boundary do. One may be drawn repeatedly.
    """
    marks = (np.arange(count) + 0.5) / count * noises.sum()
    drawn = np.searchsorted(np.cumsum(noises), marks)
    return [(int(index), float(noises.mean() / noises[index])) for index in drawn]


def _evenly_spread(count: int) -> slice:
    """The stride is odd, so that it does not meet only some of the channels."""
    return slice(None, None, (count // CONSTANTS.most_values) | 1)


def _largest(values: Array) -> Array | slice:
    most = CONSTANTS.most_values
    if values.size <= most:
        return slice(None)
    return np.argpartition(np.abs(values), -most)[-most:]


def _products_of(runs: Sequence[Array]) -> Array:
    """The dot products of the later runs' differences from the first, over the values that are finite in all."""
    stacked = np.stack(runs)
    stacked = stacked[:, np.isfinite(stacked).all(0)]
    differences = stacked[1:] - stacked[0]
    return differences @ differences.T
