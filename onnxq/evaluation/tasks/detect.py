"""Detection: COCO's mAP at IoU 0.5 to 0.95, with FP32's confident boxes as the truth."""

import importlib.util
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
from typing_extensions import Self

from onnxq.evaluation.tasks.base import Evidence, Example, Scorer, Task
from onnxq.evaluation.tasks.box_extras import BoxExtras, extras_concern, extras_text
from onnxq.evaluation.tasks.boxes import MOST_BOXES, Boxes, BoxLayout, box_layout
from onnxq.graph.layers import MOVING_OPS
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
        "scores, or DETR's and RT-DETR's outputs. Boxes must be decoded, and scores from 0 to 1"
    )
    bad_under = 70.0
    good_from = 90.0

    layout: BoxLayout

    @classmethod
    def fitted(cls, evidence: Evidence) -> Self | None:
        layout = box_layout(evidence)
        return None if layout is None else cls(layout)

    def is_certain(self, evidence: Evidence) -> bool:
        """Whether the model has an NMS, or takes an image and gives DETR's sigmoid boxes or boxes in pixels."""
        if any(node.kind == "NonMaxSuppression" for node in evidence.model.nodes()):
            return True
        boxes, scores, *_ = self.layout.fields(evidence.outputs)
        has_image = any(np.ndim(values) >= 3 for values in evidence.examples[0].feed.values())
        if self.layout.form in ("logits", "queries"):
            history = evidence.history(self.layout.boxes)
            computing = (node.kind for node in history if node.kind not in (*MOVING_OPS, "Cast"))
            return has_image and len(boxes) > 1 and next(computing, "") == "Sigmoid"
        in_pixels = boxes.max(initial=0) > 2 and scores.size > 0
        return has_image and in_pixels and (self.layout.form == "final" or len(boxes) >= _LEAST_ANCHORS)

    def missing_library(self) -> str | None:
        if importlib.util.find_spec("faster_coco_eval"):
            return None
        return "mAP needs faster-coco-eval, which is not installed. Install onnxq with its extra `detect`"

    @property
    def outputs(self) -> list[str]:
        layout = self.layout
        return [name for name in (layout.boxes, layout.scores, layout.classes, layout.prototypes) if name is not None]

    def scorer(self) -> Scorer:
        return _Detections(self)


class _Detections(Scorer):
    def __init__(self, task: Detect) -> None:
        self._task = task
        self._kept = 0
        self._new = 0
        self._mixes_images = False
        self._extras = BoxExtras(task.layout)
        self._truths: list[Boxes] = []
        self._detections: list[Boxes] = []

    def add(self, example: Example, outputs: Mapping[str, Array]) -> None:
        self._mixes_images |= example.count > 1
        want = self._task.layout.read(example.outputs)
        got = self._task.layout.read(outputs)
        truth = want[want.scores >= _TRUE_SCORE]
        confident = got[got.scores >= _TRUE_SCORE]
        kept = len(_matches(truth, confident))
        self._kept += kept
        self._new += len(confident) - kept
        wanted, given = _matches(truth, got).T
        if len(wanted):
            self._extras.add(truth[wanted], got[given], example, outputs)
        self._truths.append(replace(truth, extras=truth.extras[:, :0].copy()))
        self._detections.append(replace(got, extras=got.extras[:, :0].copy()))

    def result(self) -> TaskScore | str:
        if self._mixes_images:
            return "the boxes of a batch come in one list, so mAP needs a batch of one"
        boxes = sum(len(truth) for truth in self._truths)
        if not boxes:
            return f"FP32 finds no box with a score of {_TRUE_SCORE} or more in these samples"
        images = len(self._truths)
        lost = boxes - self._kept
        figures = self._extras.figures()
        remark = f"{self._kept} boxes kept, {lost} lost, {self._new} new{extras_text(figures)}"
        score_of = _mean_average_precision(self._truths, self._detections)
        share = score_interval(score_of, images, boxes, JACKKNIFE_GROUPS)
        counts = {"boxes_kept": self._kept, "boxes_lost": lost, "boxes_new": self._new}
        return replace(self._task.score(share, images, remark, **counts, **figures), concern=extras_concern(figures))


def _matches(truth: Boxes, found: Boxes) -> Array:
    """[matches, 2]: the index of each true box that was found, and that of its match. No box has two."""
    matches = []
    overlaps = truth.overlaps(found)
    for index, row in enumerate(overlaps):
        if row.max(initial=0) >= _MATCHING_IOU:
            matches.append((index, row.argmax()))
            overlaps[:, row.argmax()] = 0
    return np.array(matches, int).reshape(-1, 2)


def _mean_average_precision(truths: Sequence[Boxes], detections: Sequence[Boxes]) -> Callable[[Array], float]:
    """The function from a mask of the images to their mAP."""
    from faster_coco_eval import COCO, COCOeval_faster

    def quiet(*_: object) -> None:
        pass

    coco_truths = COCO(_coco_dataset(truths), print_function=quiet)
    coco_detections = COCO(_coco_dataset(detections), print_function=quiet)

    def score_of(kept: Array) -> float:
        if not any(len(truth) for truth in compress(truths, kept)):
            return math.nan
        evaluation = COCOeval_faster(coco_truths, coco_detections, "bbox", print_function=quiet)
        evaluation.params.imgIds = np.flatnonzero(kept).tolist()
        evaluation.params.maxDets = [MOST_BOXES]
        evaluation.evaluate()
        evaluation.accumulate()
        precisions = evaluation.eval["precision"][:, :, :, 0]
        return round(float(precisions[precisions >= 0].mean()), 12)

    return score_of


def _coco_dataset(images: Sequence[Boxes]) -> dict[str, Any]:
    annotations: list[dict[str, Any]] = []
    for image, boxes in enumerate(images):
        for corners, score, label in zip(boxes.corners, boxes.scores, boxes.classes, strict=True):
            top_left = corners[:2]
            size = corners[2:] - top_left
            annotation = {
                "id": len(annotations) + 1,
                "image_id": image,
                "category_id": int(label),
                "score": float(score),
                "iscrowd": 0,
                "area": 1.0,
                "bbox": [*top_left.tolist(), *size.tolist()],
            }
            annotations.append(annotation)
    labels = sorted({annotation["category_id"] for annotation in annotations})
    return {
        "images": [{"id": image} for image in range(len(images))],
        "categories": [{"id": label} for label in labels],
        "annotations": annotations,
    }
