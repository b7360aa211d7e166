"""The data of a streaming model, as steps: each is one chunk of a clip or of a long recording."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from onnxq.data.batch import RawFeed
from onnxq.data.fitting import by_name, stored_or_array
from onnxq.data.step import Step
from onnxq.data.stored_array import StoredArray, block_at
from onnxq.errors import Error
from onnxq.graph.ir import Tensor
from onnxq.graph.shapes import shape_text, shapes_conflict
from onnxq.numerics.arrays import Array

_STEPS_PER_SAMPLE = 32  # of one long recording, which could support no verdict as a single sample


@dataclass(frozen=True)
class _Stack:
    """One input's values for many steps."""

    values: Array | StoredArray
    leading: tuple[int, ...]
    """The lengths of the axes before those of one step: [steps], [clips, steps], or none if all steps share it."""
    lacks_batch_axis: bool = False

    def step(self, place: tuple[int, ...]) -> Array:
        values = block_at(self.values, place if self.leading else ())
        return values[None] if self.lacks_batch_axis else values


def stream_steps(feeds: Iterable[RawFeed], inputs: Sequence[Tensor]) -> Iterator[Step]:
    """A feed is a step, a clip of steps, or a stack of clips. Steps that are in no clip form one recording."""
    recorded = 0  # steps of the present recording
    for raw in feeds:
        given = by_name(raw, inputs)
        stacks = {tensor.name: _stack(given[tensor.name], tensor, raw.origin) for tensor in inputs}
        leading = _shared_leading_axes(stacks, raw.origin)
        # In a stack of all the data, one leading axis runs over the steps of one recording.
        holds_clips = len(leading) >= (2 if raw.is_stack else 1)
        for index in range(math.prod(leading)):
            place = divmod(index, leading[1]) if len(leading) == 2 else (index,)
            read = partial(_read, stacks, place, raw.origin)
            if holds_clips:
                starts_clip = place[-1] == 0
                yield Step(read, starts_sequence=starts_clip, starts_sample=starts_clip)
                recorded = 0
            else:
                yield Step(read, starts_sequence=recorded == 0, starts_sample=recorded % _STEPS_PER_SAMPLE == 0)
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
    step_shape = [tensor.dim(axis) for axis in range(len(tensor.shape))]
    if step_shape and step_shape[0] is None:
        step_shape[0] = 1  # one sequence at a time
    leading = _axes_before(values.shape, step_shape)
    if leading is not None:
        return _Stack(values, leading)
    if step_shape[0] == 1:
        leading = _axes_before(values.shape, step_shape[1:])
        if leading is not None:
            return _Stack(values, leading, lacks_batch_axis=True)
    raise Error(
        f"{origin}: input {tensor.name!r}: got shape {shape_text(values.shape)}, expected steps of "
        f"{shape_text(tensor.shape)}, stacked along axis 0. Cut a recording into the chunks that the model reads"
    )


def _axes_before(shape: tuple[int, ...], step_shape: Sequence[int | None]) -> tuple[int, ...] | None:
    """The axes of a shape that come before those of one step, or None if it does not end in a step's."""
    count = len(shape) - len(step_shape)
    if count < 0 or shapes_conflict(shape[count:], step_shape):
        return None
    return shape[:count]
