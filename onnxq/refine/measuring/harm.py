"""How much noise each of many error sources causes at the outputs, from far fewer runs than there are sources.

One sample is run a dozen times, each time with every error let in faintly and with a random sign. Faint errors add up
linearly, and those of different sources are nearly orthogonal. So the squared distance between two runs' outputs is

    sum over sources of (sign in one run - sign in the other) ** 2 * the source's noise

Twelve runs give 66 such equations, and least squares solves those of a few samples for the noises.
"""

import math
from collections.abc import Mapping, Sequence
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


@dataclass(frozen=True)
class HarmConstants:
    """The constants of the measurement."""

    runs_per_sample: int = 12
    """How often each sample is run. Each pair of those runs gives one equation."""
    faintness: float = 2.0**-7
    """How much of each error is let in: enough to stand out from float32's own, too little to change later rounding."""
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
class _Design:
    """The runs of one sample, and the pairs of them to compare."""

    signs: Array
    """[runs, unknowns]"""
    first: Array
    """Each pair's first run."""
    second: Array

    @staticmethod
    def of(unknowns: int, random: np.random.Generator) -> "_Design":
        runs = CONSTANTS.runs_per_sample
        if unknowns < runs:  # so few are let in one at a time, and each is compared with a last run that has none
            return _Design(np.eye(unknowns + 1, unknowns), np.arange(unknowns), np.full(unknowns, unknowns))
        first, second = np.triu_indices(runs, 1)
        return _Design(random.choice([-1.0, 1.0], (runs, unknowns)), first, second)

    def equations(self, distances: Array) -> Array:
        """One row for each pair: the coefficients of the unknowns, and last the pair's squared distance."""
        coefficients = np.square(self.signs[self.first] - self.signs[self.second])
        at_full_size = distances[self.first, self.second] / CONSTANTS.faintness**2
        return np.column_stack([coefficients, at_full_size])


@dataclass(frozen=True)
class _System:
    """The equations of one output, as `_Design.equations` gives them, and its signal in one sample."""

    equations: Array
    signal: float

    @property
    def mean_noise(self) -> float:
        return self.equations[:, -1].mean() / self.signal

    def solved(self) -> Harms:
        """The noises that explain the distances best and are not negative."""
        from scipy.optimize import nnls  # slow to import

        coefficients = self.equations[:, :-1]
        distances = self.equations[:, -1] / self.signal
        rows, unknowns = coefficients.shape
        unit = distances.max() or 1.0
        noises = unit * nnls(coefficients, distances / unit, maxiter=30 * unknowns)[0]
        residuals = distances - coefficients @ noises
        variances = np.square(np.linalg.pinv(coefficients)) @ np.square(residuals)  # White's estimate
        degrees_of_freedom = max(rows - np.count_nonzero(noises), 1)
        return Harms(noises, np.sqrt(variances * rows / degrees_of_freedom))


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
        self._runner = runtime.open(self._contender.model)

    def measure(self, least_samples: int, without: Sequence[int] = ()) -> Harms:
        """The harm of each source. Those in `without` are left out, so that they do not drown the others."""
        active = np.setdiff1d(np.arange(self._source_count), without)
        unknowns = min(len(active), CONSTANTS.most_unknowns)
        bundles = np.arange(len(active)) * unknowns // len(active)  # each active source's unknown
        random = np.random.default_rng(0)
        equations: dict[str, list[Array]] = {}
        signals: dict[str, list[float]] = {}
        for run in bar("measuring each layer's harm", "samples", self._samples(least_samples, unknowns)):
            design = _Design.of(unknowns, random)
            amounts = np.zeros((len(design.signs), self._source_count), np.float32)
            amounts[:, active] = CONSTANTS.faintness * design.signs[:, bundles]
            excerpts = self._excerpts(run)
            for name, distances in self._distances(run, amounts, excerpts).items():
                equations.setdefault(name, []).append(design.equations(distances))
                signals.setdefault(name, []).append(excerpts[name].signal)

        systems = [
            _System(np.concatenate(equations[name]), float(np.mean(signals[name])))
            for name in signals
            if any(signals[name])
        ]
        harms = Harms(np.zeros(self._source_count), np.zeros(self._source_count))
        if systems:
            by_bundle = max(systems, key=lambda system: system.mean_noise).solved()
            bundle_sizes = np.bincount(bundles)
            harms.noises[active] = (by_bundle.noises / bundle_sizes)[bundles]
            harms.standard_errors[active] = (by_bundle.standard_errors / bundle_sizes)[bundles]
        return harms

    def _samples(self, least_samples: int, unknowns: int) -> list[ReferenceRun]:
        """The samples to run. If there are too few for the unknowns, some are run again with other signs."""
        equations_per_sample = math.comb(CONSTANTS.runs_per_sample, 2)
        needed = math.ceil(CONSTANTS.equations_per_unknown * unknowns / equations_per_sample)
        runs = list(islice(self._evaluator.runs, max(least_samples, needed)))
        return list(islice(cycle(runs), max(len(runs), needed)))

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

    def _distances(self, run: ReferenceRun, amounts: Array, excerpts: Mapping[str, _Excerpt]) -> dict[str, Array]:
        """For each tensor that is judged, the squared distances between the runs. `amounts` has a row for each run."""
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
        return {name: _squared_distances([result[name] for result in results]) for name in in_every_run}


def _evenly_spread(count: int) -> slice:
    """The stride is odd, so that it does not meet only some of the channels."""
    return slice(None, None, (count // CONSTANTS.most_values) | 1)


def _largest(values: Array) -> Array | slice:
    most = CONSTANTS.most_values
    if values.size <= most:
        return slice(None)
    return np.argpartition(np.abs(values), -most)[-most:]


def _squared_distances(runs: Sequence[Array]) -> Array:
    """[runs, runs], over the values that are finite in all the runs."""
    stacked = np.stack(runs)
    stacked = stacked[:, np.isfinite(stacked).all(0)]
    deviations = stacked - stacked[0]
    products = deviations @ deviations.T
    squares = np.diag(products)
    return squares[:, None] + squares - 2 * products
