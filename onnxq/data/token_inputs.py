"""Telling which of a model's inputs take the ids, the mask, the token types and the positions."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from onnxq.graph.embeddings import table_read_by
from onnxq.graph.ir import Tensor
from onnxq.graph.layers import RESHAPES
from onnxq.numerics.arrays import Array

Role = Literal["mask", "types", "positions", "has past"]
"""What an input beside the ids holds. "has past" is the switch of a decoder with two branches."""

_NAME_PATTERNS: dict[Role, str] = {
    "positions": r"position|(\b|_)pos(\b|_)",
    "types": "type|segment",
    "mask": "mask",
}
"""The first that matches decides."""
_MOST_TYPES = 16
_MOST_NODES_TO_TABLE = 6


@dataclass(frozen=True)
class TokenInputs:
    """The inputs of a model that reads tokens. An input's name gives its role, or else the table that it indexes."""

    ids: Tensor
    roles: dict[Tensor, Role]
    first_position: int = 0
    """The row of the position table that the first token takes."""

    @staticmethod
    def among(inputs: Sequence[Tensor]) -> "TokenInputs | None":
        """Those among a model's inputs, or None if no input can hold ids."""
        roles = _roles_by_name(inputs)
        unnamed = [tensor for tensor in inputs if _is_integer_matrix(tensor) and tensor not in roles]
        if not unnamed:
            return None
        ids = max(unnamed, key=lambda tensor: table_rows(tensor) or 0)
        vocabulary = table_rows(ids) or 0
        for tensor in unnamed:
            rows = table_rows(tensor)
            role = _role_by_table(rows)
            if (rows or 0) < vocabulary and role not in roles.values():
                roles[tensor] = role
        return TokenInputs(ids, roles)

    def named(self, role: Role) -> str | None:
        """The name of the first input with this role."""
        tensor = self._first_with(role)
        return None if tensor is None else tensor.name

    def others(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Those of the inputs that are not made from the tokens."""
        return [tensor for tensor in inputs if tensor is not self.ids and tensor not in self.roles]

    @property
    def width(self) -> int | None:
        """The length that the model fixes for a text. A length of 1 is that of a decoding step, and fixes none."""
        length = self.ids.dim(1)
        return None if length == 1 else length

    @property
    def position_count(self) -> int | None:
        """How many tokens have a row in the table that an input of positions indexes."""
        table = self._position_table()
        return None if table is None else len(table) - self.first_position

    def with_padding(self, pad_id: int | None) -> "TokenInputs":
        """With positions that start after the pad token's id, if their table is laid out as RoBERTa's.

        Either of two signs shows that. The pad token's row is all zeros. Or the number of rows after it is a power of
        two, and the number of all rows is not.
        """
        table = self._position_table()
        if table is None or not pad_id or pad_id >= len(table) // 2:
            return self
        has_zero_row = not table[pad_id].any()
        has_extra_rows = _is_power_of_two(len(table) - pad_id - 1) and not _is_power_of_two(len(table))
        if has_zero_row or has_extra_rows:
            return replace(self, first_position=pad_id + 1)
        return self

    def feed(
        self, ids: Array, past: int = 0, types: Array | None = None, mask: Array | None = None
    ) -> dict[str, Array]:
        """The inputs for one row of tokens, after `past` earlier ones."""
        by_role = {
            "mask": np.ones(past + len(ids), np.int64) if mask is None else mask,
            "types": np.zeros_like(ids) if types is None else types,
            "positions": self._positions(np.ones_like(ids) if mask is None else mask, past),
            "has past": np.array(past > 0),
        }
        feed = {tensor.name: _in_rank_of(tensor, by_role[role]) for tensor, role in self.roles.items()}
        feed[self.ids.name] = _in_rank_of(self.ids, ids)
        return feed

    def _positions(self, mask: Array, past: int) -> Array:
        """They count from the first real token, so that padding on the left does not move the text."""
        first_real = np.argmax(mask)
        positions = past + np.maximum(np.arange(len(mask)) - first_real, 0)
        if self.first_position:
            pad_row = self.first_position - 1
            return np.where(mask, positions + self.first_position, pad_row)
        return positions

    def _first_with(self, role: Role) -> Tensor | None:
        return next((tensor for tensor in self.roles if self.roles[tensor] == role), None)

    def _position_table(self) -> Array | None:
        positions = self._first_with("positions")
        return None if positions is None else _indexed_table(positions)


def mask_input(inputs: Sequence[Tensor]) -> str | None:
    """The name of the input that takes the mask of a text, if there is one."""
    tokens = TokenInputs.among(inputs)
    return None if tokens is None else tokens.named("mask")


def table_rows(tensor: Tensor) -> int | None:
    """The rows of the constant table that a tensor indexes, if it does."""
    table = _indexed_table(tensor)
    return None if table is None else len(table)


def _roles_by_name(inputs: Sequence[Tensor]) -> dict[Tensor, Role]:
    roles: dict[Tensor, Role] = {}
    for tensor in inputs:
        matches = [role for role, pattern in _NAME_PATTERNS.items() if re.search(pattern, tensor.name, re.IGNORECASE)]
        if not matches:
            continue
        role = matches[0]
        ranks = (1, 2, None) if role == "positions" else (2, None)
        if tensor.rank in ranks:
            roles[tensor] = role
    for tensor in inputs:
        if tensor.dtype == bool and tensor.rank in (0, 1) and "cache" in tensor.name:
            roles[tensor] = "has past"
    return roles


def _role_by_table(rows: int | None) -> Role:
    """The role of an input that indexes a table of so many rows, or no table."""
    if rows is None:
        return "mask"
    return "types" if rows <= _MOST_TYPES else "positions"


def _is_integer_matrix(tensor: Tensor) -> bool:
    return tensor.dtype is not None and tensor.dtype.kind == "i" and tensor.rank in (2, None)


def _is_power_of_two(number: int) -> bool:
    return number.bit_count() == 1


def _in_rank_of(tensor: Tensor, row: Array) -> Array:
    """The row, with a batch axis if the input has one. An input of unknown rank is taken to be `[batch, tokens]`."""
    rank = 2 if tensor.rank is None else tensor.rank
    return row[None] if rank > row.ndim else row


def _indexed_table(tensor: Tensor, most_nodes: int = _MOST_NODES_TO_TABLE) -> Array | None:
    """The constant matrix that a Gather looks this tensor up in, perhaps after reshapes and casts."""
    if not most_nodes:
        return None
    for node in tensor.readers:
        if node.kind == "Gather":
            table = table_read_by(node)
            if table is not None:
                return table
        elif node.kind in (*RESHAPES, "Cast"):
            table = _indexed_table(node.outputs[0], most_nodes - 1)
            if table is not None:
                return table
    return None
