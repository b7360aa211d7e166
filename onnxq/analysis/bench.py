"""Everything that work on one model needs: its prepared form, its samples, and its judges."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from onnxq.analysis.cluster import Cluster, Job, Summary
from onnxq.analysis.judge import Judge
from onnxq.analysis.tally import Judging
from onnxq.data.batch import Batch
from onnxq.data.samples import Samples, Selection
from onnxq.errors import Error
from onnxq.graph.ir import Model
from onnxq.passes.prepare import prepare, runnable
from onnxq.passes.probe import Probe
from onnxq.passes.workload import watch_multiply_adds
from onnxq.recipe import Recipe
from onnxq.runtime.rows import rows_are_samples
from onnxq.runtime.session import Runtime

_FEW = 8  # samples that the summary's error is taken on, where none are set aside
# Every eighth run, so that they come from all over data that is sorted by class.
_SET_ASIDE = range(7, 8 * 64, 8)
_CONFIRMING = range(0, _SET_ASIDE.stop, 2)
_VERIFIED_RUNS = 2
_LEAST_PREPARED_DB = 40  # reordered float arithmetic is near 100 dB, and an FP16 source near 55
_LEAST_REQUANTIZED_DB = 15  # a last digit can move a value across a rounding boundary


@dataclass
class Bench:
    source: Model
    prepared: Model
    recipe: Recipe
    runtime: Runtime = field(default_factory=Runtime)
    cluster: Cluster | None = None
    files: list[Path] = field(default_factory=list)
    """All that was read, which no output may replace."""
    samples: Samples | None = None
    selection: Selection = field(default_factory=Selection)
    judge: Judge | None = None
    """For the summary and for budgets."""
    judged_on: str | None = None
    """One of "evaluation", "set aside" and "calibration"."""
    multiply_adds: dict[str, float] = field(default_factory=dict)
    _refining_judge: Judge | None = None
    _started: Iterator[Batch] | None = None

    @property
    def refining_judge(self) -> Judge:
        """It never sees the evaluation samples, which so stay a fair test of its choices."""
        assert self._refining_judge is not None
        return self._refining_judge

    def confirming_judge(self) -> Judge | None:
        """A second opinion on a search that went by the samples set aside, from four times as many of the others."""
        if self.judged_on != "set aside":
            return None
        assert self.samples is not None and self.judge is not None
        judging = replace(self.judge.judging, metric=None)
        return Judge(runnable(self.source), self.samples.selected(Selection(only=_CONFIRMING)), self.runtime, judging)

    def gather(self, job: Job[Summary]) -> Summary:
        """One pass over the calibration samples, here or on the cluster."""
        assert self.samples is not None
        if self.cluster is not None:
            return self.cluster.gather(job, self.samples, self.selection, self.runtime)
        batches, self._started = self._started or self.samples.selected(self.selection), None
        return job(self.samples.batched(batches), self.runtime)

    def take_samples(
        self, data: Any, eval_data: Any, judging: Judging, searching: bool, labels_path: Sequence[Path] = ()
    ) -> None:
        """A search must be judged on samples that did not calibrate."""
        if data is None and eval_data is None:
            return
        reference, refining = runnable(self.source), self.recipe.refine != "none"
        if data is not None:
            sets_aside = refining or self.recipe.set_aside or (searching and eval_data is None)
            repeated = sets_aside or self.recipe.all_tensors
            samples = self.samples = open_samples(data, reference, self.runtime, repeated, labels_path)
            self.files += samples.files
            judged = self._set_aside(samples) if sets_aside else self._first_few(samples)
            if refining or eval_data is None:
                self.judge = Judge(reference, judged, self.runtime, judging)
                self._refining_judge = self.judge.by_sqnr()
        if eval_data is not None:
            evaluation = open_samples(eval_data, reference, self.runtime, False, labels_path)
            self.judge, self.judged_on = Judge(reference, evaluation, self.runtime, judging), "evaluation"
            self.files += evaluation.files
            judging.require_label_count(evaluation)
        assert self.judge is not None
        self.verify(self.judge)

    def require_label_count(self) -> None:
        """Once calibration has read all the data, where that is what the labels belong to."""
        if self.judge is not None and self.samples is not None and self.judged_on != "evaluation":
            self.judge.judging.require_label_count(self.samples)

    def verify(self, judge: Judge) -> None:
        """Preparation must keep the outputs. The same runs count the layers' multiply-adds."""
        quantized = any(node.op == "QuantizeLinear" for node in self.prepared.nodes())
        least = _LEAST_REQUANTIZED_DB if quantized else _LEAST_PREPARED_DB
        for fold in (True, False):
            if not fold:
                self.prepared = prepare(self.source, self.recipe, fold=False)
            probe = Probe(self.prepared)
            for output in list(probe.model.graph.outputs):
                probe.watch(output.name, output)
            layers = watch_multiply_adds(probe)
            stream = probe.stream(islice(judge.batches(), _VERIFIED_RUNS), self.runtime, "", optimized=False)
            runs = [dict(values) for _, values in stream]
            counts = {x.name: factor * sum(float(run[x].sum()) for run in runs) for x, factor in layers.items()}
            self.multiply_adds = {name: count / len(runs) for name, count in counts.items()}
            result = judge.tally(runs, Judging())
            if result.sqnr_db >= least:
                return
        raise Error(
            f"{self.source.label}: preparing it changed {result.worst.name!r}: got {result.sqnr_db:.1f} dB, expected "
            f"{least} or more. Export it in FP32 with opset {self.prepared.opset}, which needs no conversion"
        )

    def _first_few(self, samples: Samples) -> list[Batch]:
        stream = iter(samples)
        head = [next(stream)]
        head += islice(stream, max(_FEW // head[0].count - 1, 0))
        self._started, self.judged_on = chain(head, stream), "calibration"
        return head

    def _set_aside(self, samples: Samples) -> Iterable[Batch]:
        aside = samples.selected(Selection(only=_SET_ASIDE))
        head = list(islice(aside, 2))
        if len(head) < 2:  # so few that calibration needs them all
            self.judged_on = "calibration"
            return samples
        self.selection, self.judged_on = Selection(without=_SET_ASIDE), "set aside"
        return chain(head, aside)


def open_samples(data: Any, model: Model, runtime: Runtime, repeated: bool, ignored: Sequence[Path] = ()) -> Samples:
    return Samples(data, model.graph.inputs, partial(rows_are_samples, model, runtime), repeated, ignored)
