"""Scoring refinement's candidates on the samples set aside, and remembering each trial."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from onnxq.analysis.calibrated import Calibrated
from onnxq.analysis.judge import Judge
from onnxq.analysis.summary import Trial
from onnxq.numerics.arrays import Array
from onnxq.numerics.metrics import decibels_of, is_worse

Onlooker = Callable[[str, Calibrated], None]
_ALLOWANCE_DB = 0.3  # each technique helps far more often than it hurts


@dataclass(frozen=True)
class Entry:
    calibrated: Calibrated
    noises: Array
    lineage: tuple[int, ...]
    """The trials that it is built from."""

    def loses_to(self, other: "Entry") -> bool:
        return is_worse(self.noises, other.noises, _ALLOWANCE_DB)

    @property
    def sqnr_db(self) -> float:
        return decibels_of(self.noises)


@dataclass
class Contest:
    judge: Judge
    onlooker: Onlooker | None
    left_float: dict[str, str] = field(default_factory=dict)
    """Layers that are judged in float, with the reason."""
    _trials: list[Trial] = field(default_factory=list)

    def enter(self, technique: str, candidate: Calibrated, base: Entry | None = None) -> Entry:
        judged = candidate.keeping_float(self.left_float)
        if self.onlooker is not None:
            self.onlooker(technique, judged)
        lineage = (*(base.lineage if base else ()), len(self._trials))
        entry = Entry(candidate, self.judge.tally_by_run(judged.emit()[0]).run_noises(), lineage)
        self._trials.append(Trial(technique, entry.sqnr_db, False))
        return entry

    def won_by(self, entry: Entry) -> Calibrated:
        trials = [replace(trial, kept=index in entry.lineage) for index, trial in enumerate(self._trials)]
        return replace(entry.calibrated, trials=trials)
