"""Telling which of a model's inputs take the ids, the mask, the token types and the positions."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxq.graph.ir import Tensor
from onnxq.graph.layers import RESHAPES
from onnxq.numerics.arrays import Array

_ROLES = {"mask": "mask", "types": "type|segment", "positions": r"position|(\b|_)pos(\b|_)"}
_MOST_TYPES = 16
_MOST_STEPS = 6


@dataclass(frozen=True)
class TokenInputs:
    """The inputs of a model that reads tokens. An input's name gives its role, or else the table that it indexes."""

    ids: Tensor
    roles: dict[Tensor, str]
    """"mask", "types", "positions", or "has past" for the switch of a decoder with two branches."""
    first_position: int = 0

    @staticmethod
    def among(inputs: Sequence[Tensor]) -> "TokenInputs | None":
        roles = {x: role for x in inputs for role, words in _ROLES.items() if re.search(words, x.name, re.IGNORECASE)}
        roles = {x: role for x, role in roles.items() if x.rank in (2, None) or (x.rank, role) == (1, "positions")}
        roles |= {x: "has past" for x in inputs if x.dtype == bool and x.rank in (0, 1) and "cache" in x.name}
        integers = [x for x in inputs if x.dtype is not None and x.dtype.kind == "i" and x.rank in (2, None)]
        if not (others := [tensor for tensor in integers if tensor not in roles]):
            return None
        ids = max(others, key=lambda tensor: table_rows(tensor) or 0)
        for tensor in (tensor for tensor in others if tensor is not ids):
            rows = table_rows(tensor)
            role = "mask" if rows is None else "types" if rows <= _MOST_TYPES else "positions"
            if role not in roles.values() and (rows or 0) < (table_rows(ids) or 0):
                roles[tensor] = role
        return TokenInputs(ids, roles)

    def named(self, role: str) -> str | None:
        """The name of the first input with this role."""
        return next((tensor.name for tensor, own in self.roles.items() if own == role), None)

    def others(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Those of the inputs that are not made from the tokens."""
        return [tensor for tensor in inputs if tensor is not self.ids and tensor not in self.roles]

    @property
    def width(self) -> int | None:
        """The length that the model fixes for a text. A length of 1 is that of a step, and says nothing of it."""
        length = self.ids.dim(1)
        return None if length == 1 else length

    @property
    def position_count(self) -> int | None:
        """How many tokens have a row in the table that an input of positions indexes."""
        table = self._position_table()
        return None if table is None else len(table) - self.first_position

    def with_padding(self, pad_id: int | None) -> "TokenInputs":
        """With positions that start after the pad token's id, where their table has the layout of RoBERTa's.

        That shows in a row of zeros for padding, or in a power of two of rows after that row but not in all.
        """
        table = self._position_table()
        if table is None or not pad_id or pad_id >= len(table) // 2:
            return self
        has_extra_rows = len(table).bit_count() != 1 and (len(table) - pad_id - 1).bit_count() == 1
        is_offset = not table[pad_id].any() or has_extra_rows
        return replace(self, first_position=pad_id + 1) if is_offset else self

    def feed(
        self, ids: Array, past: int = 0, types: Array | None = None, mask: Array | None = None
    ) -> dict[str, Array]:
        """The inputs for one row of tokens, after `past` earlier ones."""
        rows = {
            "mask": np.ones(past + len(ids), np.int64) if mask is None else mask,
            "types": np.zeros_like(ids) if types is None else types,
            "positions": self._positions(np.ones_like(ids) if mask is None else mask, past),
            "has past": np.array(past > 0),
        }
        values = {tensor: rows[role] for tensor, role in self.roles.items()} | {self.ids: ids}
        return {x.name: row[None] if (2 if x.rank is None else x.rank) > row.ndim else row for x, row in values.items()}

    def _positions(self, mask: Array, past: int) -> Array:
        """They count from the first real token, so that padding on the left does not move the text."""
        positions = past + np.maximum(np.arange(len(mask)) - np.argmax(mask), 0)
        if self.first_position:
            return np.where(mask, positions + self.first_position, self.first_position - 1)
        return positions

    def _position_table(self) -> Array | None:
        return next((_indexed_table(tensor) for tensor, role in self.roles.items() if role == "positions"), None)


def table_rows(tensor: Tensor) -> int | None:
    """The rows of the constant table that a tensor indexes, if it does."""
    table = _indexed_table(tensor)
    return None if table is None else len(table)


def _indexed_table(tensor: Tensor, steps: int = _MOST_STEPS) -> Array | None:
    if not steps:
        return None
    for node in tensor.readers:
        if node.kind == "Gather" and (table := node.constant(0)) is not None and table.ndim == 2:
            return table
        if node.kind in (*RESHAPES, "Cast") and (table := _indexed_table(node.outputs[0], steps - 1)) is not None:
            return table
    return None
