"""Samples as a source yields them, and as the batches that a model runs on."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from onnxq.errors import Error

LABELS_KEY = "labels"
"""The key under which an `.npz` or a dict may hold labels beside the inputs."""


@dataclass(frozen=True)
class Batch:
    """The inputs for one run of a model, and where in the data they are from."""

    feed: dict[str, Any]
    count: int
    """How many samples it holds."""
    first: int
    """The number of its first sample in the whole data."""
    origin: str
    stacked: tuple[str, ...] = ()
    """The inputs along whose axis 0 it can be joined to another batch."""
    joined_from: Sequence["Batch"] = ()
    """The smaller batches that were joined to reach the user's batch size."""
    carried: Mapping[str, str] = field(default_factory=dict)
    """For a later step of a sequence: each input whose state is from the batch just before, with its output."""
    continues_sample: bool = False
    """Whether it counts as one sample with the batch before it."""
    position: int = 0
    """Where its first sample stands in the order by content, if the data is read in that order."""
    joined_numbers: Sequence[int] = ()
    """If rows were joined: the number of each one's sample, as they need not have been neighbours."""

    @property
    def numbers(self) -> list[int]:
        """The number of each of its samples in the whole data."""
        return list(self.joined_numbers or range(self.first, self.first + self.count))

    @property
    def run_count(self) -> int:
        """How many batches it was before any were joined to reach the user's batch size."""
        return len(self.joined_from) or 1

    @property
    def samples(self) -> int:
        """How many samples start in it. The first step of a sample stands for them all."""
        return 0 if self.continues_sample else self.count

    def after(self, outputs: Mapping[str, Any]) -> "Batch":
        """The batch with its state taken from these outputs of the step before, in place of FP32's."""
        if not self.carried:
            return self
        state = {name: np.asarray(outputs[output], self.feed[name].dtype) for name, output in self.carried.items()}
        return replace(self, feed=self.feed | state)

    @property
    def label(self) -> str:
        return f"sample {self.first} ({self.origin})"


def joinable_groups(batches: Iterable[Batch], size: int) -> Iterator[list[Batch]]:
    """Groups of up to `size` neighbouring batches that can be joined."""
    group: list[Batch] = []
    for batch in batches:
        if group and not can_join(group[0], batch):
            yield group
            group = []
        group.append(batch)
        if len(group) >= size:
            yield group
            group = []
    if group:
        yield group


def can_join(first: Batch, second: Batch) -> bool:
    """Whether two batches have the same shapes, and the same values in the inputs that have no batch axis."""
    if not first.stacked or first.stacked != second.stacked:
        return False
    for name, values in first.feed.items():
        other = second.feed[name]
        matches = values.shape == other.shape if name in first.stacked else np.array_equal(values, other)
        if not matches:
            return False
    return True


def joined(group: list[Batch]) -> Batch:
    """One batch of all the samples in a group."""
    head = group[0]
    if len(group) == 1:
        return head
    rows = {name: np.concatenate([batch.feed[name] for batch in group]) for name in head.stacked}
    count = sum(batch.count for batch in group)
    numbers = [number for batch in group for number in batch.numbers]
    return Batch(head.feed | rows, count, head.first, head.origin, position=head.position, joined_numbers=numbers)


def joined_rows(rows: list[Batch]) -> Batch:
    """The rows that fill a model's fixed batch, as one."""
    if not all(can_join(rows[0], row) for row in rows[1:]):
        raise Error(f"{rows[-1].label}: got samples that differ in shape, expected {len(rows)} alike")
    return joined(rows)


@dataclass(frozen=True)
class RawFeed:
    """Arrays as the user gave them, before they are fitted to the model's inputs."""

    values: Mapping[str, Any] | Sequence[Any]
    """By input name, or in the order of the inputs."""
    origin: str
    """What messages call it."""
    is_stack: bool = False
    """Whether it is the whole data set, so that axis 0 is known to run over samples."""
