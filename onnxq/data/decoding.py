"""The data of a decoder, as steps: each row of ids is a prompt, and then its last few tokens one by one."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from onnxq.data.batch import RawFeed
from onnxq.data.fitting import InputValues, axis_name, by_name, input_values, stored_or_array
from onnxq.data.step import Step
from onnxq.data.stored_array import block_at
from onnxq.data.token_inputs import Role, TokenInputs, table_rows
from onnxq.errors import Error
from onnxq.graph.ir import Tensor
from onnxq.graph.shapes import shape_text
from onnxq.numerics.arrays import Array

DECODING_STEPS = 4
_ENCODER_WORDS = re.compile(r"(?<![a-z])(enc|cross|memory|source|src)", re.IGNORECASE)


def decoder_inputs(tokens: TokenInputs, inputs: Sequence[Tensor], given: Mapping[str, Any]) -> TokenInputs | None:
    """The inputs to make from a decoder's ids, or None if the data is a stream with some ids in each step.

    The other `inputs`, such as an encoder's keys and their mask, are the context of each row, and come from the data.
    """
    context = tokens.others(inputs)
    if not context:
        return tokens
    ids_shape = stored_or_array(given[tokens.ids.name], tokens.ids.name).shape
    if not _holds_whole_texts(tokens.ids, ids_shape):
        return None
    context_axes = {_token_axis(tensor) for tensor in context} - {None, _token_axis(tokens.ids)}

    def masks_context(mask: Tensor) -> bool:
        if mask.name in given and stored_or_array(given[mask.name], mask.name).shape != ids_shape:
            return True
        return _token_axis(mask) in context_axes or _ENCODER_WORDS.search(mask.name) is not None

    roles = {tensor: role for tensor, role in tokens.roles.items() if role != "mask" or not masks_context(tensor)}
    return replace(tokens, roles=roles)


def is_about_encoder(tensor: Tensor, role: Role) -> bool:
    """Whether one of a decoder's token inputs is the mask of the encoder's tokens."""
    names = [tensor.name, str(_token_axis(tensor))]
    return role == "mask" and any(map(_ENCODER_WORDS.search, names))


def decoding_steps(
    feeds: Iterable[RawFeed], tokens: TokenInputs, inputs: Sequence[Tensor], *, grows: bool
) -> Iterator[Step]:
    """The steps of each row of ids. `grows` is true for a key-value cache, whose tokens the mask covers too."""
    for raw in feeds:
        rows = _Rows(raw, tokens, inputs)
        for row in range(rows.count):
            real = rows.real_positions(row)
            for start, end in _spans(len(real), tokens.ids.dim(1)):
                read = partial(rows.step, row, real[start:end], past=start, grows=grows)
                yield Step(read, starts_sequence=start == 0, starts_sample=start == 0)


def _holds_whole_texts(ids: Tensor, shape: tuple[int, ...]) -> bool:
    """Whether ids given in this shape are rows of tokens, each longer than what one step takes."""
    width = ids.dim(1)
    has_rows = len(shape) == 2 or (len(shape) == 1 and width is None)
    return table_rows(ids) is not None and has_rows and shape[-1] != (width or 1)


def _spans(length: int, width: int | None) -> Iterator[tuple[int, int]]:
    """Where each step starts and ends in a row. `width` is the number of tokens that the model fixes for a step."""
    if not length:
        starts = []
    elif width:
        starts = list(range(0, length, width))
    else:
        prompt_length = max(length - DECODING_STEPS, 1)
        starts = [0, *range(prompt_length, length)]
    return pairwise([*starts, length])


class _Rows:
    """One raw feed's rows of ids, each with its values of the other inputs."""

    def __init__(self, raw: RawFeed, tokens: TokenInputs, inputs: Sequence[Tensor]) -> None:
        given = _given_values(raw, tokens, inputs)
        arrays = {tensor: stored_or_array(given[tensor.name], raw.origin) for tensor in inputs if tensor.name in given}
        shape = arrays[tokens.ids].shape
        masks = [values for tensor, values in arrays.items() if tokens.roles.get(tensor) == "mask"]
        if len(shape) not in (1, 2) or any(mask.shape != shape for mask in masks):
            raise Error(f"{raw.origin}: got ids as {shape_text(shape)}, expected [texts, tokens], as any mask is")

        self._tokens = tokens
        self._origin = raw.origin
        self._has_row_axis = len(shape) == 2
        self.count = shape[0] if self._has_row_axis else 1
        self._length = shape[-1]
        self._mask = masks[0] if masks else None
        self._by_token = {
            tensor: values
            for tensor, values in arrays.items()
            if values.shape[: len(shape)] == shape and self._follows_ids(tensor)
        }
        context = [tensor for tensor in tokens.others(inputs) if tensor not in self._by_token]
        self._context, _ = input_values(RawFeed(given, raw.origin), context)
        self._latest_row: int | None = None
        self._latest_values: dict[Tensor, Array] = {}

    def real_positions(self, row: int) -> Array:
        """Where a row has no padding."""
        if self._mask is None:
            return np.arange(self._length)
        return np.flatnonzero(block_at(self._mask, self._place(row)))

    def step(self, row: int, positions: Array, past: int, grows: bool) -> RawFeed:
        """The inputs for the tokens at some positions of a row, after `past` earlier tokens."""
        values = self._row(row)
        ids = values[self._tokens.ids][positions]
        feed = self._tokens.feed(ids, past, mask=None if grows else np.ones_like(ids))
        for tensor in self._by_token:
            part = values[tensor][positions]
            feed[tensor.name] = part if tensor.rank == 1 else part[None]
        for column in self._context:
            feed[column.name] = values[column.tensor]
        return RawFeed(feed, self._origin)

    def _row(self, row: int) -> dict[Tensor, Array]:
        """A row's values. They are read once for all its steps, as a compressed file is slow to seek backwards in."""
        if self._latest_row != row:
            values = {tensor: block_at(stack, self._place(row)) for tensor, stack in self._by_token.items()}
            for column in self._context:
                values[column.tensor] = self._context_of(column, row)
            self._latest_row = row
            self._latest_values = values
        return self._latest_values

    def _context_of(self, column: InputValues, row: int) -> Array:
        has_batch_axis = bool(column.tensor.rank) and column.tensor.dim(0) in (None, 1)
        is_shared = column.rows == 1 or not (has_batch_axis or column.extra_axes)
        if is_shared:
            return column.take(None, row)
        if column.rows != self.count:
            raise Error(
                f"{self._origin}: input {column.name!r}: got {column.rows} rows, "
                f"expected one for each of the {self.count} rows of ids, or one for all"
            )
        return column.take(slice(row, row + 1), row)

    def _place(self, row: int) -> tuple[int, ...]:
        return (row,) if self._has_row_axis else ()

    def _follows_ids(self, tensor: Tensor) -> bool:
        """Whether an input has a value for each new token. The mask is made anew, as it may cover the earlier ones."""
        if tensor in self._tokens.roles:
            return self._tokens.roles[tensor] in ("types", "positions")
        if tensor is self._tokens.ids:
            return True
        axis = _token_axis(tensor)
        return axis is not None and axis == _token_axis(self._tokens.ids)


def _given_values(raw: RawFeed, tokens: TokenInputs, inputs: Sequence[Tensor]) -> Mapping[str, Any]:
    """A raw feed's values by input name. It may leave out the inputs that can be made from the ids."""
    lists_every_input = not isinstance(raw.values, Mapping) and len(raw.values) >= len(inputs)
    if lists_every_input:
        return by_name(raw, inputs)
    return by_name(raw, [tensor for tensor in inputs if tensor not in tokens.roles])


def _token_axis(tensor: Tensor) -> str | None:
    """The name of the axis that would run over tokens."""
    return axis_name(tensor, 1)
