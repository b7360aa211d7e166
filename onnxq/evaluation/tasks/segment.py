"""Segmentation: the mean, over classes, of the overlap with FP32's regions."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from typing_extensions import Self

from onnxq.evaluation.tasks.base import Evidence, Example, Scorer, Task, are_probabilities
from onnxq.graph.layers import CONVOLUTIONS, REARRANGING_OPS
from onnxq.numerics.arrays import Array
from onnxq.numerics.intervals import JACKKNIFE_GROUPS, score_interval
from onnxq.results.comparison import TaskScore

_LEAST_SIDE = 4
_HEAD_OPS = ("ArgMax", "Softmax", "LogSoftmax", "Resize")


@dataclass(frozen=True)
class Segment(Task):
    """One class for each pixel."""

    name = "segment"
    measure = "overlap with FP32's regions (mean IoU)"
    layouts = "scores as [N, classes, H, W] or [N, H, W, classes], a mask as [N, 1, H, W], or a label map as [N, H, W]"
    limits = (80.0, 95.0)

    output: str
    class_axis: int
    threshold: float | None
    """What a single channel is compared with. None for a label map."""

    @classmethod
    def fitted(cls, evidence: Evidence) -> Self | None:
        for name, values in evidence.outputs.items():
            has_scores = evidence.holds_scores(name)
            if values.dtype.kind in "biuf" and values.ndim - has_scores in (3, 4):
                is_last = has_scores and _has_channels_last(values, evidence.examples[0].feed)
                threshold = 0.5 * are_probabilities(evidence.values(name)) if has_scores else None
                if min(values.shape[-3:-1] if is_last else values.shape[-2:]) > 1:
                    return cls(name, -1 if is_last else 1, threshold)
        return None

    def is_certain(self, evidence: Evidence) -> bool:
        values, last = evidence.outputs[self.output], evidence.last_op(self.output)
        if len(evidence.outputs) > 1 or min(self.labels(values).shape[-2:]) < _LEAST_SIDE:
            return False
        if last == "Sigmoid" and values.shape[self.class_axis] == 1:  # a depth map has values in between
            pixels = np.concatenate([one.reshape(-1) for one in evidence.values(self.output)])
            return bool(pixels.min() < 0.1 and pixels.max() > 0.9 and np.mean(np.abs(pixels - 0.5) > 0.4) > 0.9)
        nodes = list(evidence.history(self.output))
        before = next((x.kind for x in nodes if x.kind not in (*_HEAD_OPS, *REARRANGING_OPS)), "")
        if before not in (*CONVOLUTIONS, "Add"):  # attention has no convolution, and features have an activation
            return last == "ArgMax"
        if last == "Resize":  # images and flow fields are resized too, but have at most four channels
            sizes = [np.shape(x)[-2:] for x in evidence.examples[0].feed.values()]
            return values.shape[self.class_axis] > 4 and values.shape[-2:] in sizes
        has_image = any(np.ndim(x) >= 4 for x in evidence.examples[0].feed.values())
        return has_image and last in _HEAD_OPS

    @property
    def outputs(self) -> list[str]:
        return [self.output]

    def scorer(self) -> Scorer:
        return _Overlaps(self)

    def labels(self, values: Array) -> Array:
        if self.threshold is None:
            return values
        if values.shape[self.class_axis] == 1:
            return values.squeeze(self.class_axis) > self.threshold
        return values.argmax(self.class_axis)


class _Overlaps(Scorer):
    def __init__(self, task: Segment) -> None:
        self._task, self._samples, self._pixels = task, 0, 0
        self._rows: list[Array] = []
        """The sample, the class, its intersection and its union."""

    def add(self, example: Example, outputs: Mapping[str, Array]) -> None:
        want, got = (self._task.labels(side[self._task.output]) for side in (example.outputs, outputs))
        same = want[want == got] if want.shape == got.shape else want[:0]
        classes, both = np.unique(np.append(want, got), return_counts=True)
        shared = np.bincount(np.searchsorted(classes, same.reshape(-1)), minlength=len(classes))
        self._rows.append(np.stack([np.full(len(classes), self._samples), classes, shared, both - shared], 1))
        self._samples, self._pixels = self._samples + 1, self._pixels + want.size

    def result(self) -> TaskScore | str:
        samples, classes, shared, union = np.concatenate(self._rows).T
        classes = np.unique(classes, return_inverse=True)[1]

        def mean_iou(kept: Array) -> float:
            overlaps, unions = (np.bincount(classes, counts * kept[samples]) for counts in (shared, union))
            return float(np.mean(overlaps[unions > 0] / unions[unions > 0]))

        agree = float(100 * shared.sum() / self._pixels)
        share = score_interval(mean_iou, self._samples, self._pixels, JACKKNIFE_GROUPS)
        return self._task.score(share, self._samples, f"{agree:.2f}% of pixels agree", pixels_agree=agree)


def _has_channels_last(values: Array, feed: Mapping[str, Any]) -> bool:
    """Whether an output's pixels lie where those of an image input with its channels last do."""
    images = [x.shape for x in feed.values() if isinstance(x, np.ndarray) and x.ndim == values.ndim]
    if any(shape[2:] == values.shape[2:] != shape[1:-1] for shape in images):
        return False
    return any(shape[-1] <= 4 < shape[1] or shape[1:-1] == values.shape[1:-1] != shape[2:] for shape in images)
