"""Ranking: how many pairs of samples stay in FP32's order. Pairs of texts are ranked within each query."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from onnxq.evaluation.tasks.base import Evidence, Example, Scorer, Task, is_float
from onnxq.evaluation.tasks.pairs import pair_of
from onnxq.numerics.arrays import Array
from onnxq.numerics.intervals import JACKKNIFE_GROUPS, Interval, score_interval
from onnxq.results.comparison import TaskScore

_LONGEST_LIST = 1000  # a longer one is ranked in parts, as its pairs grow with the square


@dataclass(frozen=True)
class Rank(Task):
    """One score for each sample."""

    name = "rank"
    measure = "of the pairs of samples stay in FP32's order"
    layouts = "one score as [N] or [N, 1]"
    bad_under = 85.0
    good_from = 95.0

    output: str
    ids: str | None

    @classmethod
    def fitted(cls, evidence: Evidence) -> Self | None:
        count = evidence.examples[0].count
        scores = [name for name, values in evidence.outputs.items() if is_float(values) and values.size == count]
        return cls(scores[0], evidence.ids_input()) if scores else None

    def is_certain(self, evidence: Evidence) -> bool:
        """Whether that is the only output, and the samples are pairs of texts."""
        ids = self.ids
        if ids is None or len(evidence.outputs) > 1:
            return False
        return all(pair_of(example, ids) is not None for example in evidence.examples)

    @property
    def outputs(self) -> list[str]:
        return [self.output]

    def padding_input(self, evidence: Evidence) -> str | None:
        return None if self.ids is None else evidence.mask_of_tokens(self.ids)

    def scorer(self) -> Scorer:
        return _Orders(self)


class _Orders(Scorer):
    def __init__(self, task: Rank) -> None:
        self._task = task
        self._by_query: dict[bytes, list[tuple[float, float]]] = {}
        """FP32's score and the other model's, for each sample."""

    def add(self, example: Example, outputs: Mapping[str, Array]) -> None:
        want = example.outputs[self._task.output].reshape(-1)
        got = outputs[self._task.output].reshape(-1)
        if got.shape != want.shape:
            got = np.full_like(want, np.nan)
        self._by_query.setdefault(self._query(example), []).extend(zip(want.tolist(), got.tolist(), strict=True))

    def result(self) -> TaskScore | str:
        everything = [scores for listed in self._by_query.values() for scores in listed]
        lists = [listed for listed in self._by_query.values() if len(listed) > 1]
        # A few samples from all over the data seldom share a query.
        is_by_query = len(lists) > 1 and 2 * sum(map(len, lists)) >= len(everything)
        if not is_by_query:
            lists = [everything]
        parts = [part for listed in lists for part in _in_parts(listed)]
        counts = [_kept_and_ordered(part) for part in parts]
        if not any(ordered.any() for _, ordered in counts):
            return "no two samples differ in FP32's score"

        same_top = sum(int(part[:, 0].argmax() == part[:, 1].argmax()) for part in parts)
        remark = f"the same top hit for {same_top} of {len(parts)} queries"
        if not is_by_query:
            remark = f"ranked as one list, with {'the same' if same_top == len(parts) else 'another'} top hit"
        share = _share_over_lists(counts) if is_by_query else _share_over_samples(counts)
        return self._task.score(share, len(everything), remark, same_top_hit=100 * same_top / len(parts))

    def _query(self, example: Example) -> bytes:
        ids = self._task.ids
        pair = None if ids is None or example.count > 1 else pair_of(example, ids)
        return b"" if ids is None or pair is None else example.feed[ids][0, pair[0]].tobytes()


def _in_parts(scores: list[tuple[float, float]]) -> list[Array]:
    return np.array_split(np.array(scores), math.ceil(len(scores) / _LONGEST_LIST))


def _kept_and_ordered(scores: Array) -> tuple[Array, Array]:
    """For each sample of a list: the others that stay on the same side of it, and those that FP32 does not tie."""
    want, got = (np.sign(column[:, None] - column) for column in scores.T)
    return ((want == got) & (want != 0)).sum(1), (want != 0).sum(1)


def _share_over_lists(counts: list[tuple[Array, Array]]) -> Interval:
    kept, ordered = np.array([[kept.sum(), ordered.sum()] for kept, ordered in counts]).T

    def share_among(chosen: Array) -> float:
        return kept[chosen].sum() / ordered[chosen].sum() if ordered[chosen].any() else math.nan

    return score_interval(share_among, len(counts), ordered.sum() / 2, JACKKNIFE_GROUPS)


def _share_over_samples(counts: list[tuple[Array, Array]]) -> Interval:
    kept = np.concatenate([kept for kept, _ in counts])
    ordered = np.concatenate([ordered for _, ordered in counts])
    share = kept.sum() / ordered.sum()

    def share_among(chosen: Array) -> float:
        """A sample that is left out also leaves its partners' counts, which doubles its effect."""
        if not ordered[chosen].any():
            return math.nan
        return float(share + 2 * (kept[chosen].sum() / ordered[chosen].sum() - share))

    return score_interval(share_among, len(kept), ordered.sum() / 2, JACKKNIFE_GROUPS)
