"""Detection: COCO's mAP at IoU 0.5 to 0.95, with FP32's confident boxes as the truth."""

import importlib.util
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
from typing_extensions import Self

from onnxq.evaluation.tasks.base import Evidence, Example, Scorer, Task
from onnxq.evaluation.tasks.boxes import MOST_BOXES, Boxes, BoxLayout, box_layout
from onnxq.numerics.arrays import Array
from onnxq.numerics.intervals import JACKKNIFE_GROUPS, score_interval
from onnxq.results.comparison import TaskScore

_TRUE_SCORE = 0.25
_MATCHING_IOU = 0.5
_LEAST_ANCHORS = 32


@dataclass(frozen=True)
class Detect(Task):
    """Boxes with a score and a class."""

    name = "detect"
    measure = "match with FP32's boxes (COCO mAP 50-95)"
    layouts = (
        "[1, 4 + classes, boxes], [1, boxes, 5 + classes], final rows as [1, N, 6], boxes as [1, N, 4] beside their "
        "scores, or DETR's logits and boxes. Boxes must be decoded, and scores from 0 to 1"
    )
    limits = (70.0, 90.0)

    layout: BoxLayout

    @classmethod
    def fitted(cls, evidence: Evidence) -> Self | None:
        return None if (layout := box_layout(evidence)) is None else cls(layout)

    def is_certain(self, evidence: Evidence) -> bool:
        """Whether values that could be boxes were also selected as boxes are, or differ in kind from their scores."""
        if any(node.kind == "NonMaxSuppression" for node in evidence.model.nodes()):
            return True
        boxes, scores, _ = self.layout.fields(evidence.outputs)
        has_image = any(np.ndim(values) >= 3 for values in evidence.examples[0].feed.values())
        if self.layout.form == "logits":
            return has_image and len(boxes) > 1 and evidence.last_op(self.layout.boxes) == "Sigmoid"
        in_pixels = boxes.max(initial=0) > 2 and scores.size > 0
        return has_image and in_pixels and (self.layout.form == "final" or len(boxes) >= _LEAST_ANCHORS)

    def missing_library(self) -> str | None:
        found = importlib.util.find_spec("faster_coco_eval")
        return (
            None
            if found
            else "mAP needs faster-coco-eval, which is not installed. Install onnxq with its extra `detect`"
        )

    @property
    def outputs(self) -> list[str]:
        return [name for name in (self.layout.boxes, self.layout.scores, self.layout.classes) if name is not None]

    def scorer(self) -> Scorer:
        return _Detections(self)


class _Detections(Scorer):
    def __init__(self, task: Detect) -> None:
        self._task, self._kept, self._new = task, 0, 0
        self._mixes_images = False
        self._images: list[tuple[Boxes, Boxes]] = []

    def add(self, example: Example, outputs: Mapping[str, Array]) -> None:
        self._mixes_images |= example.count > 1
        want, got = (self._task.layout.read(side) for side in (example.outputs, outputs))
        truth, confident = want[want.scores >= _TRUE_SCORE], got[got.scores >= _TRUE_SCORE]
        overlaps, kept = truth.overlaps(confident), 0
        for row in overlaps if len(confident) else ():
            if row.max() >= _MATCHING_IOU:
                overlaps[:, row.argmax()] = 0
                kept += 1
        self._kept, self._new = self._kept + kept, self._new + len(confident) - kept
        self._images.append((truth, got))

    def result(self) -> TaskScore | str:
        if self._mixes_images:
            return "the boxes of a batch come in one list, so mAP needs a batch of one"
        boxes = sum(len(truth) for truth, _ in self._images)
        if not boxes:
            return f"FP32 finds no box with a score of {_TRUE_SCORE} or more in these samples"
        figures = {"boxes_kept": self._kept, "boxes_lost": boxes - self._kept, "boxes_new": self._new}
        remark = "{boxes_kept} boxes kept, {boxes_lost} lost, {boxes_new} new".format(**figures)
        share = score_interval(_mean_average_precision(self._images), len(self._images), boxes, JACKKNIFE_GROUPS)
        return self._task.score(share, len(self._images), remark, **figures)


def _mean_average_precision(images: Sequence[tuple[Boxes, Boxes]]) -> Callable[[Array], float]:
    """The function from a mask of the images to their mAP."""
    from faster_coco_eval import COCO, COCOeval_faster

    def quiet(*_: object) -> None:
        pass

    truth, found = (COCO(_dataset(images, side), print_function=quiet) for side in (0, 1))

    def score_of(kept: Array) -> float:
        if not any(len(pair[0]) for pair in compress(images, kept)):
            return math.nan
        evaluation = COCOeval_faster(truth, found, "bbox", print_function=quiet)
        evaluation.params.imgIds, evaluation.params.maxDets = np.flatnonzero(kept).tolist(), [MOST_BOXES]
        evaluation.evaluate()
        evaluation.accumulate()
        precisions = evaluation.eval["precision"][:, :, :, 0]
        return round(float(precisions[precisions >= 0].mean()), 12)

    return score_of


def _dataset(images: Sequence[tuple[Boxes, Boxes]], side: int) -> dict[str, Any]:
    rows: list[Any] = [
        (image, *row) for image, pair in enumerate(images) for row in zip(*vars(pair[side]).values(), strict=True)
    ]
    annotations = [
        {"id": number, "image_id": image, "category_id": int(label), "score": float(score), "iscrowd": 0, "area": 1.0}
        | {"bbox": [*corners[:2].tolist(), *(corners[2:] - corners[:2]).tolist()]}
        for number, (image, corners, score, label) in enumerate(rows, 1)
    ]
    classes = [{"id": label} for label in sorted({one["category_id"] for one in annotations})]
    return {
        "images": [{"id": image} for image in range(len(images))],
        "categories": classes,
        "annotations": annotations,
    }
