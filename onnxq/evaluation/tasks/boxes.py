"""Reading a detector's outputs as boxes, whichever layout they have."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxq.evaluation.tasks.base import Evidence, are_probabilities, is_float
from onnxq.numerics.arrays import Array

LEAST_SCORE = 0.05
MOST_BOXES = 100
_SUPPRESSING_IOU = 0.45
_MOST_CANDIDATES = 3000
_LEAST_ORDERED = 0.9  # a head that gives corners has a few the wrong way round


@dataclass(frozen=True)
class Boxes:
    """One image's boxes as left, top, right and bottom, most confident first."""

    corners: Array
    scores: Array
    classes: Array

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: Any) -> "Boxes":
        return Boxes(self.corners[index], self.scores[index], self.classes[index])

    def overlaps(self, other: "Boxes") -> Array:
        """The IoU of each box with each of the others, or 0 where their classes differ."""
        first, second = self.corners[:, None], other.corners[None]
        sides = np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])
        shared = sides.clip(0).prod(-1)
        union = sum((x[..., 2:] - x[..., :2]).prod(-1) for x in (first, second)) - shared
        return shared / np.maximum(union, 1e-30) * (self.classes[:, None] == other.classes)


@dataclass(frozen=True)
class BoxLayout:
    """Where a detector's outputs hold their boxes, scores and classes."""

    form: str
    """"columns" for [4 + classes, boxes], "objectness" for [boxes, 5 + classes], "final" for [N, 6], "scores" for
    separate boxes and scores, and "logits" for separate boxes and logits."""
    boxes: str
    scores: str | None = None
    classes: str | None = None
    activation: str | None = None
    """For logits: "softmax" or "sigmoid"."""
    is_centred: bool = False
    """Whether a box is its centre and size, and not its corners."""
    needs_suppression: bool = False

    def fits(self, outputs: Mapping[str, Array]) -> bool:
        """Whether one image's outputs have shapes that it can read."""
        return BoxLayout(self.form, self.boxes, self.scores, self.classes) in _by_shape(outputs)

    def fields(self, outputs: Mapping[str, Array]) -> tuple[Array, Array, Array | None]:
        """One image's boxes as [N, 4], its scores as [N, classes] or [N, 1], and its classes if it gives them."""
        rows = outputs[self.boxes].astype(np.float64)
        if self.scores is None:
            rows = rows.swapaxes(-1, -2) if self.form == "columns" else rows
            rows = rows.reshape(-1, rows.shape[-1])
            if self.form == "final":
                return rows[:, :4], rows[:, 4:5], rows[:, 5]
            return rows[:, :4], rows[:, 4:] if self.form == "columns" else rows[:, 4:5] * rows[:, 5:], None
        rows, scores = rows.reshape(-1, 4), outputs[self.scores].astype(np.float64)
        is_transposed = scores.ndim == 3 and scores.shape[1] != len(rows)
        scores = (scores.swapaxes(1, 2) if is_transposed else scores).reshape(len(rows), -1 if len(rows) else 1)
        if self.form == "logits":
            from scipy.special import expit, softmax  # slow to import

            scores = softmax(scores, -1)[:, :-1] if self.activation == "softmax" else expit(scores)
        return rows, scores, None if self.classes is None else outputs[self.classes].reshape(-1)

    def read(self, outputs: Mapping[str, Array]) -> Boxes:
        """One image's boxes, each with its best class."""
        if not self.fits(outputs):
            return Boxes(np.zeros((0, 4)), np.zeros(0), np.zeros(0))
        with np.errstate(all="ignore"):
            rows, scores, classes = self.fields(outputs)
            corners = (
                np.hstack([rows[:, :2] - rows[:, 2:] / 2, rows[:, :2] + rows[:, 2:] / 2]) if self.is_centred else rows
            )
            found = Boxes(corners, scores.max(1), scores.argmax(1) if classes is None else classes)
            found = found[(found.scores >= LEAST_SCORE) & (corners[:, 2:] > corners[:, :2]).all(1)]
        found = found[np.isfinite(found.corners).all(1) & np.isfinite(found.classes)]
        found = found[np.argsort(-found.scores, kind="stable")[:_MOST_CANDIDATES]]
        return _suppressed(found) if self.needs_suppression else found[:MOST_BOXES]


def _suppressed(candidates: Boxes) -> Boxes:
    kept, waiting = list[int](), np.arange(len(candidates))
    while len(waiting) and len(kept) < MOST_BOXES:
        kept.append(waiting[0])
        waiting = waiting[1:][candidates[waiting[:1]].overlaps(candidates[waiting[1:]])[0] <= _SUPPRESSING_IOU]
    return candidates[np.array(kept, int)]


def box_layout(evidence: Evidence) -> BoxLayout | None:
    """The first layout under which every sample has scores from 0 to 1, and boxes of no negative size."""
    has_chosen = any(node.kind in ("NonMaxSuppression", "TopK") for node in evidence.model.nodes())
    # An output of whole numbers is more likely the classes than the scores.
    whole = {name for name in evidence.outputs if _are_whole(evidence.values(name))}
    for layout in sorted(_by_shape(evidence.outputs), key=lambda one: one.scores in whole):
        if not all(layout.fits(example.outputs) for example in evidence.examples):
            continue
        if layout.form == "logits":
            layout = replace(layout, activation=_activation(evidence.values(str(layout.scores))[0][0]))
        rows, scores, classes = zip(*(layout.fields(example.outputs) for example in evidence.examples), strict=True)
        boxes = np.concatenate(rows)
        boxes = boxes[boxes.any(1)]  # without the padding
        are_corners = np.count_nonzero((boxes[:, 2:] >= boxes[:, :2]).all(1)) >= _LEAST_ORDERED * len(boxes)
        has_classes = _are_whole(one for one in classes if one is not None)
        if are_probabilities(scores) and has_classes and (are_corners or (boxes[:, 2:] >= 0).all()):
            is_raw = not (has_chosen or layout.form in ("logits", "final") or layout.classes)
            return replace(layout, is_centred=layout.form == "logits" or not are_corners, needs_suppression=is_raw)
    return None


def _are_whole(arrays: Iterable[Array]) -> bool:
    return all(not is_float(values) or np.array_equal(values, values.round()) for values in arrays)


def _by_shape(outputs: Mapping[str, Array]) -> Iterator[BoxLayout]:
    """The layouts that one sample's shapes allow."""
    floats = {name: values for name, values in outputs.items() if is_float(values)}
    for boxes in [name for name, values in floats.items() if values.ndim > 1 and values.shape[-1] == 4]:
        count = outputs[boxes].size // 4
        others = [
            name for name, values in outputs.items() if name != boxes and count in values.shape and values.ndim <= 3
        ]
        singles = [name for name in others if outputs[name].size == count and outputs[name].dtype.kind in "iuf"]
        for scores in (name for name in others if name in floats):
            yield from (BoxLayout("scores", boxes, scores, name) for name in singles if name != scores)
            yield BoxLayout("scores", boxes, scores)
            if outputs[scores].ndim == 3 and outputs[scores].shape[1] == count > 0:
                yield BoxLayout("logits", boxes, scores)
    for name, values in floats.items():
        if values.ndim in (2, 3) and values.shape[-1] == 6:
            yield BoxLayout("final", name)
        if values.ndim == 3 and 5 <= values.shape[1] < values.shape[2]:
            yield BoxLayout("columns", name)
        if values.ndim == 3 and values.shape[2] >= 6:
            yield BoxLayout("objectness", name)


def _activation(logits: Array) -> str:
    """DETR gives most queries to a last class, "no object". Its successors give them negative logits in every class."""
    is_sigmoid = np.median(logits.max(1)) < 0 and np.mean(logits.argmax(1) == logits.shape[1] - 1) < 0.5
    return "sigmoid" if is_sigmoid or logits.shape[1] == 1 else "softmax"
