"""The data of a model that reads chunks, as steps. No step has its state yet, and none is read until it is wanted."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from onnxq.data.batch import RawFeed
from onnxq.data.fitting import by_name, stored_or_array
from onnxq.data.numpy_files import StoredArray, block_at
from onnxq.errors import Error
from onnxq.graph.ir import Tensor
from onnxq.graph.shapes import shape_text, shapes_conflict
from onnxq.numerics.arrays import Array

_STEPS_PER_SAMPLE = 32  # of one long recording, which could support no verdict as a single sample


@dataclass(frozen=True)
class Step:
    """One run of a model with state. It must be read before the next step is drawn, which may close its file."""

    read: Callable[[], RawFeed]
    starts_sequence: bool
    starts_sample: bool


@dataclass(frozen=True)
class _Stack:
    """One input's values for many steps."""

    values: Array | StoredArray
    leading: tuple[int, ...]
    """The axes that come before one step's."""
    lacks_batch_axis: bool = False

    def step(self, place: tuple[int, ...]) -> Array:
        values = block_at(self.values, place if self.leading else ())
        return values[None] if self.lacks_batch_axis else values


def stream_steps(feeds: Iterable[RawFeed], inputs: Sequence[Tensor]) -> Iterator[Step]:
    """A feed is a step, a clip of steps, or a stack of clips. Steps that are in no clip form one recording."""
    recorded = 0
    for raw in feeds:
        given = by_name(raw, inputs)
        stacks = {tensor.name: _stack(given[tensor.name], tensor, raw.origin) for tensor in inputs}
        leading = _shared_leading_axes(stacks, raw.origin)
        holds_clips = len(leading) > raw.is_stack
        for index in range(math.prod(leading)):
            place = divmod(index, leading[1]) if len(leading) == 2 else (index,)
            read = partial(_read, stacks, place, raw.origin)
            if holds_clips:
                recorded = 0
                yield Step(read, place[-1] == 0, place[-1] == 0)
            else:
                yield Step(read, recorded == 0, recorded % _STEPS_PER_SAMPLE == 0)
                recorded += 1


def _read(stacks: Mapping[str, _Stack], place: tuple[int, ...], origin: str) -> RawFeed:
    return RawFeed({name: stack.step(place) for name, stack in stacks.items()}, origin)


def _shared_leading_axes(stacks: Mapping[str, _Stack], origin: str) -> tuple[int, ...]:
    leading = {name: stack.leading for name, stack in stacks.items() if stack.leading}
    shapes = set(leading.values())
    if len(shapes) > 1 or any(len(shape) > 2 for shape in shapes):
        found = ", ".join(f"{shape_text(shape)} for {name!r}" for name, shape in leading.items())
        raise Error(f"{origin}: got the leading axes {found}, expected [steps] or [clips, steps], the same for all")
    return shapes.pop() if shapes else ()


def _stack(given: Any, tensor: Tensor, origin: str) -> _Stack:
    values = stored_or_array(given, origin)
    if tensor.shape is None:
        return _Stack(values, ())
    one = [1 if axis == 0 and tensor.dim(0) is None else tensor.dim(axis) for axis in range(len(tensor.shape))]
    count = len(values.shape) - len(one)
    if count >= 0 and not shapes_conflict(values.shape[count:], one):
        return _Stack(values, values.shape[:count])
    if count >= -1 and one[0] == 1 and not shapes_conflict(values.shape[count + 1 :], one[1:]):
        return _Stack(values, values.shape[: count + 1], lacks_batch_axis=True)
    raise Error(
        f"{origin}: input {tensor.name!r}: got shape {shape_text(values.shape)}, expected steps of "
        f"{shape_text(tensor.shape)}, stacked along axis 0. Cut a recording into the chunks that the model reads"
    )
