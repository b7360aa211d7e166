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
    bad_under = 80.0
    good_from = 95.0

    output: str
    class_axis: int
    threshold: float | None
    """What a single channel is compared with. None for a label map."""

    @classmethod
    def fitted(cls, evidence: Evidence) -> Self | None:
        for name, values in evidence.outputs.items():
            has_scores = evidence.holds_scores(name)
            label_axes = values.ndim - 1 if has_scores else values.ndim
            if values.dtype.kind not in "biuf" or label_axes not in (3, 4):
                continue
            is_channels_last = has_scores and _has_channels_last(values, evidence.examples[0].feed)
            sides = values.shape[-3:-1] if is_channels_last else values.shape[-2:]
            if min(sides) <= 1:
                continue
            threshold = None
            if has_scores:
                threshold = 0.5 if are_probabilities(evidence.values(name)) else 0.0
            return cls(name, class_axis=-1 if is_channels_last else 1, threshold=threshold)
        return None

    def is_certain(self, evidence: Evidence) -> bool:
        values = evidence.outputs[self.output]
        if len(evidence.outputs) > 1 or min(self.labels(values).shape[-2:]) < _LEAST_SIDE:
            return False
        last_op = evidence.last_op(self.output)
        if last_op == "Sigmoid" and values.shape[self.class_axis] == 1:
            return _are_nearly_binary(evidence.values(self.output))
        kinds = [node.kind for node in evidence.history(self.output)]
        before_head = next((kind for kind in kinds if kind not in (*_HEAD_OPS, *REARRANGING_OPS)), "")
        if before_head not in (*CONVOLUTIONS, "Add"):  # attention has no convolution, and features have an activation
            return last_op == "ArgMax"
        inputs = evidence.examples[0].feed.values()
        if last_op == "Resize":  # images and flow fields are resized too, but have at most four channels
            input_sizes = [np.shape(given)[-2:] for given in inputs]
            return values.shape[self.class_axis] > 4 and values.shape[-2:] in input_sizes
        has_image = any(np.ndim(given) >= 4 for given in inputs)
        return has_image and last_op in _HEAD_OPS

    @property
    def outputs(self) -> list[str]:
        return [self.output]

    def scorer(self) -> Scorer:
        return _Overlaps(self)

    def labels(self, values: Array) -> Array:
        """The class of each pixel."""
        if self.threshold is None:
            return values
        if values.shape[self.class_axis] == 1:
            return values.squeeze(self.class_axis) > self.threshold
        return values.argmax(self.class_axis)


class _Overlaps(Scorer):
    def __init__(self, task: Segment) -> None:
        self._task = task
        self._samples = 0
        self._pixels = 0
        self._rows: list[Array] = []
        """A row for each class in each sample: the sample, the class, its intersection and its union."""

    def add(self, example: Example, outputs: Mapping[str, Array]) -> None:
        want = self._task.labels(example.outputs[self._task.output])
        got = self._task.labels(outputs[self._task.output])
        agreed = want[want == got] if want.shape == got.shape else np.zeros(0, want.dtype)
        classes, pixels_in_both = np.unique(np.append(want, got), return_counts=True)
        intersections = np.bincount(np.searchsorted(classes, agreed), minlength=len(classes))
        unions = pixels_in_both - intersections
        sample = np.full(len(classes), self._samples)
        self._rows.append(np.stack([sample, classes, intersections, unions], 1))
        self._samples += 1
        self._pixels += want.size

    def result(self) -> TaskScore | str:
        samples, labels, intersections, unions = np.concatenate(self._rows).T
        _, classes = np.unique(labels, return_inverse=True)

        def mean_iou(kept: Array) -> float:
            class_intersections = np.bincount(classes, intersections * kept[samples])
            class_unions = np.bincount(classes, unions * kept[samples])
            occurs = class_unions > 0
            return float(np.mean(class_intersections[occurs] / class_unions[occurs]))

        agree = float(100 * intersections.sum() / self._pixels)
        share = score_interval(mean_iou, self._samples, self._pixels, JACKKNIFE_GROUPS)
        return self._task.score(share, self._samples, f"{agree:.2f}% of pixels agree", pixels_agree=agree)


def _are_nearly_binary(maps: list[Array]) -> bool:
    """Whether nearly all values are close to 0 or 1, as in a mask. A depth map has values in between."""
    pixels = np.concatenate([values.reshape(-1) for values in maps])
    has_both_ends = pixels.min() < 0.1 and pixels.max() > 0.9
    return bool(has_both_ends and np.mean(np.abs(pixels - 0.5) > 0.4) > 0.9)


def _has_channels_last(values: Array, feed: Mapping[str, Any]) -> bool:
    """Whether an output is [N, H, W, classes], to judge by the inputs that have its rank."""
    shapes = [given.shape for given in feed.values() if isinstance(given, np.ndarray) and given.ndim == values.ndim]
    sides_if_first = values.shape[2:]
    sides_if_last = values.shape[1:-1]
    if any(shape[2:] == sides_if_first and shape[1:-1] != sides_if_first for shape in shapes):
        return False
    if any(shape[1:-1] == sides_if_last and shape[2:] != sides_if_last for shape in shapes):
        return True
    return any(shape[-1] <= 4 < shape[1] for shape in shapes)  # an image with its few colours last
