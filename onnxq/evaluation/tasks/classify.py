"""Classification: how often the top class is FP32's."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from onnxq.evaluation.criteria import unmasked
from onnxq.evaluation.tasks.base import Evidence, Example, Scorer, Task, is_float
from onnxq.graph.layers import AVERAGE_POOLS
from onnxq.numerics.arrays import Array
from onnxq.numerics.hits import Hits, flip_factors
from onnxq.results.comparison import TaskScore

_POOLING = (*AVERAGE_POOLS, "GlobalMaxPool", "ReduceMean", "Gather", "Flatten")
_FEW_CLASSES = 32


@dataclass(frozen=True)
class Classify(Task):
    """One class for each sample, or for each token."""

    name = "classify"
    measure = "of the top classes are the same as FP32's"
    layouts = "scores as [N, classes] or [N, tokens, classes], one score as [N, 1], or class indices as [N]"
    bad_under = 90.0
    good_from = 95.0

    output: str
    threshold: float | None
    """What a single score is compared with. None where the output holds indices."""

    @classmethod
    def fitted(cls, evidence: Evidence) -> Self | None:
        fitting = [name for name, values in evidence.outputs.items() if _fits(values)]
        if not fitting:
            return None
        output = next(filter(evidence.holds_scores, fitting), None)
        if output is None:
            return cls(fitting[0], threshold=None)
        return cls(output, threshold=0.5 if evidence.last_op(output) == "Sigmoid" else 0.0)

    def is_certain(self, evidence: Evidence) -> bool:
        """Whether it is the only answer, and ends in a softmax or in a pooled head whose values look like logits."""
        values = evidence.outputs[self.output]
        others = [name for name in evidence.outputs if name != self.output and evidence.last_op(name) != "ArgMax"]
        has_many_rows = values.ndim > 2 and values.size > max(values.shape)
        if others or has_many_rows:
            return False
        last_op = evidence.last_op(self.output)
        if last_op in ("Softmax", "LogSoftmax", "ArgMax"):
            return True
        is_pooled = any(node.kind in _POOLING for node in evidence.history(self.output))
        if not is_pooled or last_op not in ("Gemm", "Add", "Conv", *AVERAGE_POOLS):
            return False
        rows = [sample.reshape(-1) for sample in evidence.values(self.output)]
        return len({row.size for row in rows}) == 1 and _look_like_logits(np.array(rows, float))

    @property
    def outputs(self) -> list[str]:
        return [self.output]

    def scorer(self) -> Scorer:
        return _TopClasses(self)

    def scores(self, values: Array, mask: Array | None) -> Array:
        """A row of scores for each answer. A single score becomes two classes, mirrored about the threshold."""
        if values.ndim == 4 or (values.ndim == 3 and values.shape[-1] == 1):
            values = values.reshape(len(values), -1)
        values = unmasked(values, mask)
        if values.ndim and values.shape[-1] > 1:
            return values
        return np.stack([2 * (self.threshold or 0) - values, values], -1)


def as_logits(scores: Array, reference: Array) -> Array:
    """A classifier's scores, with a final Softmax undone.

    That hides the error of all the samples but the few near a boundary, which are too few to choose anything by.
    """
    are_probabilities = scores.shape[-1] > 1 and reference.min() >= 0 and np.allclose(reference.sum(-1), 1, atol=1e-3)
    if not are_probabilities:
        return scores
    logits = np.log(np.maximum(scores, np.finfo(np.float32).tiny), dtype=np.float32)
    return logits - logits.mean(-1, keepdims=True)


class _TopClasses(Scorer):
    def __init__(self, task: Classify) -> None:
        self._task = task
        self._hits = Hits()

    def add(self, example: Example, outputs: Mapping[str, Array]) -> None:
        task = self._task
        has_scores = task.threshold is not None
        read = task.scores if has_scores else unmasked
        want = read(example.outputs[task.output], example.mask)
        got = read(outputs[task.output], example.mask)
        if want.shape != got.shape or np.isnan(got).any():
            answers_shape = want.shape[:-1] if has_scores else want.shape
            self._hits.add(np.zeros(answers_shape, bool), example.continues)
        elif has_scores:
            self._hits.add(want.argmax(-1) == got.argmax(-1), example.continues, flip_factors(want, got))
        else:
            self._hits.add(want == got, example.continues)

    def result(self) -> TaskScore | str:
        if not self._hits.tries:
            return "the mask leaves no position"
        return self._task.score(self._hits.interval(), self._hits.samples)


def _fits(values: Array) -> bool:
    if not is_float(values):
        return values.dtype.kind in "biu" and values.ndim <= 2
    return values.size > 0 and (values.ndim <= 3 or (values.ndim == 4 and values.shape[2:] == (1, 1)))


def _look_like_logits(rows: Array) -> bool:
    """Whether one entry of a row stands out as training on classes makes it, which it does not in an embedding."""
    classes = rows.shape[1]
    if classes < 2 or not np.isfinite(rows).all() or not rows.std(1).all():
        return False
    if classes >= _FEW_CLASSES:
        scores = (rows - rows.mean(1, keepdims=True)) / rows.std(1, keepdims=True)
        # The largest of that many normal values is under sqrt(2 ln n) standard deviations.
        by_chance = math.sqrt(2 * math.log(classes))
        lowest = -np.median(scores.min(1))
        return bool(np.median(scores.max(1)) > max(by_chance, lowest) + 1)
    second, first = np.sort(rows)[:, -2:].T
    has_clear_winner = np.median(first - second) > 2
    # Cross-entropy never moves a row's mean, so that stays small beside the differences within the row.
    return bool(has_clear_winner and rows.mean(1).std() < 0.25 * np.median(rows.std(1)))
