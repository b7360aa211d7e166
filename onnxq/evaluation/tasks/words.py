"""Scoring texts by their word error rate against FP32's, for the tasks that give text."""

import math
import re
import unicodedata
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from onnxq.evaluation.tasks.base import Example, Scorer, Task
from onnxq.numerics.arrays import Array
from onnxq.numerics.intervals import JACKKNIFE_GROUPS, score_interval
from onnxq.results.comparison import TaskScore

_UNSPACED_LETTER = re.compile("([\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff])")  # Thai, Lao, kana and Chinese


@dataclass(frozen=True)
class TextTask(Task):
    """A task whose answer is a text."""

    measure = "of the words are the same as FP32's (100 less the word error rate)"
    trials_per_text: ClassVar[float]
    """The most independent trials that one text is worth, as its errors come in runs."""

    @abstractmethod
    def texts(self, outputs: Mapping[str, Array]) -> list[str]:
        """The text of each row of a model's outputs."""

    def scorer(self) -> Scorer:
        return _WordErrors(self)


def words_of(text: str) -> list[str]:
    """Of letters, their marks and digits, without case. In a script that has no spaces, each letter is a word."""
    kept = "".join(char for char in text.lower() if char.isspace() or unicodedata.category(char)[0] in "LMN")
    return _UNSPACED_LETTER.sub(r" \1 ", kept).split()


def edit_distance(want: Sequence[str], got: Sequence[str]) -> int:
    """The fewest words to change, add or drop."""
    others = np.array(got, str)
    positions = np.arange(len(got) + 1)
    distances = positions
    for done, word in enumerate(want, start=1):
        changed_or_dropped = np.minimum(distances[:-1] + (others != word), distances[1:] + 1)
        distances = np.append(done, changed_or_dropped)
        distances = np.minimum.accumulate(distances - positions) + positions  # with words added
    return int(distances[-1])


class _WordErrors(Scorer):
    def __init__(self, task: TextTask) -> None:
        self._task = task
        self._words: list[int] = []
        self._errors: list[int] = []
        self._identical = 0
        self._most_errors = -1
        self._differing: list[str] = []

    def add(self, example: Example, outputs: Mapping[str, Array]) -> None:
        wanted = self._task.texts(example.outputs)
        given = self._task.texts(outputs)
        if len(given) != len(wanted):
            given = [""] * len(wanted)
        for want, got in zip(wanted, given, strict=True):
            words = words_of(want)
            errors = edit_distance(words, words_of(got))
            self._words.append(len(words))
            self._errors.append(errors)
            self._identical += want == got
            if want != got and errors > self._most_errors:
                self._most_errors = errors
                self._differing = [want, got]

    def result(self) -> TaskScore | str:
        words = np.array(self._words)
        errors = np.array(self._errors)
        if not words.any():
            return "FP32 gives no words for these samples"

        def share_among(chosen: Array) -> float:
            total = words[chosen].sum()
            return max(1 - errors[chosen].sum() / total, 0) if total else math.nan

        texts = len(words)
        trials = float(np.minimum(words, self._task.trials_per_text).sum())
        share = score_interval(share_among, texts, trials, JACKKNIFE_GROUPS)
        remark = f"{self._identical} of {texts} texts are identical"
        score = self._task.score(share, texts, remark, identical_texts=self._identical)
        return replace(score, differing=self._differing)
