"""A source of samples as a stream of feeds that a model can run."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from onnxq.data.batch import Batch, can_join, joinable_groups, joined
from onnxq.data.disk_cache import DiskCache
from onnxq.data.fitting import InputValues, input_values
from onnxq.data.layout import RowTest, SampleLayout
from onnxq.data.options import Data
from onnxq.data.sources import open_source
from onnxq.errors import Error
from onnxq.graph.ir import Tensor, Variable

_LARGEST_RANK = 8


@dataclass(frozen=True)
class Selection:
    """Some of the runs, by their number. The others are never read."""

    only: range = range(2**62)
    without: range = range(0)

    def __contains__(self, run: int) -> bool:
        return run in self.only and run not in self.without

    def split(self, index: int, count: int) -> "Selection":
        return Selection(self.only[index::count], self.without)


@dataclass
class DataProfile:
    """How many samples the data has, and the input shapes in it."""

    used: int = 0
    """In the whole data, once that has been read to its end."""
    left_over: int = 0
    """Samples at the end that do not fill the model's fixed batch."""
    shapes: dict[str, tuple[list[int], list[int]]] = field(default_factory=dict)
    """The least and the greatest length seen along each axis of each input."""
    counts: dict[str, list[int]] = field(default_factory=dict)
    """The greatest values of each small integer input. TensorRT needs them where one sets a shape."""

    def note(self, batch: Batch) -> None:
        arrays = {name: values for name, values in batch.feed.items() if isinstance(values, np.ndarray)}
        small = {k: x for k, x in arrays.items() if x.dtype.kind == "i" and x.ndim < 2 and x.size <= _LARGEST_RANK}
        shapes = {name: (list(values.shape), list(values.shape)) for name, values in arrays.items()}
        self.merge(DataProfile(shapes=shapes, counts={name: x.reshape(-1).tolist() for name, x in small.items()}))

    def merge(self, other: "DataProfile") -> None:
        self.used, self.left_over = max(self.used, other.used), max(self.left_over, other.left_over)
        for name, (least, most) in other.shapes.items():
            known = self.shapes.get(name, (least, most))
            self.shapes[name] = list(map(min, known[0], least)), list(map(max, known[1], most))
        self.counts |= {name: max(values, self.counts.get(name, values)) for name, values in other.counts.items()}


class Samples:
    """Iterates over the smallest batches that the model takes: one sample, or its fixed batch size.

    With `repeated`, a source that can be read only once is copied to a temporary file on the way.
    """

    def __init__(
        self, data: Any, inputs: Sequence[Tensor], row_test: RowTest | bool, repeated: bool, ignored: Sequence[Path]
    ) -> None:
        self.data = data if isinstance(data, Data) else Data(data)
        self._inputs, self._ignored, self._layout = inputs, ignored, SampleLayout(row_test)
        self._source = open_source(self.data, self._inputs, ignored)
        self._cache = DiskCache(self._read(Selection())) if repeated and not self._source.repeats else None
        self.files = self._source.files
        self.profile = DataProfile()
        self._peeked: Iterator[Batch] | None = None

    def __iter__(self) -> Iterator[Batch]:
        return self.selected(Selection())

    def peek(self, samples: int) -> list[Batch]:
        """The first few samples. The next pass starts with them, so a source that cannot repeat loses none."""
        stream = iter(self)
        head = [next(stream)]
        head += islice(stream, max(samples // head[0].count - 1, 0))
        self._peeked = chain(head, stream)
        return head

    def selected(self, selection: Selection) -> Iterator[Batch]:
        if self._peeked is not None and selection == Selection():
            stream, self._peeked = self._peeked, None
            return stream
        if self._cache is None:
            return self._read(selection)
        return (batch for run, batch in enumerate(islice(self._cache, selection.only.stop)) if run in selection)

    def batched(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Join neighbours of one shape, up to the batch size that the user asked for."""
        for group in joinable_groups(batches, self.data.batch_size or 1):
            batch = group[0] if len(group) == 1 else replace(joined(group), joined_from=group)
            self.profile.note(batch)
            yield batch

    def opener(self, data: Data) -> Callable[[], "Samples"]:
        """A function that opens the same samples in another process, without the whole model."""
        inputs = [Variable(tensor.name, tensor.dtype, tensor.shape) for tensor in self._inputs]
        for twin, tensor in zip(inputs, self._inputs, strict=True):
            twin.declared = tensor.declared
        ignored = [path.absolute() for path in self._ignored]
        return partial(Samples, data, inputs, self._layout.rows_are_samples is True, False, ignored)

    def _read(self, selection: Selection) -> Iterator[Batch]:
        used = run = rows_read = 0
        waiting: list[Batch] = []
        for count, is_row, load in self._loaders():
            rows_read += 1
            waiting += [load()] if run in selection else []
            # A fixed batch may be filled from several files.
            if not is_row or rows_read >= self._layout.fixed_batch:
                if not all(can_join(waiting[0], other) for other in waiting[1:]):
                    raise Error(f"{waiting[-1].label}: got samples that differ in shape, expected {rows_read} alike")
                if waiting:
                    batch = joined(waiting)
                    self.profile.note(batch)
                    yield batch
                used, run, rows_read, waiting = used + rows_read * count, run + 1, 0, []
                if run >= selection.only.stop:
                    return
            if used + rows_read >= (self.data.max_samples or math.inf):
                break
        self.profile.used, self.profile.left_over = used, rows_read
        if not used:
            raise Error(
                f"data: got {rows_read} samples, expected at least {self._layout.fixed_batch}, the model's batch size"
            )

    def _loaders(self) -> Iterator[tuple[int, bool, Callable[[], Batch]]]:
        """For each row or feed: its samples, whether it is one row of a batch, and a function that reads it."""
        first = 0
        for raw in self._source.feeds():
            columns, passed_on = input_values(raw, self._inputs)
            cut, runs = self._layout.cuts(columns, raw.is_stack, first)
            joinable = all(column.extra_axes <= 0 for column, _ in cut.values()) and not passed_on
            count = 1 if joinable or not cut else max(n for _, n in cut.values())
            for run in range(runs):
                rows = {name: slice(run * n, (run + 1) * n) for name, (_, n) in cut.items()}
                batch = Batch(passed_on, count, first, raw.origin, tuple(cut) if joinable else ())
                yield count, bool(batch.stacked), partial(_loaded, columns, rows, batch)
                first += count


def _loaded(columns: list[InputValues], rows: dict[str, slice], batch: Batch) -> Batch:
    feed = {column.tensor.name: column.take(rows.get(column.tensor.name), batch.first) for column in columns}
    return replace(batch, feed=feed | batch.feed)
