"""Speech or text recognition by CTC: each frame's best token, without repeats and blanks."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
from typing_extensions import Self

from onnxq.evaluation.tasks.base import Evidence, is_float
from onnxq.evaluation.tasks.words import TextTask
from onnxq.numerics.arrays import Array

_LEAST_TOKENS = 16
_LEAST_BLANK_SHARE = 0.25
_MOST_FRAMES_PER_TOKEN = 3  # CTC gives each token as a spike, where a classifier of frames gives long runs
_WORD_BREAKS = re.compile("[|\u2581]")  # wav2vec2's and SentencePiece's
_SPECIAL = re.compile(r"<\w+>|\[\w+\]|</s>")


@dataclass(frozen=True)
class Ctc(TextTask):
    """Scores over a vocabulary for each frame. The blank is FP32's commonest token."""

    name = "ctc"
    layouts = "scores as [N, frames, tokens]"
    bad_under = 80.0
    good_from = 95.0
    trials_per_text = 8

    output: str
    blank: int
    vocabulary: Mapping[int, str] = field(hash=False)
    """Without one, each token counts as a word."""

    @classmethod
    def fitted(cls, evidence: Evidence) -> Self | None:
        for name, values in evidence.outputs.items():
            if is_float(values) and values.ndim == 3 and min(values.shape[1:]) > 1:
                blank = int(np.bincount(_best_tokens(evidence, name)).argmax())
                return cls(name, blank, evidence.vocabulary)
        return None

    def is_certain(self, evidence: Evidence) -> bool:
        """Whether a head scores fewer frames than the input has, most of them blank, and the others in spikes."""
        _, frames, tokens = evidence.outputs[self.output].shape
        inputs = evidence.examples[0].feed.values()
        has_own_frames = all(frames not in np.shape(values)[1:] for values in inputs)
        ends_in_head = evidence.last_op(self.output) in ("Add", "MatMul", "Gemm", "Conv", "Softmax", "LogSoftmax")
        if len(evidence.outputs) > 1 or tokens < _LEAST_TOKENS or not has_own_frames or not ends_in_head:
            return False
        best = _best_tokens(evidence, self.output)
        runs = [len(list(run)) for token, run in groupby(best) if token != self.blank]
        has_spikes = len(runs) > len(evidence.examples) and np.mean(runs) <= _MOST_FRAMES_PER_TOKEN
        is_at_an_end = self.blank in (0, tokens - 1) or _SPECIAL.fullmatch(self.vocabulary.get(self.blank, ""))
        return bool(has_spikes and is_at_an_end and np.mean(best == self.blank) >= _LEAST_BLANK_SHARE)

    @property
    def outputs(self) -> list[str]:
        return [self.output]

    def texts(self, outputs: Mapping[str, Array]) -> list[str]:
        return [self._decoded(scores.argmax(-1)) for scores in outputs[self.output]]

    def _decoded(self, best: Array) -> str:
        ids = [int(token) for token, _ in groupby(best) if token != self.blank]
        if not self.vocabulary:
            return " ".join(map(str, ids))
        pieces = [self.vocabulary.get(token, "") for token in ids]
        text = "".join(piece for piece in pieces if not _SPECIAL.fullmatch(piece))
        return " ".join(_WORD_BREAKS.sub(" ", text).split())


def _best_tokens(evidence: Evidence, output: str) -> Array:
    return np.concatenate([scores.argmax(-1).reshape(-1) for scores in evidence.values(output)])
