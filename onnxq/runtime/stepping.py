"""Samples for a model with state: it starts empty, and the FP32 model's outputs feed each next step."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from typing import Any

import numpy as np

from onnxq.data.batch import Batch, RawFeed
from onnxq.data.decoding import decoding_steps
from onnxq.data.disk_cache import DiskCache
from onnxq.data.fitting import as_array, input_values
from onnxq.data.options import Data
from onnxq.data.samples import Samples, Selection
from onnxq.data.sequences import Step, stream_steps
from onnxq.data.sources import Source
from onnxq.data.token_inputs import TokenInputs
from onnxq.errors import Error, quoted
from onnxq.graph.ir import Model, Tensor
from onnxq.numerics.arrays import Array
from onnxq.runtime.runner import Runner
from onnxq.runtime.session import Runtime


@dataclass(frozen=True)
class State:
    """What onnxq makes for a model in each step."""

    pairs: Mapping[str, str]
    """The inputs that are fed from the step before, each with its output."""
    tokens: TokenInputs | None = None
    """For a decoder, the inputs that follow its ids."""


class SteppedSamples(Samples):
    """Each step is one batch. A run is a whole sequence, so that all its steps calibrate or all are set aside."""

    def __init__(self, data: Data, source: Source, model: Model, runtime: Runtime, state: State) -> None:
        if (data.batch_size or 1) > 1:
            raise Error("a model with state is run one sequence at a time. Drop --batch-size, and see --max-batch")
        self._model = model
        self._runtime = runtime
        self._tokens = state.tokens
        self._states = [tensor for tensor in model.graph.inputs if tensor.name in state.pairs]
        self._empty: dict[str, Array] | None = None
        self._step_count = 0
        inputs = [tensor for tensor in model.graph.inputs if tensor.name not in state.pairs]
        if not source.repeats:
            kept = DiskCache(_as_arrays(raw, inputs) for raw in source.feeds())
            source = replace(source, feeds=partial(iter, kept), repeats=True)
        super().__init__(data, source, inputs, False, True)
        self.state = dict(state.pairs)

    def peek(self, samples: int) -> list[Batch]:
        return list(islice(self, samples))

    def batch_count(self) -> int:
        self.run_count()
        return self._step_count

    def _read(self, selection: Selection) -> Iterator[Batch]:
        session = cache(lambda: self._runtime.open(self._model))
        runs = samples = steps = 0
        batch = None
        for step in self._steps():
            if step.starts_sample and samples >= (self.data.max_samples or math.inf):
                break
            runs += step.starts_sequence
            samples += step.starts_sample
            steps += 1
            if runs - 1 > selection.only[-1]:
                return
            if runs - 1 in selection:
                batch = self._batch(step, samples - 1, None if step.starts_sequence else batch, session())
                self.profile.note(batch)
                yield batch
        if not samples:
            raise Error("data: got 0 samples, expected at least one step")
        self.profile.used = samples
        self._run_count = runs
        self._step_count = steps

    def _steps(self) -> Iterator[Step]:
        if self._tokens is None:
            return stream_steps(self._source.feeds(), self._inputs)
        grows = any(map(self._open_axes, self._states))
        return decoding_steps(self._source.feeds(), self._tokens, self._inputs, grows)

    def _batch(self, step: Step, sample: int, before: Batch | None, session: Runner) -> Batch:
        """A step with its state: what FP32 gives for the step before, or an empty one."""
        raw = step.read()
        columns, _ = input_values(raw, self._inputs)
        feed = {column.tensor.name: column.take(None, sample) for column in columns}
        batch = Batch(feed, 1, sample, raw.origin, continues_sample=not step.starts_sample)
        if before is None:
            self._empty = self._empty or self._empty_state(session, batch)
            return replace(batch, feed=feed | self._empty)
        outputs = session.run(before.feed, before.label)
        state = {name: outputs[output] for name, output in self.state.items()}
        return replace(batch, feed=feed | state, carried=self.state)

    def _open_axes(self, tensor: Tensor) -> list[int]:
        """A state's dynamic axes, but for those that are known to be the batch."""
        batch_names = {x.shape[0] for x in self._inputs if x.shape} - {None, "?"}
        return [
            axis for axis, name in enumerate(tensor.shape or ()) if tensor.dim(axis) is None and name not in batch_names
        ]

    def _empty_state(self, session: Runner, first: Batch) -> dict[str, Array]:
        """Zeros. A dynamic axis is a cache's length, and so 0, if the model runs with that and the cache then grows."""
        if shapeless := [tensor.name for tensor in self._states if tensor.shape is None]:
            raise Error(
                f"the state {quoted(shapeless)} has no shape in the model. Export it with one, or give its values"
            )
        problem = Error("its outputs are empty")
        for pick in (slice(-1, None), slice(1), slice(0)):
            state = {x.name: _zeros(x, self._open_axes(x)[pick]) for x in self._states}
            try:
                outputs: Mapping[str, Any] = session.run(first.feed | state, first.label)
            except Error as error:
                problem = error
                continue
            if all(np.size(outputs[name]) for name in self.state.values()):
                return state
        raise Error(f"with an empty state, {problem}. If it cannot start empty, give the state in the data")


def _zeros(tensor: Tensor, empty_axes: Sequence[int]) -> Array:
    shape = [0 if axis in empty_axes else tensor.dim(axis) or 1 for axis in range(tensor.rank or 0)]
    return np.zeros(shape, tensor.dtype)


def _as_arrays(raw: RawFeed, inputs: Sequence[Tensor]) -> RawFeed:
    """A feed in a form that can be pickled. Of a key that is no input, only the name matters."""
    if not isinstance(raw.values, Mapping):
        return replace(raw, values=[as_array(values, raw.origin) for values in raw.values[: len(inputs)]])
    arrays = {x.name: as_array(raw.values[x.name], raw.origin) for x in inputs if x.name in raw.values}
    return replace(raw, values=dict.fromkeys(raw.values) | arrays)
