"""Scoring many models at their outputs, against a reference that runs only once."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from onnxq.data.batch import Batch
from onnxq.data.disk_cache import DiskCache
from onnxq.evaluation.accumulator import ErrorAccumulator
from onnxq.evaluation.criteria import Criteria, Outputs
from onnxq.evaluation.reference import Reference, ReferenceRun
from onnxq.graph.ir import Model
from onnxq.results.comparison import Comparison
from onnxq.runtime.parallel import run_each
from onnxq.runtime.session import Runtime


@dataclass(frozen=True)
class Evaluator:
    """Some samples with the FP32 model's outputs for them, which are kept on disk."""

    runs: Iterable[ReferenceRun]
    part_names: Mapping[str, Sequence[str]]
    criteria: Criteria
    runtime: Runtime
    origin: str
    """Where its samples are from: "evaluation", "set aside" or "calibration"."""

    @staticmethod
    def of(model: Model, batches: Iterable[Batch], runtime: Runtime, criteria: Criteria, origin: str) -> "Evaluator":
        reference = Reference(model, criteria)
        runs = DiskCache(reference.digests(batches, runtime, "running FP32", reference.run_of)).filled()
        return Evaluator(runs, reference.part_names, criteria, runtime, origin)

    def batches(self) -> Iterator[Batch]:
        return (run.batch for run in self.runs)

    def score(self, model: Model) -> Comparison:
        return self.accumulate(self.outputs_of(model)).result()

    def outputs_of(self, model: Model) -> Iterator[Outputs]:
        return run_each(model, self.runtime, self.batches(), lambda _, outputs: outputs)

    def accumulate(self, runs: Iterable[Outputs], by_run: bool = False) -> ErrorAccumulator:
        """The errors of a model's outputs, for all the batches or for the first few."""
        errors = ErrorAccumulator(self.part_names, self.criteria, by_run)
        for outputs, expected in zip(runs, self.runs, strict=False):
            errors.add(expected, {name: outputs[name] for name in self.part_names})
        return errors
