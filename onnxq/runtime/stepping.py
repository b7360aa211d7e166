"""Samples for a model with state: it starts empty, and the FP32 model's outputs feed each next step."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from typing import Any

import numpy as np

from onnxq.data.base import Source
from onnxq.data.batch import Batch, RawFeed
from onnxq.data.decoding import decoding_steps
from onnxq.data.dims import parse_dims
from onnxq.data.disk_cache import DiskCache
from onnxq.data.fitting import as_array, input_values
from onnxq.data.options import Data
from onnxq.data.samples import Reopen, Samples, Selection
from onnxq.data.state import State, inputs_without
from onnxq.data.step import Step
from onnxq.data.streams import stream_steps
from onnxq.errors import Error, quoted
from onnxq.graph.ir import Model, Tensor
from onnxq.numerics.arrays import Array
from onnxq.runtime.ort_backends import Runtime
from onnxq.runtime.runner import Runner


class SteppedSamples(Samples):
    """Each step is one batch. A run is a whole sequence, so that all its steps calibrate or all are set aside."""

    def __init__(
        self, data: Data, source: Source, model: Model, runtime: Runtime, state: State, *, reopen: Reopen | None
    ) -> None:
        if (data.batch_size or 1) > 1:
            raise Error("a model with state is run one sequence at a time. Drop --batch-size, and see --max-batch")
        inputs = inputs_without(model, state.pairs)
        if not source.repeats:
            kept = DiskCache(_as_arrays(raw, inputs) for raw in source.feeds())
            source = replace(source, feeds=partial(iter, kept), repeats=True)
        super().__init__(data, source, inputs, row_test=False, repeated=True, state=state.pairs, reopen=reopen)
        self._model = model
        self._runtime = runtime
        self._tokens = state.tokens
        self._state_inputs = [tensor for tensor in model.graph.inputs if tensor.name in state.pairs]
        fed_dims = {name for tensor in inputs for name in tensor.shape or ()}
        given = parse_dims(data.dim)
        self._sizes = {name: low for name, (low, high) in given.items() if low == high and name not in fed_dims}
        """By dimension, the sizes that the user gave for the state."""
        self._empty_state: dict[str, Array] | None = None
        self._step_count = 0

    def peek(self, samples: int) -> list[Batch]:
        return list(islice(self, samples))

    def batch_count(self) -> int:
        self.run_count()  # it counts the steps too
        return self._step_count

    def _read(self, selection: Selection) -> Iterator[Batch]:
        """The steps of some sequences, still without their state."""
        run = -1
        samples = 0
        steps = 0
        for step in self._steps():
            if step.starts_sample:
                if samples >= (self.data.max_samples or math.inf):
                    break
                samples += 1
            if step.starts_sequence:
                run += 1
            steps += 1
            if run > selection.last:
                return
            if run in selection:
                yield self._without_state(step, sample=samples - 1)
        if not samples:
            raise Error("data: got 0 samples, expected at least one step")
        self.profile.used = samples
        self._run_count = run + 1
        self._step_count = steps

    def _steps(self) -> Iterator[Step]:
        if self._tokens is None:
            return stream_steps(self._source.feeds(), self._inputs)
        grows = any(self._open_axes(tensor) for tensor in self._state_inputs)
        return decoding_steps(self._source.feeds(), self._tokens, self._inputs, grows=grows)

    def _without_state(self, step: Step, sample: int) -> Batch:
        raw = step.read()
        columns, _ = input_values(raw, self._inputs)
        feed = {column.name: column.take(None, sample) for column in columns}
        carried = {} if step.starts_sequence else self.state
        return Batch(feed, 1, sample, raw.origin, carried=carried, continues_sample=not step.starts_sample)

    def _completed(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        return super()._completed(self._with_state(batches))

    def _with_state(self, steps: Iterable[Batch]) -> Iterator[Batch]:
        """Each step with its state: what FP32 gives for the step before, or an empty one."""
        open_once = cache(lambda: self._runtime.open(self._model))
        before = None
        for step in steps:
            if before is not None and step.carried:
                outputs = open_once().run(before.feed, before.label)
                state = {name: outputs[output] for name, output in self.state.items()}
            else:
                if self._empty_state is None:
                    self._empty_state = self._find_empty_state(open_once(), step)
                state = self._empty_state
            before = replace(step, feed=step.feed | state)
            yield before

    def _open_axes(self, tensor: Tensor) -> list[int]:
        """A state input's dynamic axes, except those that are known to be the batch, or whose size is given."""
        batch_names = {given.shape[0] for given in self._inputs if given.shape} - {None, "?"}
        known = {*batch_names, *self._sizes}
        shape = tensor.shape or ()
        return [axis for axis, name in enumerate(shape) if tensor.dim(axis) is None and name not in known]

    def _find_empty_state(self, runner: Runner, first: Batch) -> dict[str, Array]:
        """The zeros that a sequence starts from.

        One dynamic axis may be the length of a cache, which starts at 0. The last is tried, then the first, then none.
        A try succeeds if the model runs, and the state that it gives back is not empty.
        """
        if shapeless := [tensor.name for tensor in self._state_inputs if tensor.shape is None]:
            raise Error(
                f"the state {quoted(shapeless)} has no shape in the model. Export it with one, or give its values"
            )
        problem = Error("its outputs are empty")
        for position in (-1, 0, None):
            state = {tensor.name: self._zeros(tensor, position) for tensor in self._state_inputs}
            try:
                outputs: Mapping[str, Any] = runner.run(first.feed | state, first.label)
            except Error as error:
                problem = error
                continue
            if all(np.size(outputs[name]) for name in self.state.values()):
                return state
        fix = "Give its sizes with --dim. If it cannot start empty, give the state in the data"
        raise Error(f"with an empty state, {problem}. {fix}")

    def _zeros(self, tensor: Tensor, position: int | None) -> Array:
        """Zeros for a state input. The open axis at `position` gets the length 0, and other open axes get 1."""
        shape = [tensor.dim(axis) or self._sizes.get(str(name), 1) for axis, name in enumerate(tensor.shape or ())]
        open_axes = self._open_axes(tensor)
        if open_axes and position is not None:
            shape[open_axes[position]] = 0
        return np.zeros(shape, tensor.dtype)


def _as_arrays(raw: RawFeed, inputs: Sequence[Tensor]) -> RawFeed:
    """A feed in a form that can be pickled. A key that is no input keeps only its name, for messages."""
    if not isinstance(raw.values, Mapping):
        return replace(raw, values=[as_array(values, raw.origin) for values in raw.values[: len(inputs)]])
    arrays: dict[str, Array | None] = dict.fromkeys(raw.values)
    for tensor in inputs:
        if tensor.name in raw.values:
            arrays[tensor.name] = as_array(raw.values[tensor.name], raw.origin)
    return replace(raw, values=arrays)
