"""Greedy generation by an encoder and a decoder together. `evaluation/generation.py` runs them."""

from collections.abc import Mapping
from dataclasses import dataclass

from typing_extensions import Self

from onnxq.evaluation.tasks.base import Evidence
from onnxq.evaluation.tasks.words import TextTask
from onnxq.numerics.arrays import Array

TEXT = "text"


@dataclass(frozen=True)
class Generate(TextTask):
    """The text that is generated for each sample."""

    name = "generate"
    layouts = "a folder with an encoder and a decoder as the model. A decoder alone has the task language"
    bad_under = 75.0
    good_from = 90.0
    trials_per_text = 2  # after one other token, much of the rest may differ

    logits: str

    @classmethod
    def fitted(cls, evidence: Evidence) -> Self | None:
        """No one model's outputs are a text."""
        return None

    def is_certain(self, evidence: Evidence) -> bool:
        return False

    @property
    def outputs(self) -> list[str]:
        return [self.logits]

    def texts(self, outputs: Mapping[str, Array]) -> list[str]:
        return list(map(str, outputs[TEXT]))
