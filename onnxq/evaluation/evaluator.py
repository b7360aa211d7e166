"""Scoring many models at their outputs, against a reference that runs only once."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import chain

import numpy as np

from onnxq.data.batch import Batch
from onnxq.data.disk_cache import DiskCache
from onnxq.evaluation.accumulator import ErrorAccumulator
from onnxq.evaluation.contender import Contender, Observed, needs_free_run, run_as_observed
from onnxq.evaluation.criteria import Criteria, Outputs
from onnxq.evaluation.observer import Observer, contender_on
from onnxq.evaluation.reference import OutputLayout, Reference, ReferenceRun
from onnxq.evaluation.stress import Stress, StressSource
from onnxq.evaluation.tasks.base import Task
from onnxq.evaluation.tasks.classify import Classify, as_logits
from onnxq.evaluation.tasks.language import Language, probability_weighted
from onnxq.graph.ir import Model
from onnxq.numerics.arrays import Array
from onnxq.numerics.signal import SignalAndNoise
from onnxq.results.comparison import Comparison
from onnxq.runtime.ort_backends import Runtime
from onnxq.runtime.parallel import run_each
from onnxq.runtime.runner import Backend


@dataclass(frozen=True)
class Evaluator:
    """Some samples with the FP32 model's outputs for them, which are kept on disk."""

    runs: Iterable[ReferenceRun]
    layout: OutputLayout
    criteria: Criteria
    runtime: Runtime
    """What runs the FP32 model."""
    backend: Backend
    """What runs the models that are judged."""
    origin: str
    """Where its samples are from: "evaluation", "set aside" or "calibration"."""
    task: Task | str = ""
    """The task whose score is measured, or why there is none."""
    stress: Stress = field(default_factory=Stress)
    logits_task: Language | Classify | None = None
    """Set if the outputs surely are logits. Refinement goes by it, whichever task the user named."""

    @staticmethod
    def of(
        model: Model,
        batches: Iterable[Batch],
        runtime: Runtime,
        criteria: Criteria,
        origin: str,
        *,
        backend: Backend | None = None,
    ) -> "Evaluator":
        """Run the FP32 `model` on `runtime`. Other models are judged on `backend`, or by default on `runtime` too."""
        reference = Reference(model, criteria)
        runs = DiskCache(reference.runs_for(batches, runtime)).filled()
        task, criteria = reference.task_for(runs)
        return Evaluator(
            runs=runs,
            layout=reference.layout,
            criteria=criteria,
            runtime=runtime,
            backend=backend or runtime,
            origin=origin,
            task=task,
            logits_task=reference.logits_task(runs),
        )

    @property
    def token_logits(self) -> str | None:
        """A language model's output, which refinement weighs by the tokens' probabilities."""
        return self.logits_task.output if isinstance(self.logits_task, Language) else None

    def with_stress(self, model: Model, source: StressSource) -> "Evaluator":
        """With the FP32 `model`'s results for the made-up samples that the lower bound needs."""
        if not source:
            return self
        reference = Reference(model, self.criteria)
        get_runner = cache(lambda: self.runtime.open(reference.model))
        return replace(self, stress=source.stress(reference, get_runner, self.criteria.output_mask))

    def followed_by(self, model: Model, batches: Iterable[Batch]) -> "Evaluator":
        """With samples that calibrate after its own. The FP32 `model` runs on each only when it is first read."""
        more = Reference(model, self.criteria).runs_for(batches, self.runtime)
        criteria = replace(self.criteria, metric=None)
        return replace(self, runs=DiskCache(chain(self.runs, more)), criteria=criteria, origin="calibration")

    def without_task(self) -> "Evaluator":
        return replace(self, task="")

    def only_sqnr(self) -> "Evaluator":
        """For searches that go by SQNR, which then pay for no other figure."""
        return replace(self, criteria=self.criteria.only_mask(), task="")

    def batches(self) -> Iterator[Batch]:
        return (run.batch for run in self.runs)

    def contender(self, model: Model, free_outputs: bool = False) -> Contender:
        """A model rewired for the simulation, for a caller that runs it itself. FP16 is not rounded.

        With `free_outputs`, the outputs that a choice decides are wanted even if nothing scores the answers.
        """
        decided = self.layout.decided if free_outputs else ()
        return Contender(model, self.layout, needs_free_run(self.criteria, self.task, decided))

    def score(self, model: Model) -> Comparison:
        """All of a model's figures, with their bounds."""
        observed = self.observe(model, chain(self.runs, self.stress.runs))
        errors = self.accumulate(observed)
        errors.add_stress(self.stress, observed)
        return errors.result()

    def observe(self, model: Model, runs: Iterable[ReferenceRun]) -> Iterator[Observed]:
        """What a finished model gives on the backend for each run."""
        runs_free = needs_free_run(self.criteria, self.task, self.layout.decided)
        contender = contender_on(self.backend, model, self.layout, runs_free=runs_free)
        return self._observe(contender, self.backend, runs)

    def best_possible(self) -> Comparison:
        """The figures of a model with no error, whose bounds are the most that these samples can show."""
        return self.accumulate(run_as_observed(run) for run in self.runs).result()

    def noises(self, model: Model) -> Array:
        """Each sample's share of the worst output's noise, relative to its whole signal.

        It serves the searches, so it always runs the simulation, and takes models whose remainder is FP32.
        """
        observed = self._observe(self.contender(model), self.runtime, self.runs)
        return self._weighed_errors(observed).sample_noises()

    def by_run(self, noises: Array) -> Array | None:
        """What `noises` gave, added up for each run. None if a sample spans several runs, as a decoder's steps do."""
        sizes = [run.batch.count for run in self.runs]
        if sum(sizes) == len(noises):
            return np.add.reduceat(noises, np.cumsum(sizes) - sizes)
        return noises if len(noises) == len(sizes) else None

    @cached_property
    def signals(self) -> dict[str, SignalAndNoise]:
        """The signal in each tensor and part, as `noises` takes it."""
        return self._weighed_errors(map(run_as_observed, self.runs)).by_tensor()

    def weighed(self, run: ReferenceRun, outputs: Outputs) -> Outputs:
        """A model's outputs for a run, as refinement judges them."""
        task = self.logits_task
        if task is None or outputs[task.output].shape != run.outputs[task.output].shape:
            return outputs
        weigh = probability_weighted if isinstance(task, Language) else as_logits
        return outputs | {task.output: weigh(outputs[task.output], run.outputs[task.output])}

    def accumulate(self, observed: Iterable[Observed]) -> ErrorAccumulator:
        """The errors of a model's outputs, for all the runs or for the first few."""
        errors = ErrorAccumulator(self.layout, self.criteria, self.task)
        for expected, got in zip(self.runs, observed, strict=False):
            errors.add(expected, got)
        return errors

    def _weighed_errors(self, observed: Iterable[Observed]) -> ErrorAccumulator:
        errors = ErrorAccumulator(self.layout, self.criteria.only_mask())
        for run, got in zip(self.runs, observed, strict=True):
            expected = replace(run, outputs=self.weighed(run, run.outputs))
            errors.add(expected, replace(got, held=self.weighed(run, got.held)))
        return errors

    def _observe(self, contender: Contender, backend: Backend, runs: Iterable[ReferenceRun]) -> Iterator[Observed]:
        """Batches run in parallel where they can: in onnxruntime, and if none needs the state of the one before."""
        if isinstance(backend, Runtime) and not self.criteria.state:
            results = run_each(contender.model, backend, contender.batches(runs), lambda _, outputs: outputs)
            yield from contender.observed(results)
        else:
            yield from Observer(contender, backend).observe(runs)
