"""The data of a decoder, as steps: each row of ids is a prompt, and then its last few tokens one by one."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from onnxq.data.batch import RawFeed
from onnxq.data.fitting import InputValues, by_name, input_values, stored_or_array
from onnxq.data.numpy_files import block_at
from onnxq.data.sequences import Step
from onnxq.data.token_inputs import TokenInputs, table_rows
from onnxq.errors import Error
from onnxq.graph.ir import Tensor
from onnxq.graph.shapes import shape_text
from onnxq.numerics.arrays import Array

DECODING_STEPS = 4
_ENCODER_WORDS = re.compile(r"(?<![a-z])(enc|cross|memory|source|src)", re.IGNORECASE)


def decoder_inputs(tokens: TokenInputs, inputs: Sequence[Tensor], given: Mapping[str, Any]) -> TokenInputs | None:
    """The inputs that follow a decoder's tokens, or None where the data is a stream with some ids in each step.

    The other `inputs`, such as an encoder's keys and their mask, are the context of each row.
    """
    context = tokens.others(inputs)
    if not context:
        return tokens
    shape = stored_or_array(given[tokens.ids.name], tokens.ids.name).shape
    width = tokens.ids.dim(1)
    has_rows = len(shape) == 2 or (len(shape) == 1 and width is None)
    if table_rows(tokens.ids) is None or not has_rows or shape[-1] == (width or 1):
        return None
    context_axes = {_token_axis(tensor) for tensor in context} - {None, _token_axis(tokens.ids)}

    def masks_context(mask: Tensor) -> bool:
        differs = mask.name in given and stored_or_array(given[mask.name], mask.name).shape != shape
        return differs or _token_axis(mask) in context_axes or _ENCODER_WORDS.search(mask.name) is not None

    roles = {tensor: role for tensor, role in tokens.roles.items() if role != "mask" or not masks_context(tensor)}
    return replace(tokens, roles=roles)


def decoding_steps(
    feeds: Iterable[RawFeed], tokens: TokenInputs, inputs: Sequence[Tensor], grows: bool
) -> Iterator[Step]:
    """The steps of each row of ids. `grows` is true for a key-value cache, whose tokens the mask covers too."""
    for raw in feeds:
        rows = _Rows(raw, tokens, inputs)
        for row in range(rows.count):
            real = rows.real_positions(row)
            for start, end in _spans(len(real), tokens.ids.dim(1)):
                yield Step(partial(rows.step, row, real[start:end], start, grows), start == 0, start == 0)


def _spans(length: int, width: int | None) -> Iterator[tuple[int, int]]:
    """Where each step starts and ends."""
    if width or not length:
        return pairwise([*range(0, length, width or 1), length])
    return pairwise([0, *range(max(length - DECODING_STEPS, 1), length + 1)])


class _Rows:
    """One raw feed's rows of ids, each with its values of the other inputs."""

    def __init__(self, raw: RawFeed, tokens: TokenInputs, inputs: Sequence[Tensor]) -> None:
        self._tokens = tokens
        self._origin = raw.origin
        others = tokens.others(inputs)
        needed = [tensor for tensor in inputs if tensor is tokens.ids or tensor in others]
        lists_all = not isinstance(raw.values, Mapping) and len(raw.values) >= len(inputs)
        given = by_name(raw, inputs if lists_all else needed)
        arrays = {x: stored_or_array(given[x.name], raw.origin) for x in inputs if x.name in given}
        shape = arrays[tokens.ids].shape
        self._leading = shape[:-1]
        self.count = shape[0] if self._leading else 1
        masks = [values for x, values in arrays.items() if tokens.roles.get(x) == "mask"]
        if len(shape) not in (1, 2) or any(mask.shape != shape for mask in masks):
            raise Error(f"{raw.origin}: got ids as {shape_text(shape)}, expected [texts, tokens], as any mask is")
        self._mask = masks[0] if masks else None
        self._length = shape[-1]
        self._by_token = {
            x: values for x, values in arrays.items() if values.shape[: len(shape)] == shape and self._follows_ids(x)
        }
        context = [tensor for tensor in others if tensor not in self._by_token]
        self._context, _ = input_values(RawFeed(given, raw.origin), context)
        self._latest: tuple[int, dict[Tensor, Array]] | None = None

    def real_positions(self, row: int) -> Array:
        """Where a row has no padding."""
        if self._mask is None:
            return np.arange(self._length)
        return np.flatnonzero(block_at(self._mask, self._place(row)))

    def step(self, row: int, positions: Array, past: int, grows: bool) -> RawFeed:
        values = self._row(row)
        ids = values[self._tokens.ids][positions]
        feed = self._tokens.feed(ids, past, mask=None if grows else np.ones_like(ids))
        for tensor in self._by_token:
            part = values[tensor][positions]
            feed[tensor.name] = part if tensor.rank == 1 else part[None]
        return RawFeed(feed | {column.tensor.name: values[column.tensor] for column in self._context}, self._origin)

    def _row(self, row: int) -> dict[Tensor, Array]:
        """It is read once for all its steps, as going back in a compressed file starts from the beginning."""
        if self._latest is None or self._latest[0] != row:
            values = {tensor: block_at(stack, self._place(row)) for tensor, stack in self._by_token.items()}
            self._latest = row, values | {column.tensor: self._context_of(column, row) for column in self._context}
        return self._latest[1]

    def _context_of(self, column: InputValues, row: int) -> Array:
        has_batch_axis = bool(column.tensor.rank) and column.tensor.dim(0) in (None, 1)
        is_shared = column.rows == 1 or not (has_batch_axis or column.extra_axes)
        if is_shared:
            return column.take(None, row)
        if column.rows != self.count:
            raise Error(
                f"{self._origin}: input {column.tensor.name!r}: got {column.rows} rows, "
                f"expected one for each of the {self.count} rows of ids, or one for all"
            )
        return column.take(slice(row, row + 1), row)

    def _place(self, row: int) -> tuple[int, ...]:
        return (row,) if self._leading else ()

    def _follows_ids(self, tensor: Tensor) -> bool:
        """Whether an input has a value for each new token. The mask is made anew, as it may cover the earlier ones."""
        if tensor in self._tokens.roles:
            return self._tokens.roles[tensor] in ("types", "positions")
        axis = _token_axis(tensor)
        return tensor is self._tokens.ids or (axis is not None and axis == _token_axis(self._tokens.ids))


def _token_axis(tensor: Tensor) -> str | None:
    """The name of axis 1. Paddle names every dynamic axis "?", which says nothing."""
    name = tensor.shape[1] if tensor.shape is not None and len(tensor.shape) > 1 else None
    return name if isinstance(name, str) and name != "?" else None
