"""Scoring candidates at the model's outputs, and keeping the record that the summary lists."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxq.evaluation.evaluator import Evaluator
from onnxq.numerics.arrays import Array
from onnxq.numerics.metrics import sqnr_of_noises
from onnxq.passes.candidate import Candidate
from onnxq.results.summary import Trial

TEXTBOOK = "textbook calibration"
ENOUGH_DB = 30.0
"""A result with this SQNR gets none of the costly remedies, and a rescue stops at it. So there is no jump there."""


@dataclass(frozen=True)
class Scored:
    """A candidate with its error at the outputs."""

    candidate: Candidate
    noises: Array
    """Each sample's noise, relative to the whole signal."""
    techniques: tuple[str, ...]
    """The names of the trials that it is built from, with its own last."""

    @property
    def sqnr_db(self) -> float:
        return sqnr_of_noises(self.noises)


def better_of(first: Scored, second: Scored) -> Scored:
    """The one with the higher SQNR. The first wins a tie."""
    return second if second.sqnr_db > first.sqnr_db else first


class Trials:
    """The trials of one refinement."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._sqnr_db: dict[str, float] = {}
        self.textbook_noises: Array = np.zeros(0)

    def score(self, name: str, candidate: Candidate, built_on: Sequence[str] = ()) -> Scored:
        """Emit a candidate and measure it. `built_on` names the earlier trials whose techniques it includes."""
        return self.score_together([name], candidate, built_on)

    def score_together(self, names: Sequence[str], candidate: Candidate, built_on: Sequence[str] = ()) -> Scored:
        """The same for several techniques that were applied at once. Each is listed with the figure of them all."""
        noises = self._evaluator.noises(candidate.emit()[0])
        self._sqnr_db |= dict.fromkeys(names, sqnr_of_noises(noises))
        return Scored(candidate, noises, (*built_on, *names))

    def score_baseline(self, textbook: Candidate) -> Scored:
        """The first trial, which the result must not lose to."""
        scored = self.score(TEXTBOOK, textbook)
        self.textbook_noises = scored.noises
        return scored

    def listed(self, winner: Scored) -> list[Trial]:
        """All the trials in order. Those that the winner is built from count as kept."""
        return [Trial(name, sqnr_db, name in winner.techniques) for name, sqnr_db in self._sqnr_db.items()]
