"""Top-1 accuracy against the user's labels."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxq.data.labels import class_indices
from onnxq.errors import Error
from onnxq.evaluation.criteria import Criteria, Outputs
from onnxq.evaluation.reference import ReferenceRun
from onnxq.numerics.arrays import Array, as_array
from onnxq.numerics.hits import Hits, flip_factors
from onnxq.results.comparison import Accuracy, Comparison

_SHIFTS = (0, 1, -1)
_IGNORED = -100  # the label of a position that has none, in PyTorch and in transformers


class TopOne:
    """How often each of the two models gives the labelled class."""

    def __init__(self, labels: Array, criteria: Criteria, answers: Sequence[str]) -> None:
        self._labels, self._criteria, self._answers, self._classes = labels, criteria, answers, 0
        self._same = Hits()
        self._lost = Hits()
        self._gained = Hits()
        self._fp32 = {shift: Hits() for shift in _SHIFTS}
        """With the labels as they are, and one lower or higher."""

    def add(self, expected: ReferenceRun, outputs: Outputs) -> None:
        batch, mask = expected.batch, self._criteria.mask_of(expected.batch)
        pairs = [(as_array(expected.outputs[name]), as_array(outputs[name])) for name in self._answers]
        self._labels = class_indices(self._labels, [want for want, _ in pairs], batch.count)
        labels = self._labels[batch.first : batch.first + batch.count]
        if len(labels) < batch.count:
            raise Error(f"labels: got {len(self._labels)}, expected one for each sample, and there is a {batch.label}")
        for want, got in pairs:
            is_scores = want.dtype.kind == "f" and want.size > labels.size
            if is_scores and labels.size == len(labels) and want.size == got.size == len(labels) * max(want.shape):
                want, got = (x.reshape(len(labels), -1) for x in (want, got))  # it may end in [N, classes, 1, 1]
            guesses = [values.argmax(-1) if is_scores else values for values in (want, got)]
            if (is_scores or want.dtype.kind in "iu") and guesses[0].size == guesses[1].size == labels.size:
                if is_scores and not self._classes:
                    self._classes = want.shape[-1]
                    self._require_in_range()
                fp32, quantized = (guess.reshape(labels.shape) for guess in guesses)
                factors = flip_factors(want, got).reshape(labels.shape) if is_scores else None
                self._count(labels, fp32, quantized, factors, mask, continues=not batch.samples)
                return
        shapes = ", ".join(str(list(want.shape)) for want, _ in pairs)
        raise Error(f"labels: got {list(labels.shape)} for {batch.label}, expected them to fit an output: {shapes}")

    def fill(self, result: Comparison) -> Comparison:
        """The result with both accuracies. Labels that are off by one are refused."""
        fp32 = self._fp32[0].percent
        if fp32 is None:
            return result
        lowest = self._labels[self._labels != _IGNORED].min()
        for shift, fix in (
            (1, "They seem to count from 1: subtract 1"),
            (-1, "The model seems to have an extra class 0: add 1"),
        ):
            hits = self._fp32[shift]
            has_room = lowest > 0 if shift > 0 else self._labels.max() + 1 != self._classes
            if has_room and hits.hits > 2 * self._fp32[0].hits + 2 and 3 * hits.hits > hits.tries:
                raise Error(
                    f"labels: FP32 gets {fp32:.1f}% of them right, and {hits.percent:.1f}% when shifted by one. {fix}"
                )
        is_chance = fp32 <= 110 / self._classes if self._classes else not fp32
        warnings = [f"FP32 gets only {fp32:.1f}% of the labels right, as guessing would. Check their order"]
        right = self._fp32[0].hits - self._lost.hits + self._gained.hits
        accuracy = Accuracy(fp32, 100 * right / self._fp32[0].tries, 100 * self._largest_drop())
        return replace(result, accuracy=accuracy, warnings=warnings if is_chance else [])

    def _count(
        self, labels: Array, fp32: Array, quantized: Array, factors: Array | None, mask: Array | None, continues: bool
    ) -> None:
        counted = labels != _IGNORED
        if mask is not None and labels.shape[: mask.ndim] == mask.shape:
            counted[mask == 0] = False
        for row in range(len(labels)):
            places = row, np.asarray(counted[row])
            truth, first, second = labels[places], fp32[places], quantized[places]
            self._same.add(first == second, continues, None if factors is None else factors[places])
            self._lost.add((first == truth) & (second != truth), continues)
            self._gained.add((first != truth) & (second == truth), continues)
            for shift, hits in self._fp32.items():
                hits.add(first + shift == truth, continues)

    def _largest_drop(self) -> float:
        """The high end of the drop's interval, by Newcombe's method. It is at most the share of answers that change."""
        lost, gained = self._lost.interval(), self._gained.interval()
        paired = lost.score - gained.score + math.hypot(lost.high - lost.score, gained.score - gained.low)
        return min(paired, 1 - self._same.interval().low)

    def _require_in_range(self) -> None:
        if (least := self._labels.min(initial=0, where=self._labels != _IGNORED)) < 0:
            raise Error(
                f"labels: got class {least}, expected one from 0 to {self._classes - 1}, or {_IGNORED} for no label"
            )
        if (largest := self._labels.max()) >= self._classes:
            fix = ". If they count from 1, subtract 1" if largest == self._classes else ""
            raise Error(f"labels: got class {largest}, expected one from 0 to {self._classes - 1}{fix}")
