"""A source of samples as a stream of batches that a model can run.

A *run* is the least that the model takes at once: one sample, or as many as its fixed batch size. Runs are numbered
from 0, and are the unit in which data is selected, shared out and set aside.
"""

import math
import random
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path

import numpy as np

from onnxq.data.base import Kind, Source
from onnxq.data.batch import Batch, joinable_groups, joined, joined_rows
from onnxq.data.content_order import ContentOrder
from onnxq.data.disk_cache import DiskCache
from onnxq.data.fitting import InputValues, input_values
from onnxq.data.guessing import possible_images
from onnxq.data.layout import RowTest, SampleLayout
from onnxq.data.options import Data
from onnxq.data.profile import DataProfile
from onnxq.data.sources import open_source
from onnxq.errors import Error
from onnxq.graph.ir import Tensor, Variable

FEW = 8
"""How many samples `Samples.few` gives."""
_ALL_RUNS = range(2**62)

Reopen = Callable[[Data], "Samples"]


@dataclass(frozen=True)
class Selection:
    """Some of the runs, by their number, in rising order. The others are never read."""

    only: Sequence[int] = _ALL_RUNS
    without: Collection[int] = ()

    def __contains__(self, run: int) -> bool:
        return run <= self.last and self.only[bisect_left(self.only, run)] == run and run not in self.without

    @property
    def last(self) -> int:
        """No run after this one is selected."""
        return self.only[-1]

    def split(self, index: int, count: int) -> "Selection":
        """One of `count` shares that together make up the selection."""
        return Selection(self.only[index::count], self.without)


def spread(total: int, count: int, seed: int = 0) -> list[int]:
    """A stratified sample of `count` numbers under `total`: one from each of as many equal stretches.

    Each has another offset in its stretch, so that neither sorted nor periodic data biases the choice.
    """
    generator = np.random.default_rng(seed)
    stretches = min(count, total)
    edges = np.linspace(0, total, stretches + 1).astype(int)
    fractions = (generator.permutation(stretches) + generator.random(stretches)) / max(stretches, 1)
    offsets = (fractions * np.diff(edges)).astype(int)
    return (edges[:-1] + offsets).tolist()


@dataclass(frozen=True)
class _Piece:
    """A part of a raw feed that has not been read yet: one row of a batch, or all that one run takes."""

    count: int
    """How many samples it holds."""
    is_row: bool
    load: Callable[[], Batch]


class Samples:
    """Iterates over the runs, each as one batch. `runtime.opening.open_samples` makes it.

    With `repeated`, a source that can be read only once is copied to a temporary file on the way. `reopen` opens the
    same data in another process, and is given only if that takes the whole model.
    """

    def __init__(
        self,
        data: Data,
        source: Source,
        inputs: Sequence[Tensor],
        *,
        row_test: RowTest | bool,
        repeated: bool,
        state: Mapping[str, str] | None = None,
        reopen: Reopen | None = None,
    ) -> None:
        self.data = data
        self.kind: Kind = source.kind
        self.mask = source.mask
        """The input that the source declares to be 0 at padding. Arrays declare none."""
        self.state = dict(state or {})
        """The inputs that are fed from the step before, each with its output."""
        self.can_repeat = repeated or source.repeats
        self.files = source.files
        self.notes = source.notes
        """What was chosen or skipped in reading them."""
        self.vocabulary = source.vocabulary
        self.cut_texts = source.cut_texts
        self.unknown_tokens = source.unknown_tokens
        self.profile = DataProfile()
        """It grows as the samples are read."""

        self._source = source
        self._inputs = inputs
        self._reopen = reopen
        self._layout = SampleLayout(row_test, joins=(data.batch_size or 1) > 1)
        self._peeked: Iterator[Batch] | None = None
        self._run_count: int | None = None
        self._reservoir: list[Batch] = []
        self._order: ContentOrder | None = None
        self._joins_rows = True
        self._cache: DiskCache[Batch] | None = None
        if repeated and not source.repeats:
            self._cache = DiskCache(self._read(Selection()))

    def __iter__(self) -> Iterator[Batch]:
        return self.selected(Selection())

    def sort_by_content(self, order: ContentOrder | None = None) -> None:
        """From now on, number and read the runs in an order that only their content decides.

        Call it before any other read. It takes a pass over the data, unless another process has found the `order`.
        """
        self._joins_rows = False  # the order decides which rows share a fixed batch
        if order is None:
            order = ContentOrder.of(self._from_source(Selection()), lambda: self._layout.fixed_batch)
        self._order = order
        self._record_counts(order.samples, order.left_over, runs=len(order.runs))

    def image_inputs(self, batch: Batch) -> list[str]:
        """The inputs that hold a batch of images, whether those came as image files or as arrays."""
        if self.kind not in ("images", "arrays"):
            return []
        return possible_images(batch.feed)

    def peek(self, samples: int) -> list[Batch]:
        """The first few samples. The next pass starts with them, so a source that cannot repeat loses none."""
        stream = iter(self)
        first = next(stream)
        more_runs = max(samples // first.count - 1, 0)
        head = [first, *islice(stream, more_runs)]
        self._peeked = chain(head, stream)
        return head

    def run_count(self) -> int:
        """How many runs the data holds. Arrays and images are counted without being read."""
        if self._order is not None:
            return len(self._order.runs)
        if self._cache is not None:
            self._cache.filled()
        elif self._run_count is None:
            _exhaust(self._read(Selection(without=_ALL_RUNS)))
        assert self._run_count is not None
        return self._run_count

    def batch_count(self) -> int:
        """How many batches the runs give."""
        return self.run_count()

    def few(self) -> Iterable[Batch]:
        """A few samples from all over the data. For a source that is read only once, call it after that pass."""
        if self.can_repeat:
            total = self.run_count()
            wanted_runs = max(FEW * total // self.profile.used, 1)
            return self.selected(Selection(spread(total, wanted_runs)))
        if self._peeked is not None:
            _exhaust(self)
        return sorted(self._reservoir, key=lambda batch: batch.first)

    def selected(self, selection: Selection) -> Iterator[Batch]:
        """The batches of some runs."""
        if self._peeked is not None and selection == Selection():
            stream = self._peeked
            self._peeked = None
            return stream
        if self._order is None:
            return self._completed(self._from_source(selection))
        runs = [run for run in range(len(self._order.runs)) if run in selection]
        return self._completed(self._order.read(runs, lambda units: self._from_source(Selection(units))))

    def batched(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Join neighbours of one shape, up to the batch size that the user asked for."""
        for group in joinable_groups(batches, self.data.batch_size or 1):
            batch = group[0] if len(group) == 1 else replace(joined(group), joined_from=group)
            self.profile.note(batch)
            yield batch

    def opener(self, data: Data) -> Callable[[], "Samples"]:
        """A function that opens the same samples in another process, if possible without the whole model."""
        return partial(_in_order, self._unordered_opener(data), self._order)

    def _unordered_opener(self, data: Data) -> Callable[[], "Samples"]:
        if data.preprocessor:
            data = replace(data, preprocessor=Path(data.preprocessor).absolute())
        if self._reopen is not None:
            if data.tokenizer:
                data = replace(data, tokenizer=Path(data.tokenizer).absolute())
            return partial(self._reopen, data)
        return partial(
            _reopened,
            data,
            inputs=[_without_graph(tensor) for tensor in self._inputs],
            ignored=[path.absolute() for path in self._source.ignored],
            rows_are_samples=self._layout.rows_are_samples is True,
        )

    def _completed(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """The last stage of reading, once the batches are in their order."""
        for batch in batches:
            self.profile.note(batch)
            yield batch

    def _from_source(self, selection: Selection) -> Iterator[Batch]:
        """Some batches, numbered and ordered as the source gives them."""
        if self._cache is None:
            return self._read(selection)
        batches = islice(self._cache, selection.last + 1)
        return (batch for run, batch in enumerate(batches) if run in selection)

    def _read(self, selection: Selection) -> Iterator[Batch]:
        """One pass over the source. A pass that reaches the end records how many samples and runs there are."""
        used = 0
        run = 0
        pieces_in_run = 0
        loaded: list[Batch] = []
        for piece in self._pieces():
            pieces_in_run += 1
            if run in selection:
                loaded.append(self._load(piece))
            # A fixed batch may be filled from several files.
            if not (piece.is_row and self._joins_rows) or pieces_in_run >= self._layout.fixed_batch:
                if loaded:
                    yield self._finish_run(loaded, run)
                used += pieces_in_run * piece.count
                run += 1
                pieces_in_run = 0
                loaded = []
                if run > selection.last:
                    return
            if used + pieces_in_run >= (self.data.max_samples or math.inf):
                break
        self._record_counts(used, left_over=pieces_in_run, runs=run)

    def _record_counts(self, used: int, left_over: int, runs: int) -> None:
        self.profile.used = used
        self.profile.left_over = left_over
        self._run_count = runs
        if not used:
            needed = self._layout.fixed_batch
            raise Error(f"data: got {left_over} samples, expected at least {needed}, the model's batch size")

    def _pieces(self) -> Iterator[_Piece]:
        first_sample = 0
        for raw in self._source.feeds():
            columns, passed_on = input_values(raw, self._inputs)
            division = self._layout.divide(columns, is_stack=raw.is_stack, first_sample=first_sample)
            is_joinable = not passed_on and all(cut.column.extra_axes <= 0 for cut in division.cuts)
            if is_joinable:
                count = 1
                stacked = tuple(cut.column.name for cut in division.cuts)
            else:
                count = max((cut.rows for cut in division.cuts), default=1)
                stacked = ()
            for index in range(division.pieces):
                unfilled = Batch(passed_on, count, first_sample, raw.origin, stacked)
                load = partial(_filled, unfilled, columns, division.rows_of(index))
                yield _Piece(count, is_row=bool(stacked), load=load)
                first_sample += count

    def _load(self, piece: _Piece) -> Batch:
        if self._source.repeats:
            return piece.load()
        return deepcopy(piece.load())  # a calibration reader may fill the same array again for the next sample

    def _finish_run(self, rows: list[Batch], run: int) -> Batch:
        batch = joined_rows(rows)
        if not self.can_repeat:
            self._offer_to_reservoir(batch, run)
        return batch

    def _offer_to_reservoir(self, batch: Batch, run: int) -> None:
        """Reservoir sampling, so that `few` has samples from all over a source that is read only once."""
        if len(self._reservoir) < max(FEW // batch.count, 1):
            self._reservoir.append(batch)
            return
        slot = random.Random(run).randrange(run + 1)
        if slot < len(self._reservoir):
            self._reservoir[slot] = batch


def _filled(batch: Batch, columns: Sequence[InputValues], rows: Mapping[str, slice]) -> Batch:
    """The batch with its tensors read. An input that has no entry in `rows` is taken whole."""
    feed = {column.name: column.take(rows.get(column.name), batch.first) for column in columns}
    return replace(batch, feed=feed | batch.feed)


def _without_graph(tensor: Tensor) -> Variable:
    """A copy of an input that can be pickled without the model."""
    copy = Variable(tensor.name, tensor.dtype, tensor.shape)
    copy.declared = tensor.declared
    return copy


def _reopened(data: Data, inputs: Sequence[Tensor], ignored: Sequence[Path], rows_are_samples: bool) -> Samples:
    source = open_source(data, inputs, ignored)
    return Samples(data, source, inputs, row_test=rows_are_samples, repeated=False)


def _in_order(reopen: Callable[[], Samples], order: ContentOrder | None) -> Samples:
    samples = reopen()
    if order is not None:
        samples.sort_by_content(order)
    return samples


def _exhaust(batches: Iterable[Batch]) -> None:
    deque(batches, maxlen=0)
