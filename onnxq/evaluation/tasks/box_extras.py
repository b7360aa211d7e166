"""How far what belongs to a box has moved, for the boxes that both models find: confidence, keypoints and masks."""

from collections.abc import Mapping

import numpy as np

from onnxq.evaluation.tasks.base import Example
from onnxq.evaluation.tasks.boxes import Boxes, BoxLayout
from onnxq.numerics.arrays import Array

_MOST_KEYPOINT_SHIFT = 3.0  # in percent of the box's diagonal
_LEAST_MASK_IOU = 90.0
_VISIBLE = 0.5


class BoxExtras:
    """The running sums over pairs of matched boxes."""

    def __init__(self, layout: BoxLayout) -> None:
        self._prototypes = layout.prototypes
        self._changes: dict[str, list[float]] = {"confidence_shift": [], "keypoint_shift": [], "mask_iou": []}

    def add(self, want: Boxes, got: Boxes, example: Example, outputs: Mapping[str, Array]) -> None:
        """Take in one image's boxes, in which each of `got` is the match of that of `want`."""
        self._changes["confidence_shift"] += list(np.abs(want.scores - got.scores))
        if self._prototypes is not None:
            wanted = _masks(want, example.outputs[self._prototypes], example)
            given = _masks(got, outputs[self._prototypes], example)
            unions = (wanted | given).sum((1, 2))
            self._changes["mask_iou"] += list((wanted & given).sum((1, 2))[unions > 0] / unions[unions > 0])
        elif want.extras.size:
            self._changes["keypoint_shift"] += list(_keypoint_shifts(want, got))

    def figures(self) -> dict[str, float]:
        """The means that there are, in percent."""
        return {name: 100 * float(np.mean(values)) for name, values in self._changes.items() if values}


def extras_text(figures: Mapping[str, float]) -> str:
    """The figures in words, to follow the counts of boxes."""
    wordings = {
        "confidence_shift": ", confidences moved by {:.1f} points",
        "keypoint_shift": ", keypoints by {:.1f}% of their box",
        "mask_iou": ", masks overlap by {:.1f}%",
    }
    return "".join(wordings[name].format(value) for name, value in figures.items())


def extras_concern(figures: Mapping[str, float]) -> str:
    """What is wrong although the boxes match, if anything."""
    if not figures.get("keypoint_shift", 0) <= _MOST_KEYPOINT_SHIFT:
        return f"its keypoints move by {figures['keypoint_shift']:.1f}% of their box"
    if figures.get("mask_iou", 100) < _LEAST_MASK_IOU:
        return f"its masks overlap FP32's by only {figures['mask_iou']:.1f}%"
    return ""


def _keypoint_shifts(want: Boxes, got: Boxes) -> Array:
    """For each keypoint that FP32 sees, the distance as a share of its box's diagonal."""
    width = 3 if want.extras.shape[1] % 3 == 0 and want.extras[:, 2::3].max() <= 1 else 2  # x, y and its visibility
    wanted = want.extras.reshape(len(want), -1, width)
    given = got.extras.reshape(wanted.shape)
    diagonals = np.linalg.norm(want.corners[:, 2:] - want.corners[:, :2], axis=1, keepdims=True)
    shifts = np.linalg.norm((wanted - given)[..., :2], axis=-1) / diagonals
    return shifts[wanted[..., 2] >= _VISIBLE] if width == 3 else shifts.reshape(-1)


def _masks(boxes: Boxes, prototypes: Array, example: Example) -> Array:
    """[boxes, height, width]: each box's sum of the prototypes, cut to the box."""
    _, _, height, width = prototypes.shape
    images = (values for values in example.feed.values() if np.ndim(values) == 4)
    image_side = max(next(images, prototypes).shape[1:])
    left, top, right, bottom = (boxes.corners * max(height, width) / image_side).T[..., None, None]
    rows, columns = np.ogrid[:height, :width]
    is_inside = (columns >= left) & (columns < right) & (rows >= top) & (rows < bottom)
    return (np.tensordot(boxes.extras, prototypes[0], 1) > 0) & is_inside
