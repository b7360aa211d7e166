"""Samples as a source yields them, and as the batches that a model runs on."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Batch:
    """The inputs for one run of a model, and where in the data they are from."""

    feed: dict[str, Any]
    count: int
    first: int
    """The number of its first sample in the whole data."""
    origin: str
    stacked: tuple[str, ...] = ()
    """The inputs along whose axis 0 it can be joined to another batch."""

    joined_from: Sequence["Batch"] = ()
    carried: Mapping[str, str] = field(default_factory=dict)
    """For a later step of a sequence: each input whose state is from the batch just before, with its output."""
    continues_sample: bool = False
    """Whether it counts as one sample with the batch before it."""

    @property
    def samples(self) -> int:
        """How many samples start in it. The first step of a sample stands for them all."""
        return 0 if self.continues_sample else self.count

    def after(self, outputs: Mapping[str, Any]) -> "Batch":
        """With the state that another model's step before it gave."""
        state = {name: np.asarray(outputs[x], self.feed[name].dtype) for name, x in self.carried.items()}
        return replace(self, feed=self.feed | state) if state else self

    @property
    def label(self) -> str:
        return f"sample {self.first} ({self.origin})"


def joinable_groups(batches: Iterable[Batch], size: int) -> Iterator[list[Batch]]:
    """Runs of up to `size` neighbouring batches that can be joined."""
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
    return bool(first.stacked) and first.stacked == second.stacked and all(
        values.shape == second.feed[name].shape if name in first.stacked else np.array_equal(values, second.feed[name])
        for name, values in first.feed.items()
    )  # fmt: skip


def joined(group: list[Batch]) -> Batch:
    """One batch of all the samples in a group."""
    head = group[0]
    if len(group) == 1:
        return head
    rows = {name: np.concatenate([batch.feed[name] for batch in group]) for name in head.stacked}
    return Batch(head.feed | rows, sum(batch.count for batch in group), head.first, head.origin)


@dataclass(frozen=True)
class RawFeed:
    """Arrays as the user gave them, before they are fitted to the model's inputs."""

    values: Mapping[str, Any] | Sequence[Any]
    """By input name, or in the order of the inputs."""
    origin: str
    """What messages call it."""
    is_stack: bool = False
    """Whether it is the whole data set, so that axis 0 is known to run over samples."""
