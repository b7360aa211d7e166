"""Top-1 accuracy against the user's labels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxq.data.labels import class_indices
from onnxq.errors import Error
from onnxq.evaluation.criteria import Criteria, Outputs
from onnxq.evaluation.reference import ReferenceRun
from onnxq.numerics.arrays import Array, as_array
from onnxq.numerics.hits import Hits, flip_factors
from onnxq.results.comparison import Accuracy, Comparison

_SHIFTS = (0, 1, -1)  # how far the labels may be off from the model's classes
_IGNORED = -100  # the label of a position that has none, in PyTorch and in transformers


@dataclass(frozen=True)
class _Guesses:
    """Both models' classes, in the shape of the labels. The last two fields are set only for an output of scores."""

    fp32: Array
    quantized: Array
    flip_factors: Array | None = None
    classes: int = 0


class TopOne:
    """How often each of the two models gives the labelled class."""

    def __init__(self, labels: Array, criteria: Criteria, answers: Sequence[str]) -> None:
        self._labels = labels
        self._criteria = criteria
        self._answers = answers
        self._classes = 0
        """0 until an output of scores has shown how many there are."""
        self._same = Hits()
        self._lost = Hits()
        self._gained = Hits()
        self._fp32 = {shift: Hits() for shift in _SHIFTS}
        """FP32's hits with the labels as they are, and one lower or higher."""

    def add(self, expected: ReferenceRun, outputs: Outputs) -> None:
        """Count one batch, on the first output that fits its labels."""
        batch = expected.batch
        wanted = [as_array(expected.outputs[name]) for name in self._answers]
        self._labels = class_indices(self._labels, wanted, batch.count)
        if max(batch.numbers) >= len(self._labels):
            raise Error(f"labels: got {len(self._labels)}, expected one for each sample, and there is a {batch.label}")
        labels = self._labels[batch.numbers]
        for name, want in zip(self._answers, wanted, strict=True):
            guesses = _guesses(want, as_array(outputs[name]), labels)
            if guesses is None:
                continue
            if guesses.classes and not self._classes:
                self._classes = guesses.classes
                self._require_in_range()
            self._count(labels, guesses, self._criteria.mask_of(batch), continues=not batch.samples)
            return
        shapes = ", ".join(str(list(want.shape)) for want in wanted)
        raise Error(f"labels: got {list(labels.shape)} for {batch.label}, expected them to fit an output: {shapes}")

    def fill(self, result: Comparison) -> Comparison:
        """The result with both accuracies. Labels that are off by one are refused."""
        fp32 = self._fp32[0]
        if fp32.percent is None:
            return result
        if self._labels[self._labels != _IGNORED].min() > 0:
            self._refuse_if_shifted(1, "They seem to count from 1: subtract 1")
        if self._labels.max() + 1 != self._classes:
            self._refuse_if_shifted(-1, "The model seems to have an extra class 0: add 1")
        warnings = []
        chance_percent = 110 / self._classes if self._classes else 0  # a tenth over pure guessing
        if fp32.percent <= chance_percent:
            warnings = [f"FP32 gets only {fp32.percent:.1f}% of the labels right, as guessing would. Check their order"]
        right = fp32.hits - self._lost.hits + self._gained.hits
        accuracy = Accuracy(fp32.percent, 100 * right / fp32.tries, 100 * self._largest_drop())
        return replace(result, accuracy=accuracy, warnings=warnings)

    def _refuse_if_shifted(self, shift: int, fix: str) -> None:
        as_given = self._fp32[0]
        shifted = self._fp32[shift]
        if shifted.hits > 2 * as_given.hits + 2 and 3 * shifted.hits > shifted.tries:
            raise Error(
                f"labels: FP32 gets {as_given.percent:.1f}% of them right, and {shifted.percent:.1f}% when shifted by "
                f"one. {fix}"
            )

    def _count(self, labels: Array, guesses: _Guesses, mask: Array | None, *, continues: bool) -> None:
        counted = labels != _IGNORED
        if mask is not None and labels.shape[: mask.ndim] == mask.shape:
            counted[mask == 0] = False
        for row in range(len(labels)):
            places = row, np.asarray(counted[row])
            truth = labels[places]
            fp32 = guesses.fp32[places]
            quantized = guesses.quantized[places]
            factors = None if guesses.flip_factors is None else guesses.flip_factors[places]
            self._same.add(fp32 == quantized, continues, factors)
            self._lost.add((fp32 == truth) & (quantized != truth), continues)
            self._gained.add((fp32 != truth) & (quantized == truth), continues)
            for shift, hits in self._fp32.items():
                hits.add(fp32 + shift == truth, continues)

    def _largest_drop(self) -> float:
        """The high end of the drop's interval, by Newcombe's method. It is at most the share of answers that change."""
        lost = self._lost.interval()
        gained = self._gained.interval()
        paired = lost.score - gained.score + math.hypot(lost.high - lost.score, gained.score - gained.low)
        return min(paired, 1 - self._same.interval().low)

    def _require_in_range(self) -> None:
        least = self._labels.min(initial=0, where=self._labels != _IGNORED)
        if least < 0:
            raise Error(
                f"labels: got class {least}, expected one from 0 to {self._classes - 1}, or {_IGNORED} for no label"
            )
        largest = self._labels.max()
        if largest >= self._classes:
            fix = ". If they count from 1, subtract 1" if largest == self._classes else ""
            raise Error(f"labels: got class {largest}, expected one from 0 to {self._classes - 1}{fix}")


def _guesses(want: Array, got: Array, labels: Array) -> _Guesses | None:
    """The classes in one output of both models. None unless it has a class index or a row of scores for each label."""
    if want.dtype.kind in "iu" and want.size == got.size == labels.size:
        return _Guesses(want.reshape(labels.shape), got.reshape(labels.shape))
    holds_scores = want.dtype.kind == "f" and want.size > labels.size
    if not holds_scores:
        return None
    samples = len(labels)
    if labels.size == samples and want.size == got.size == samples * max(want.shape):  # such as [N, classes, 1, 1]
        want = want.reshape(samples, -1)
        got = got.reshape(samples, -1)
    fp32 = want.argmax(-1)
    quantized = got.argmax(-1)
    if not fp32.size == quantized.size == labels.size:
        return None
    return _Guesses(
        fp32=fp32.reshape(labels.shape),
        quantized=quantized.reshape(labels.shape),
        flip_factors=flip_factors(want, got).reshape(labels.shape),
        classes=want.shape[-1],
    )
