"""Reading a detector's outputs as boxes, whichever layout they have."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from onnxq.evaluation.tasks.base import Evidence, are_probabilities, is_float
from onnxq.numerics.arrays import Array

LEAST_SCORE = 0.05
MOST_BOXES = 100
_SUPPRESSING_IOU = 0.45
_MOST_CANDIDATES = 3000
_LEAST_PROTOTYPES = 8
_LEAST_KEYPOINT_VALUES = 4
_LEAST_ORDERED = 0.9  # a head that gives corners has a few the wrong way round


@dataclass(frozen=True)
class Boxes:
    """One image's boxes as left, top, right and bottom, most confident first."""

    corners: Array
    scores: Array
    classes: Array
    extras: Array
    """As [N, any]: each box's keypoints, or its mask's coefficients."""

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: Any) -> "Boxes":
        return Boxes(self.corners[index], self.scores[index], self.classes[index], self.extras[index])

    def overlaps(self, other: "Boxes") -> Array:
        """The IoU of each box with each of the others, or 0 where their classes differ."""
        own = self.corners[:, None]
        others = other.corners[None]
        sides = np.minimum(own[..., 2:], others[..., 2:]) - np.maximum(own[..., :2], others[..., :2])
        shared = sides.clip(0).prod(-1)
        union = _areas(own) + _areas(others) - shared
        is_same_class = self.classes[:, None] == other.classes
        return shared / np.maximum(union, 1e-30) * is_same_class


class BoxFields(NamedTuple):
    """One image's candidates, as the detector gives them."""

    boxes: Array
    """As [N, 4]."""
    scores: Array
    """As [N, classes] or [N, 1]."""
    classes: Array | None
    """None where the best score gives the class."""
    extras: Array


@dataclass(frozen=True)
class BoxLayout:
    """Where a detector's outputs hold their boxes, scores and classes."""

    form: str
    """"columns" for [4 + classes, boxes], "objectness" for [boxes, 5 + classes], "queries" for
    [boxes, 4 + classes], "final" for [N, 6], "scores" for separate boxes and scores, and "logits" for separate boxes
    and logits."""
    boxes: str
    scores: str | None = None
    classes: str | None = None
    activation: str | None = None
    """For logits: "softmax" or "sigmoid"."""
    is_centred: bool = False
    """Whether a box is its centre and size, and not its corners."""
    needs_suppression: bool = False
    extras: int = 0
    """How many values follow each box's scores: its keypoints, or its mask's coefficients."""
    prototypes: str | None = None
    """The output that holds the masks which those coefficients combine."""

    def fits(self, outputs: Mapping[str, Array]) -> bool:
        """Whether one image's outputs have shapes that it can read."""
        return BoxLayout(self.form, self.boxes, self.scores, self.classes) in _by_shape(outputs)

    def fields(self, outputs: Mapping[str, Array]) -> BoxFields:
        """One image's boxes, scores and classes, taken apart."""
        if self.scores is None:
            return self._fields_of_rows(self.rows(outputs))
        boxes = outputs[self.boxes].astype(np.float64).reshape(-1, 4)
        scores = self._scores_by_box(outputs[self.scores].astype(np.float64), len(boxes))
        classes = None if self.classes is None else outputs[self.classes].reshape(-1)
        return BoxFields(boxes, scores, classes, extras=boxes[:, :0])

    def read(self, outputs: Mapping[str, Array]) -> Boxes:
        """One image's boxes, each with its best class."""
        if not self.fits(outputs):
            return Boxes(np.zeros((0, 4)), np.zeros(0), np.zeros(0), np.zeros((0, self.extras)))
        with np.errstate(all="ignore"):
            boxes, scores, classes, extras = self.fields(outputs)
            corners = _corners_of_centred(boxes) if self.is_centred else boxes
            found = Boxes(corners, scores.max(1), scores.argmax(1) if classes is None else classes, extras)
            has_area = (corners[:, 2:] > corners[:, :2]).all(1)
            found = found[(found.scores >= LEAST_SCORE) & has_area]
        found = found[np.isfinite(found.corners).all(1) & np.isfinite(found.classes)]
        best_first = np.argsort(-found.scores, kind="stable")
        found = found[best_first[:_MOST_CANDIDATES]]
        return _suppressed(found) if self.needs_suppression else found[:MOST_BOXES]

    def rows(self, outputs: Mapping[str, Array]) -> Array:
        """The one output that holds everything, with a row for each box."""
        values = outputs[self.boxes].astype(np.float64)
        if self.form == "columns":
            values = values.swapaxes(-1, -2)
        return values.reshape(-1, values.shape[-1])

    def _fields_of_rows(self, rows: Array) -> BoxFields:
        boxes, scores, extras = np.split(rows, [4, rows.shape[1] - self.extras], axis=1)
        if self.form == "final":
            return BoxFields(boxes, scores[:, :1], classes=scores[:, 1], extras=extras)
        if self.form == "objectness":
            scores = scores[:, :1] * scores[:, 1:]
        return BoxFields(boxes, scores, classes=None, extras=extras)

    def _scores_by_box(self, scores: Array, count: int) -> Array:
        """A separate output of scores or logits, as a row of probabilities for each of `count` boxes."""
        is_transposed = scores.ndim == 3 and scores.shape[1] != count
        if is_transposed:
            scores = scores.swapaxes(1, 2)
        scores = scores.reshape(count, -1 if count else 1)
        if self.form != "logits":
            return scores
        from scipy.special import expit, softmax  # slow to import

        if self.activation == "softmax":
            return softmax(scores, -1)[:, :-1]  # the last class is "no object"
        return expit(scores)


def box_layout(evidence: Evidence) -> BoxLayout | None:
    """The first layout under which every sample has scores from 0 to 1, and boxes of no negative size."""
    has_chosen = any(node.kind in ("NonMaxSuppression", "TopK") for node in evidence.model.nodes())
    # An output of whole numbers is more likely the classes than the scores.
    whole = {name for name in evidence.outputs if _are_whole(evidence.values(name))}
    for layout in sorted(_by_shape(evidence.outputs), key=lambda layout: layout.scores in whole):
        if not all(layout.fits(example.outputs) for example in evidence.examples):
            continue
        if layout.scores is None:
            if len({layout.rows(example.outputs).shape[1] for example in evidence.examples}) > 1:
                continue
            layout = _with_extras(layout, evidence)
        if layout.form == "final" and evidence.outputs[layout.boxes].shape[-1] != 6 + layout.extras:
            continue
        if layout.form == "logits":
            first_logits = evidence.outputs[str(layout.scores)][0]
            layout = replace(layout, activation=_activation(first_logits))
        images = [layout.fields(example.outputs) for example in evidence.examples]
        boxes = np.concatenate([image.boxes for image in images])
        boxes = boxes[boxes.any(1)]  # without the padding
        ordered = np.count_nonzero((boxes[:, 2:] >= boxes[:, :2]).all(1))
        are_corners = ordered >= _LEAST_ORDERED * len(boxes)
        has_boxes = are_corners or (boxes[:, 2:] >= 0).all()
        has_scores = are_probabilities(image.scores for image in images)
        has_classes = _are_whole(image.classes for image in images if image.classes is not None)
        # RT-DETR picks its queries itself, and gives their boxes as shares of the image.
        is_queries = has_chosen and are_probabilities([boxes])
        is_plausible = is_queries == (layout.form == "queries") or layout.form not in ("queries", "objectness")
        if has_boxes and has_scores and has_classes and is_plausible:
            is_final = has_chosen or layout.form in ("logits", "final") or layout.classes
            is_centred = layout.form in ("logits", "queries") or not are_corners
            return replace(layout, is_centred=is_centred, needs_suppression=not is_final)
    return None


def _with_extras(layout: BoxLayout, evidence: Evidence) -> BoxLayout:
    """With the mask's coefficients or the keypoints that follow the scores, if the head has those."""
    rows = np.concatenate([layout.rows(example.outputs) for example in evidence.examples])
    least_width = 6 if layout.form in ("final", "objectness") else 5
    room = rows.shape[1] - least_width
    for name, values in evidence.outputs.items():
        if is_float(values) and values.ndim == 4 and _LEAST_PROTOTYPES <= values.shape[1] <= room:
            return replace(layout, extras=values.shape[1], prototypes=name)

    is_score = [are_probabilities([column]) for column in rows.T[least_width:]]
    extras = room if layout.form == "final" else room - [*is_score, False].index(False)
    has_keypoints = extras >= _LEAST_KEYPOINT_VALUES and (extras % 2 == 0 or extras % 3 == 0)
    return replace(layout, extras=extras) if has_keypoints else layout


def _areas(corners: Array) -> Array:
    return (corners[..., 2:] - corners[..., :2]).prod(-1)


def _corners_of_centred(boxes: Array) -> Array:
    centres = boxes[:, :2]
    half_sizes = boxes[:, 2:] / 2
    return np.hstack([centres - half_sizes, centres + half_sizes])


def _suppressed(candidates: Boxes) -> Boxes:
    """Non-maximum suppression, within each class."""
    kept: list[int] = []
    waiting = np.arange(len(candidates))
    while len(waiting) and len(kept) < MOST_BOXES:
        best = waiting[0]
        rest = waiting[1:]
        kept.append(best)
        (overlaps,) = candidates[[best]].overlaps(candidates[rest])
        waiting = rest[overlaps <= _SUPPRESSING_IOU]
    return candidates[np.array(kept, int)]


def _are_whole(arrays: Iterable[Array]) -> bool:
    return all(not is_float(values) or np.array_equal(values, values.round()) for values in arrays)


def _by_shape(outputs: Mapping[str, Array]) -> Iterator[BoxLayout]:
    """The layouts that one sample's shapes allow."""
    floats = {name: values for name, values in outputs.items() if is_float(values)}
    for name, values in floats.items():
        if values.ndim > 1 and values.shape[-1] == 4:
            yield from _with_separate_scores(outputs, name)
    for name, values in floats.items():
        has_extras = values.ndim == 3 and values.shape[-1] > 6
        if (values.ndim in (2, 3) and values.shape[-1] == 6) or has_extras:
            yield BoxLayout("final", name)
        if values.ndim == 3 and 5 <= values.shape[1] < values.shape[2]:
            yield BoxLayout("columns", name)
        if values.ndim == 3 and values.shape[2] >= 6:
            yield BoxLayout("objectness", name)
        if values.ndim == 3 and values.shape[2] >= 5:
            yield BoxLayout("queries", name)


def _with_separate_scores(outputs: Mapping[str, Array], boxes: str) -> Iterator[BoxLayout]:
    """The layouts in which the output `boxes` holds only boxes, and others hold their scores and classes."""
    count = outputs[boxes].size // 4
    others = {name: values for name, values in outputs.items() if name != boxes}
    by_box = {name: values for name, values in others.items() if count in values.shape and values.ndim <= 3}
    one_for_each = [name for name, values in by_box.items() if values.size == count and values.dtype.kind in "iuf"]
    for scores, values in by_box.items():
        if not is_float(values):
            continue
        for classes in one_for_each:
            if classes != scores:
                yield BoxLayout("scores", boxes, scores, classes)
        yield BoxLayout("scores", boxes, scores)
        if values.ndim == 3 and count > 0 and values.shape[1] == count:
            yield BoxLayout("logits", boxes, scores)


def _activation(logits: Array) -> str:
    """DETR gives most queries to a last class, "no object". Its successors give them negative logits in every class."""
    classes = logits.shape[1]
    last_class_share = np.mean(logits.argmax(1) == classes - 1)
    is_sigmoid = np.median(logits.max(1)) < 0 and last_class_share < 0.5
    return "sigmoid" if is_sigmoid or classes == 1 else "softmax"
