"""An order of the samples that depends only on their content, so that the order they came in changes no result.

A *unit* is the least that can be moved: one sample, or one whole sequence of a model with state. Units are numbered as
the source gives them. A model with a fixed batch takes several in each run.
"""

import hashlib
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, groupby
from typing import Any

import numpy as np

from onnxq.data.batch import Batch, joined_rows
from onnxq.data.disk_cache import DiskList

_WINDOW_BYTES = 1 << 31  # the most that is put in order on disk at once. More data takes more sweeps of the source

UnitReader = Callable[[Sequence[int]], Iterable[Batch]]
"""Gives the batches of the units with these numbers, which rise."""


@dataclass(frozen=True)
class _Unit:
    number: int
    digest: bytes
    layout: bytes | None
    """Equal for units that can share a batch, and None for one that cannot share any."""
    samples: int
    size: int
    """In bytes."""


@dataclass(frozen=True)
class _Run:
    units: list[int]
    position: int
    """How many samples the runs before it hold."""
    size: int


@dataclass(frozen=True)
class ContentOrder:
    """The runs of a data set, sorted by a hash of their content. That is as good as a shuffle."""

    runs: list[_Run]
    samples: int
    left_over: int
    """The samples that fill no fixed batch."""

    @staticmethod
    def of(batches: Iterable[Batch], fixed_batch: Callable[[], int]) -> "ContentOrder":
        """From the batches of all the units. `fixed_batch` is asked once they have been read."""
        units = [_described(number, unit) for number, unit in enumerate(_units(batches))]
        units.sort(key=lambda unit: unit.digest)
        runs = []
        position = 0
        for members in sorted(_in_runs(units, fixed_batch()), key=lambda members: members[0].digest):
            runs.append(_Run([unit.number for unit in members], position, sum(unit.size for unit in members)))
            position += sum(unit.samples for unit in members)
        return ContentOrder(runs, position, left_over=sum(unit.samples for unit in units) - position)

    def read(self, runs: Iterable[int], reader: UnitReader) -> Iterator[Batch]:
        """The batches of these runs. A source is read from front to back, so they wait on disk for their turn."""
        for window in _windows(self.runs[index] for index in runs):
            numbers = sorted(number for run in window for number in run.units)
            waiting: DiskList[Batch] = DiskList()
            places = {}
            for number, unit in zip(numbers, _units(reader(numbers)), strict=False):
                places[number] = [waiting.append(batch) for batch in unit]
            for run in window:
                yield from _batches_of(run, waiting, places)


def _units(batches: Iterable[Batch]) -> Iterator[Iterable[Batch]]:
    """The batches of each unit: one that carries no state, and the later steps that do."""
    numbers = count()
    number = 0

    def unit_of(batch: Batch) -> int:
        nonlocal number
        if not batch.carried:
            number = next(numbers)
        return number

    return (unit for _, unit in groupby(batches, unit_of))


def _described(number: int, unit: Iterable[Batch]) -> _Unit:
    content = hashlib.sha256()
    layout = None
    samples = 0
    size = 0
    for batch in unit:
        for name in sorted(batch.feed):
            values = _as_bytes(batch.feed[name])
            content.update(repr((name, getattr(batch.feed[name], "shape", None))).encode())
            content.update(values)
            size += len(values)
        samples += batch.samples
        layout = _layout_of(batch)
    return _Unit(number, content.digest(), layout, samples, size)


def _layout_of(batch: Batch) -> bytes | None:
    """A hash of what the rows of one batch have in common: their shapes, and the inputs with no batch axis."""
    if not batch.stacked:
        return None
    layout = hashlib.sha256()
    for name, values in sorted(batch.feed.items()):
        layout.update(repr(values.shape).encode() if name in batch.stacked else _as_bytes(values))
    return layout.digest()


def _as_bytes(values: Any) -> bytes:
    is_numeric = isinstance(values, np.ndarray) and values.dtype != object
    return values.tobytes() if is_numeric else pickle.dumps(values)


def _in_runs(units: Sequence[_Unit], fixed_batch: int) -> list[list[_Unit]]:
    """The units in runs. Rows of one layout fill a fixed batch together, and the last few rows may fill none."""
    runs = []
    unfilled: dict[bytes, list[_Unit]] = {}
    for unit in units:
        if unit.layout is None:
            runs.append([unit])
            continue
        unfilled.setdefault(unit.layout, []).append(unit)
        if len(unfilled[unit.layout]) == fixed_batch:
            runs.append(unfilled.pop(unit.layout))
    rest = [unit for rows in unfilled.values() for unit in rows]
    if len(rest) >= fixed_batch:  # their layouts differ, so reading this run refuses the data
        runs.append(rest[:fixed_batch])
    return runs


def _windows(runs: Iterable[_Run]) -> Iterator[list[_Run]]:
    window: list[_Run] = []
    size = 0
    for run in runs:
        if window and size + run.size > _WINDOW_BYTES:
            yield window
            window = []
            size = 0
        window.append(run)
        size += run.size
    if window:
        yield window


def _batches_of(run: _Run, waiting: DiskList[Batch], places: Mapping[int, list[int]]) -> Iterator[Batch]:
    """A fixed batch of rows, or else the batches of the run's one unit."""
    batches: Iterable[Batch] = (waiting[place] for number in run.units for place in places[number])
    if len(run.units) > 1:
        batches = [joined_rows(list(batches))]
    started = 0
    for batch in batches:
        started += batch.samples
        yield replace(batch, position=run.position + started - batch.count)
