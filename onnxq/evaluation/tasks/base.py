"""What every task has in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from typing_extensions import Self

from onnxq.data.guessing import possible_masks
from onnxq.graph.embeddings import table_read_by
from onnxq.graph.ir import Model, Node, Tensor, upstream_of
from onnxq.graph.layers import REARRANGING_OPS, RESHAPES, is_constant
from onnxq.numerics.arrays import Array
from onnxq.numerics.intervals import Interval
from onnxq.results.comparison import TaskScore

_MOST_STEPS = 12


@dataclass(frozen=True)
class Example:
    """One sample: the model's inputs, FP32's outputs, and the mask of its padding."""

    feed: Mapping[str, Any]
    outputs: Mapping[str, Array]
    mask: Array | None
    count: int = 1
    """Over 1 for a batch whose outputs have no row for each sample."""
    continues: bool = False
    """Whether it is a later step of the sample before it."""

    def real_tokens(self, tokens: int) -> Array:
        """Which of its tokens are no padding. A decoder's mask also covers the tokens in its cache."""
        if self.mask is None or not _covers(self.mask, tokens):
            return np.ones(tokens, bool)
        return self.mask[0, -tokens:] != 0


@dataclass(frozen=True)
class Evidence:
    """What a task is recognised by: the FP32 model, and its first few samples."""

    model: Model
    examples: Sequence[Example]
    vocabulary: Mapping[int, str] = field(default_factory=dict)

    @property
    def outputs(self) -> Mapping[str, Array]:
        """The outputs that count, for the first sample."""
        return self.examples[0].outputs

    def values(self, name: str) -> list[Array]:
        return [example.outputs[name] for example in self.examples]

    def ids_input(self) -> str | None:
        """The matrix of integers that indexes the largest table, or else the one with the largest value."""
        feed = self.examples[0].feed
        tables = self.table_sizes()
        arrays = {name: values for name, values in feed.items() if isinstance(values, np.ndarray)}
        integers = [name for name, values in arrays.items() if values.dtype.kind == "i" and values.ndim == 2]
        return max(integers, key=lambda name: (tables.get(name, 0), feed[name].max(initial=0)), default=None)

    def table_sizes(self) -> dict[str, int]:
        """For each input that indexes a constant table, the rows of that table."""
        sizes = {}
        for node in self.model.nodes():
            if (table := table_read_by(node)) is not None:
                ids = upstream_of(node.inputs[1], (*RESHAPES, "Cast"))
                sizes[ids.name] = len(table)
        return sizes

    def mask_covering(self, output: str) -> str | None:
        """The input that looks like the mask of an output's tokens."""
        if self.outputs[output].ndim != 3:
            return None
        return self._mask_for([values.shape[1] for values in self.values(output)])

    def mask_of_tokens(self, ids: str) -> str | None:
        """The input that looks like the mask of an input's tokens."""
        return self._mask_for([example.feed[ids].shape[1] for example in self.examples])

    def _mask_for(self, lengths: Sequence[int]) -> str | None:
        """Token types are 0s and 1s too, with fewer 1s."""
        ones = {}
        for name in possible_masks([example.feed for example in self.examples]):
            masks = [example.feed[name] for example in self.examples]
            if all(mask.any() and _covers(mask, tokens) for mask, tokens in zip(masks, lengths, strict=True)):
                ones[name] = sum(map(np.count_nonzero, masks))
        return max(ones, key=ones.__getitem__, default=None)

    def history(self, name: str) -> Iterator[Node]:
        """The last few nodes before an output, latest first. From each node it follows the first computed input."""
        tensor: Tensor | None = next(output for output in self.model.graph.outputs if output.name == name)
        for _ in range(_MOST_STEPS):
            if tensor is None or tensor.producer is None:
                return
            yield tensor.producer
            computed = (operand for operand in tensor.producer.inputs if operand.producer and not is_constant(operand))
            tensor = next(computed, None)

    def holds_scores(self, name: str) -> bool:
        """Whether an output's floats are scores, and not class indices that were cast to float."""
        return is_float(self.outputs[name]) and self.last_op(name) not in ("ArgMax", "ArgMin")

    def last_op(self, name: str) -> str:
        """The op that gives an output its values."""
        return next((node.kind for node in self.history(name) if node.kind not in REARRANGING_OPS), "")


class Scorer(ABC):
    """Running sums of one model's answers against FP32's. It keeps a few numbers for each sample."""

    @abstractmethod
    def add(self, example: Example, outputs: Mapping[str, Array]) -> None:
        """Take in one sample, with the judged model's outputs for it."""

    @abstractmethod
    def result(self) -> TaskScore | str:
        """The score, or why these samples give none."""


@dataclass(frozen=True)
class Task(ABC):
    """What a model's outputs mean, and so how its answers are scored. FP32's answers are the truth."""

    name: ClassVar[str]
    measure: ClassVar[str]
    """The score in plain words, to follow a percentage."""
    layouts: ClassVar[str]
    """The shapes of output that it reads, for the message if none fits."""
    bad_under: ClassVar[float]
    good_from: ClassVar[float]

    @classmethod
    @abstractmethod
    def fitted(cls, evidence: Evidence) -> Self | None:
        """The task, if the outputs have a layout that it reads."""

    @abstractmethod
    def is_certain(self, evidence: Evidence) -> bool:
        """Whether the outputs can hardly mean anything else."""

    @abstractmethod
    def scorer(self) -> Scorer: ...

    def missing_library(self) -> str | None:
        """What to install before it can be scored, if anything."""
        return None

    @property
    @abstractmethod
    def outputs(self) -> list[str]:
        """The outputs that its score reads."""

    def padding_input(self, evidence: Evidence) -> str | None:
        """The input that marks padding in those outputs, for a task on texts."""
        return None

    def score(self, share: Interval, samples: int, remark: str = "", **figures: float) -> TaskScore:
        """The result for a share from 0 to 1, with the task's other figures."""
        return TaskScore(
            name=self.name,
            score=100 * share.score,
            low=100 * share.low,
            high=100 * share.high,
            samples=samples,
            bad_under=self.bad_under,
            good_from=self.good_from,
            measure=self.measure,
            remark=remark,
            figures=figures,
            outputs=self.outputs,
        )


def is_float(values: Array) -> bool:
    """Whether an output holds floats."""
    return values.dtype.kind == "f"


def are_probabilities(arrays: Iterable[Array]) -> bool:
    """Whether every value lies from 0 to 1."""
    return all(values.min(initial=0) >= 0 and values.max(initial=0) <= 1 for values in arrays)


def _covers(mask: Array, tokens: int) -> bool:
    return mask.ndim == 2 and len(mask) == 1 and mask.shape[1] >= tokens
