"""Extractive question answering: how often the answer is the same span of the passage as FP32's."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from onnxq.evaluation.tasks.base import Evidence, Example, Scorer, Task, is_float
from onnxq.evaluation.tasks.pairs import pair_of
from onnxq.graph.layers import LAYER_OPS
from onnxq.numerics.arrays import Array
from onnxq.numerics.hits import Hits, flip_factors
from onnxq.results.comparison import TaskScore

_LONGEST_ANSWER = 30  # in tokens, as in SQuAD's own scripts


@dataclass(frozen=True)
class Span(Task):
    """A score for each token to start the answer, and one to end it."""

    name = "span"
    measure = "of the answers are the same span as FP32's"
    layouts = "two scores for each token, as two outputs of [N, tokens]"
    bad_under = 80.0
    good_from = 90.0

    start: str
    end: str
    ids: str

    @classmethod
    def fitted(cls, evidence: Evidence) -> Self | None:
        ids = evidence.ids_input()
        if ids is None:
            return None
        shape = evidence.examples[0].feed[ids].shape
        by_token = [name for name, values in evidence.outputs.items() if is_float(values) and values.shape == shape]
        if len(by_token) != 2:
            return None
        start, end = sorted(by_token, key=lambda name: "end" in name.lower())
        return cls(start, end, ids)

    def is_certain(self, evidence: Evidence) -> bool:
        """Whether the two are the only outputs, and are split from one layer's result."""
        heads = [
            next((node for node in evidence.history(name) if node.kind in LAYER_OPS), None) for name in self.outputs
        ]
        return len(evidence.outputs) == 2 and heads[0] is not None and heads[0] is heads[1]

    @property
    def outputs(self) -> list[str]:
        return [self.start, self.end]

    def padding_input(self, evidence: Evidence) -> str | None:
        return evidence.mask_of_tokens(self.ids)

    def scorer(self) -> Scorer:
        return _Answers(self)


class _Answers(Scorer):
    def __init__(self, task: Span) -> None:
        self._task = task
        self._hits = Hits()
        self._overlap = 0.0

    def add(self, example: Example, outputs: Mapping[str, Array]) -> None:
        task = self._task
        starts, ends = _spans(example, task.ids)
        if not len(starts):
            return
        want, got = (scores[task.start][0, starts] + scores[task.end][0, ends] for scores in (example.outputs, outputs))
        wanted = want.argmax()
        given = got.argmax()
        is_finite = np.isfinite(got[given])
        self._hits.add(np.array([is_finite and wanted == given]), factors=flip_factors(want[None], got[None]))

        shared = min(ends[wanted], ends[given]) - max(starts[wanted], starts[given]) + 1
        lengths = (ends - starts + 1)[[wanted, given]]
        self._overlap += is_finite * 2 * max(shared, 0) / lengths.sum()

    def result(self) -> TaskScore | str:
        if not self._hits.tries:
            return "the mask leaves no token"
        overlap = float(100 * self._overlap / self._hits.tries)
        remark = f"their tokens overlap by {overlap:.1f}% (F1)"
        return self._task.score(self._hits.interval(), self._hits.samples, remark, overlap=overlap)


def _spans(example: Example, ids: str) -> tuple[Array, Array]:
    """The first and the last token of every possible answer. Of a pair, those lie in the second text."""
    pair = pair_of(example, ids)
    passage = np.flatnonzero(example.real_tokens(example.feed[ids].shape[1])) if pair is None else pair[1]
    starts = np.repeat(passage, _LONGEST_ANSWER)
    ends = starts + np.tile(np.arange(_LONGEST_ANSWER), len(passage))
    fits = np.isin(ends, passage)
    return starts[fits], ends[fits]
