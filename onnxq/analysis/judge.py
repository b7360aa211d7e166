"""Judging models at their outputs, against a reference that runs only once."""

from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from typing import Any

from onnxq.analysis.comparison import Comparison
from onnxq.analysis.parts import Parts
from onnxq.analysis.tally import Expected, Judging, Outputs, Tally
from onnxq.data.batch import Batch
from onnxq.data.spool import Spool
from onnxq.errors import Error, nearest
from onnxq.graph.ir import Model
from onnxq.passes.probe import Probe
from onnxq.runtime.lanes import run_each
from onnxq.runtime.session import Runtime


class Reference(Probe):
    """The float model, which also tells the parts of its outputs."""

    def __init__(self, model: Model, judging: Judging) -> None:
        super().__init__(model)
        inputs = [tensor.name for tensor in model.graph.inputs]
        if judging.output_mask not in (None, *inputs):
            mask = str(judging.output_mask)
            raise Error(f"--output-mask {mask!r} is no input of {model.label}. The nearest: {nearest(mask, inputs)}")
        self._parts = {output.name: Parts(self.model, output) for output in list(self.model.graph.outputs)}
        self.part_names = {name: parts.names for name, parts in self._parts.items()}
        for output in list(self.model.graph.outputs):
            self.watch(output.name, output)

    def expected(self, batch: Batch, values: Mapping[Any, Any]) -> Expected:
        owners = {name: parts.owners(values) for name, parts in self._parts.items()}
        return Expected(batch, {name: values[name] for name in self._parts}, owners)


class Judge:
    """Keeps the reference's outputs on disk, so that neither they nor its session take memory."""

    def __init__(self, model: Model, batches: Iterable[Batch], runtime: Runtime, judging: Judging) -> None:
        reference = Reference(model, judging)
        self.runtime, self.judging, self.part_names = runtime, judging, reference.part_names
        self.expected: Iterable[Expected] = Spool(
            reference.digests(batches, runtime, "running FP32", reference.expected)
        )
        self.samples = sum(expected.batch.count for expected in self.expected)

    def batches(self) -> Iterator[Batch]:
        return (expected.batch for expected in self.expected)

    def by_sqnr(self) -> "Judge":
        """The same samples, without the labels and the user's metric."""
        twin = copy(self)
        twin.judging = Judging(output_mask=self.judging.output_mask)
        return twin

    def portable(self, runtime: Runtime) -> "Judge":
        """With its samples in memory, to be sent to a cluster's workers."""
        twin = copy(self)
        twin.expected, twin.runtime = list(self.expected), runtime
        return twin

    def score(self, model: Model) -> Comparison:
        return self.tally(self._run(model))

    def tally_by_run(self, model: Model) -> Tally:
        """The spread between runs says how sure the SQNR is."""
        return self._fill(Tally(self.part_names, self.judging, by_run=True), self._run(model))

    def tally(self, runs: Iterable[Outputs], judging: Judging | None = None) -> Comparison:
        """Score outputs that were computed elsewhere, for the first batches or for all."""
        return self._fill(Tally(self.part_names, judging or self.judging), runs).result()

    def _run(self, model: Model) -> Iterator[Outputs]:
        return run_each(model, self.runtime, self.batches(), lambda _, outputs: outputs)

    def _fill(self, tally: Tally, runs: Iterable[Outputs]) -> Tally:
        for outputs, expected in zip(runs, self.expected, strict=False):
            tally.add(expected, {name: outputs[name] for name in self.part_names})
        return tally
