"""Metrics that know what the outputs mean. Each takes in one run at a time, and fills one field of a `Comparison`."""

from dataclasses import replace
from typing import Protocol

from onnxq.errors import Error, one_line
from onnxq.evaluation.criteria import Criteria, Metric, Outputs, unmasked
from onnxq.evaluation.reference import ReferenceRun
from onnxq.numerics.arrays import Array, as_array
from onnxq.numerics.metrics import HitRate
from onnxq.results.comparison import Accuracy, Comparison


class TaskMetric(Protocol):
    """A running score of a model's outputs against the reference's."""

    def add(self, expected: ReferenceRun, outputs: Outputs) -> None: ...

    def fill(self, result: Comparison) -> Comparison: ...


def task_metrics(criteria: Criteria) -> list[TaskMetric]:
    """A new accumulator for each metric that the criteria ask for."""
    metrics: list[TaskMetric] = [] if criteria.labels is None else [_TopOne(criteria.labels, criteria)]
    return metrics if criteria.metric is None else [*metrics, _UserMetric(criteria.metric)]


class _TopOne:
    def __init__(self, labels: Array, criteria: Criteria) -> None:
        self._labels, self._criteria, self._hits = labels, criteria, (HitRate(), HitRate())

    def add(self, expected: ReferenceRun, outputs: Outputs) -> None:
        batch, mask = expected.batch, self._criteria.mask_of(expected.batch)
        pairs = [(as_array(values), as_array(outputs[name])) for name, values in expected.outputs.items()]
        labels = self._labels[batch.first : batch.first + batch.count]
        if len(labels) < batch.count:
            raise Error(f"labels: got {len(self._labels)}, expected one for each sample, and there is a {batch.label}")
        for pair in pairs:
            is_scores = pair[0].dtype.kind == "f" and pair[0].size > labels.size
            if is_scores and labels.size == len(labels):  # a classifier may end in [N, classes, 1, 1]
                pair = tuple(x.reshape(len(labels), -1) if x.size == len(labels) * max(x.shape) else x for x in pair)  # type: ignore[assignment]
            guesses = [values.argmax(-1) if is_scores else values for values in pair]
            if (is_scores or pair[0].dtype.kind in "iu") and guesses[0].size == guesses[1].size == labels.size:
                if is_scores and labels.max() >= pair[0].shape[-1]:
                    raise Error(f"labels: got class {labels.max()}, expected one from 0 to {pair[0].shape[-1] - 1}")
                for share, guess in zip(self._hits, guesses, strict=True):
                    share.add(unmasked(guess.reshape(labels.shape) == labels, mask))
                return
        shapes = ", ".join(str(list(want.shape)) for want, _ in pairs)
        raise Error(f"labels: got {list(labels.shape)} for {batch.label}, expected them to fit an output: {shapes}")

    def fill(self, result: Comparison) -> Comparison:
        fp32, quantized = (hits.percent for hits in self._hits)
        return result if fp32 is None or quantized is None else replace(result, accuracy=Accuracy(fp32, quantized))


class _UserMetric:
    def __init__(self, function: Metric) -> None:
        self._function = function
        self._runs: tuple[list[Outputs], list[Outputs]] = ([], [])

    def add(self, expected: ReferenceRun, outputs: Outputs) -> None:
        self._runs[0].append(expected.outputs)
        self._runs[1].append(outputs)

    def fill(self, result: Comparison) -> Comparison:
        score = self._function(*self._runs)
        try:
            return replace(result, metric=float(score))
        except (TypeError, ValueError) as cause:
            raise Error(f"metric: got {one_line(repr(score))} from it, expected one number") from cause
