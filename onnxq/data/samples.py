"""A source of samples as a stream of feeds that a model can run."""

import math
import random
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path

import numpy as np

from onnxq.data.batch import Batch, can_join, joinable_groups, joined
from onnxq.data.disk_cache import DiskCache
from onnxq.data.fitting import InputValues, input_values
from onnxq.data.layout import RowTest, SampleLayout
from onnxq.data.options import Data
from onnxq.data.profile import DataProfile
from onnxq.data.sources import Source, open_source
from onnxq.errors import Error
from onnxq.graph.ir import Tensor, Variable

FEW = 8


@dataclass(frozen=True)
class Selection:
    """Some of the runs, by their number, in rising order. The others are never read."""

    only: Sequence[int] = range(2**62)
    without: Collection[int] = ()

    def __contains__(self, run: int) -> bool:
        return run in self.only and run not in self.without

    def split(self, index: int, count: int) -> "Selection":
        return Selection(self.only[index::count], self.without)


def spread(total: int, count: int, seed: int = 0) -> list[int]:
    """`count` of the numbers under `total`: one from each of as many equal stretches.

    Each has another place in its stretch, so that neither the order of the data nor a period in it decides.
    """
    generator, edges = np.random.default_rng(seed), np.linspace(0, total, min(count, total) + 1).astype(int)
    places = (generator.permutation(len(edges) - 1) + generator.random(len(edges) - 1)) / max(len(edges) - 1, 1)
    return (edges[:-1] + (places * np.diff(edges)).astype(int)).tolist()


class Samples:
    """Iterates over the smallest batches that the model takes: one sample, or its fixed batch size.

    With `repeated`, a source that can be read only once is copied to a temporary file on the way.
    """

    def __init__(
        self, data: Data, source: Source, inputs: Sequence[Tensor], row_test: RowTest | bool, repeated: bool
    ) -> None:
        self.data, self._source, self._inputs = data, source, inputs
        self.state: dict[str, str] = {}
        """The inputs that are fed from the step before, each with its output."""
        self.reopen: Callable[[Data], Samples] | None = None
        """What opens them in another process, where that needs the whole model."""
        self._layout = SampleLayout(row_test, joins=(self.data.batch_size or 1) > 1)
        self._cache = DiskCache(self._read(Selection())) if repeated and not self._source.repeats else None
        self.can_repeat = repeated or self._source.repeats
        self.files, self.holds_images = self._source.files, self._source.holds_images
        self.notes = source.notes
        """What was chosen or skipped in reading them."""
        self.cut_texts = source.cut_texts
        self.unknown_tokens = source.unknown_tokens
        self.profile = DataProfile()
        self._peeked: Iterator[Batch] | None = None
        self._run_count: int | None = None
        self._kept: list[Batch] = []

    def __iter__(self) -> Iterator[Batch]:
        return self.selected(Selection())

    def peek(self, samples: int) -> list[Batch]:
        """The first few samples. The next pass starts with them, so a source that cannot repeat loses none."""
        stream = iter(self)
        head = [next(stream)]
        head += islice(stream, max(samples // head[0].count - 1, 0))
        self._peeked = chain(head, stream)
        return head

    def run_count(self) -> int:
        """How many runs the data holds. Arrays and images are counted without being read."""
        if self._cache is not None:
            self._cache.filled()
        elif self._run_count is None:
            deque(self._read(Selection(without=range(2**62))), maxlen=0)
        assert self._run_count is not None
        return self._run_count

    def batch_count(self) -> int:
        """How many batches the runs give."""
        return self.run_count()

    def few(self) -> Iterable[Batch]:
        """A few samples from all over the data. A stream keeps them as it goes by, so there call it after the pass."""
        if self.can_repeat:
            total = self.run_count()
            return self.selected(Selection(spread(total, max(FEW * total // self.profile.used, 1))))
        if self._peeked is not None:
            deque(self.selected(Selection()), maxlen=0)
        return sorted(self._kept, key=lambda batch: batch.first)

    def selected(self, selection: Selection) -> Iterator[Batch]:
        if self._peeked is not None and selection == Selection():
            stream, self._peeked = self._peeked, None
            return stream
        if self._cache is None:
            return self._read(selection)
        return (batch for run, batch in enumerate(islice(self._cache, selection.only[-1] + 1)) if run in selection)

    def batched(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Join neighbours of one shape, up to the batch size that the user asked for."""
        for group in joinable_groups(batches, self.data.batch_size or 1):
            batch = group[0] if len(group) == 1 else replace(joined(group), joined_from=group)
            self.profile.note(batch)
            yield batch

    def opener(self, data: Data) -> Callable[[], "Samples"]:
        """A function that opens the same samples in another process, if possible without the whole model."""
        if self.reopen is not None:
            return partial(self.reopen, replace(data, tokenizer=data.tokenizer and Path(data.tokenizer).absolute()))
        inputs = [Variable(tensor.name, tensor.dtype, tensor.shape) for tensor in self._inputs]
        for twin, tensor in zip(inputs, self._inputs, strict=True):
            twin.declared = tensor.declared
        ignored = [path.absolute() for path in self._source.ignored]
        return partial(_reopened, data, inputs, self._layout.rows_are_samples is True, ignored)

    def _read(self, selection: Selection) -> Iterator[Batch]:
        used = run = rows_read = 0
        waiting: list[Batch] = []
        for count, is_row, load in self._loaders():
            rows_read += 1
            if run in selection:  # a reader may fill the same array again for the next sample
                waiting.append(load() if self._source.repeats else deepcopy(load()))
            # A fixed batch may be filled from several files.
            if not is_row or rows_read >= self._layout.fixed_batch:
                if not all(can_join(waiting[0], other) for other in waiting[1:]):
                    raise Error(f"{waiting[-1].label}: got samples that differ in shape, expected {rows_read} alike")
                if waiting:
                    batch = joined(waiting)
                    self.profile.note(batch)
                    self._keep(batch, run)
                    yield batch
                used, run, rows_read, waiting = used + rows_read * count, run + 1, 0, []
                if run > selection.only[-1]:
                    return
            if used + rows_read >= (self.data.max_samples or math.inf):
                break
        self.profile.used, self.profile.left_over, self._run_count = used, rows_read, run
        if not used:
            raise Error(
                f"data: got {rows_read} samples, expected at least {self._layout.fixed_batch}, the model's batch size"
            )

    def _keep(self, batch: Batch, run: int) -> None:
        """Reservoir sampling, for `few`."""
        if not self.can_repeat:
            if len(self._kept) < max(FEW // batch.count, 1):
                self._kept.append(batch)
            elif (slot := random.Random(run).randrange(run + 1)) < len(self._kept):
                self._kept[slot] = batch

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


def _reopened(data: Data, inputs: Sequence[Tensor], rows_are_samples: bool, ignored: Sequence[Path]) -> Samples:
    return Samples(data, open_source(data, inputs, ignored), inputs, rows_are_samples, False)


def _loaded(columns: list[InputValues], rows: dict[str, slice], batch: Batch) -> Batch:
    feed = {column.tensor.name: column.take(rows.get(column.tensor.name), batch.first) for column in columns}
    return replace(batch, feed=feed | batch.feed)
