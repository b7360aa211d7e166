"""Top-1 accuracy against the user's labels."""

from collections.abc import Sequence
from dataclasses import replace

from onnxq.data.labels import class_indices
from onnxq.errors import Error
from onnxq.evaluation.criteria import Criteria, Outputs, unmasked
from onnxq.evaluation.reference import ReferenceRun
from onnxq.numerics.arrays import Array, as_array
from onnxq.numerics.metrics import HitRate
from onnxq.results.comparison import Accuracy, Comparison

_SHIFTS = (0, 1, -1)


class TopOne:
    """How often each of the two models gives the labelled class."""

    def __init__(self, labels: Array, criteria: Criteria, answers: Sequence[str]) -> None:
        self._labels, self._criteria, self._answers, self._classes = labels, criteria, answers, 0
        self._quantized = HitRate()
        self._fp32 = {shift: HitRate() for shift in _SHIFTS}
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
                self._quantized.add(unmasked(quantized == labels, mask))
                for shift, hits in self._fp32.items():
                    hits.add(unmasked(fp32 + shift == labels, mask))
                return
        shapes = ", ".join(str(list(want.shape)) for want, _ in pairs)
        raise Error(f"labels: got {list(labels.shape)} for {batch.label}, expected them to fit an output: {shapes}")

    def fill(self, result: Comparison) -> Comparison:
        """The result with both accuracies. Labels that are off by one are refused."""
        fp32, quantized = self._fp32[0].percent, self._quantized.percent
        if fp32 is None or quantized is None:
            return result
        for shift, fix in (
            (1, "They seem to count from 1: subtract 1"),
            (-1, "The model seems to have an extra class 0: add 1"),
        ):
            hits = self._fp32[shift]
            has_room = self._labels.min() > 0 if shift > 0 else self._labels.max() + 1 != self._classes
            if has_room and hits.hits > 2 * self._fp32[0].hits + 2 and 3 * hits.hits > hits.count:
                raise Error(
                    f"labels: FP32 gets {fp32:.1f}% of them right, and {hits.percent:.1f}% when shifted by one. {fix}"
                )
        is_chance = fp32 <= 110 / self._classes if self._classes else not fp32
        warnings = [f"FP32 gets only {fp32:.1f}% of the labels right, as guessing would. Check their order"]
        return replace(result, accuracy=Accuracy(fp32, quantized), warnings=warnings if is_chance else [])

    def _require_in_range(self) -> None:
        if (largest := self._labels.max()) >= self._classes:
            fix = ". If they count from 1, subtract 1" if largest == self._classes else ""
            raise Error(f"labels: got class {largest}, expected one from 0 to {self._classes - 1}{fix}")
