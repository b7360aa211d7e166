"""The scale table: every quantizer of a model, as JSON."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from onnxq.errors import Error, one_line, quoted
from onnxq.graph.per_token import LEVELS
from onnxq.graph.quantizers import format_of
from onnxq.numerics.arrays import Array
from onnxq.numerics.float8_format import E4M3
from onnxq.numerics.hadamard import BLOCKS
from onnxq.numerics.integer_format import IntegerFormat
from onnxq.numerics.scale import Granularity, Scale

FORMAT, VERSIONS = "onnxq-scales", (1, 2, 3)
PER_TOKEN, ROTATION = "per-token", "rotation"
RUN_TIME_KINDS = (ROTATION, PER_TOKEN)
GATED = "gated-equalization"
_KINDS_OF_VERSION_2 = (*RUN_TIME_KINDS, GATED)
LARGEST_BYTES = 1 << 33  # 20 billion weights in blocks of 64
_KINDS: dict[str, Any] = {"tensors": list, "rewrites": list | None, "recipe": dict | None, "float_layers": dict | None}
TYPE_BITS = {"int4": 4, "uint4": 4, "int8": 8, "uint8": 8, "int16": 16, "uint16": 16, "int32": 32}
TYPE_BITS[E4M3.dtype] = E4M3.bits


@dataclass(frozen=True)
class TableRow:
    """One quantizer: its tensor, its scales, and the nodes that read through it."""

    name: str
    kind: str
    dtype: str
    bits: int
    scale: float | list[Any]
    zero_point: int | list[Any]
    axis: int | None
    method: str
    consumers: list[str] = field(default_factory=list)
    shape: list[int] | None = None
    """A weight's shape."""
    block_size: int | None = None
    """The values along `axis` that share a scale. The scales then have the weight's rank."""
    factors: list[float] | None = None
    """What each column of an embedding table is divided by before it is quantized."""

    @staticmethod
    def of(name: str, kind: str, scale: Scale, shape: list[int] | None = None) -> "TableRow":
        dtype, bits, block = scale.format.dtype, scale.format.bits, scale.granularity.block
        zero_point = 0 if block and not scale.zero_point.any() else np.full(scale.step.shape, scale.zero_point).tolist()
        return TableRow(
            name, kind, dtype, bits, numbers(scale.step), zero_point, scale.axis, scale.method, [], shape, block
        )

    @property
    def format(self) -> str:
        return format_of(self.dtype, bool(self.block_size))

    def as_scale(self) -> Scale:
        zero_point, signed = np.array(self.zero_point, np.int32), not self.dtype.startswith("u")
        high = 2 ** (self.bits - signed) - 1
        low = -high - bool(self.kind == "activation" or zero_point.any() or self.block_size) if signed else 0
        levels = (
            E4M3 if self.format == "fp8" else IntegerFormat(self.dtype, low, high, self.bits, bool(zero_point.any()))
        )
        granularity = Granularity(self.axis, self.block_size)
        return Scale(np.array(self.scale, np.float32), levels, self.method, granularity, zero_point)

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("block_size", "factors") or value}


@dataclass(frozen=True)
class Rewrite:
    """A change to a tensor that its consumers undo.

    Each channel becomes (value - shift) / factor. The `RUN_TIME_KINDS` have neither, and change whole rows.
    """

    kind: str
    tensor: str
    axis: int
    folded: bool
    """Whether the nodes that make the tensor took it in. If not, it is a Mul, an Add or both."""
    consumers: list[str]
    factors: Array | None
    shifts: Array | None
    means: Array | None = None
    """The centred channels' means. Far from zero, they magnify the weights' rounding unless allowed for."""
    block: int | None = None
    """The channels in each block of a rotation."""
    offset: int | None = None
    """By how many levels per-token scales move zero down."""

    def to_json(self) -> dict[str, Any]:
        entries = {key: value for key, value in vars(self).items() if key not in ("block", "offset") or value}
        return {key: numbers(value) if isinstance(value, np.ndarray) else value for key, value in entries.items()}


@dataclass(frozen=True)
class Table:
    """All of a model's quantizers and rewrites, with the recipe that gave them."""

    rows: list[TableRow]
    recipe: dict[str, Any] = field(default_factory=dict)
    rewrites: list[Rewrite] = field(default_factory=list)
    float_layers: dict[str, str] | None = None
    """Why each layer without rows has none. None where the table's maker did not say."""
    label: str = "the table"
    unrecorded_rewrites: bool = False
    """Whether it was read out of a model that had rewrites, whose factors only the original table has."""

    def to_json(self) -> dict[str, Any]:
        """In the oldest version that holds it, so that as many releases as possible read it."""
        rewrites = [one.to_json() for one in self.rewrites]
        is_int8 = self.recipe.get("format", "int8") == "int8" and all(row.format == "int8" for row in self.rows)
        is_int8 = is_int8 and not any(row.block_size for row in self.rows)
        version = 1 if is_int8 and not any(one.kind in _KINDS_OF_VERSION_2 for one in self.rewrites) else 2
        if any(row.factors for row in self.rows):
            version = 3
        head = {"format": FORMAT, "version": version, "recipe": self.recipe, "float_layers": self.float_layers}
        head |= {"unrecorded_rewrites": True} if self.unrecorded_rewrites else {}
        return head | {"rewrites": rewrites, "tensors": [row.to_json() for row in self.rows]}


def numbers(values: Array) -> Any:
    """Each float32 as the double that equals it, so that any reader gets the same bits back."""
    return np.asarray(values, np.float32).tolist()


def table_bytes(document: Mapping[str, Any]) -> bytes:
    """A table's JSON with one row a line, so that people can edit it and a diff shows what changed."""

    def entry(key: str, value: Any) -> str:
        if isinstance(value, list) and value:
            return f' "{key}": [\n' + ",\n".join(f"  {json.dumps(one, allow_nan=False)}" for one in value) + "\n ]"
        return f" {json.dumps(key)}: {json.dumps(value, allow_nan=False)}"

    return ("{\n" + ",\n".join(entry(key, value) for key, value in document.items()) + "\n}\n").encode()


def parse_table(text: str, path: Path) -> Table:
    """The table in a file's text."""
    try:
        document = json.loads(text)
    except json.JSONDecodeError as cause:
        raise Error(f"{path}, line {cause.lineno}: got invalid JSON ({cause.msg}), expected a scale table") from None
    except (RecursionError, ValueError) as cause:
        raise Error(f"{path}: got JSON that cannot be read ({one_line(cause)}), expected a scale table") from None
    return table_of(document, str(path), text)


def table_of(document: Any, label: str, text: str = "") -> Table:
    """The table in a JSON document, validated. With the file's `text`, a refusal names the line."""
    if not isinstance(document, Mapping) or document.get("format") != FORMAT:
        raise Error(f'{label}: got other JSON, expected a scale table, whose "format" is "{FORMAT}"')
    if (version := document.get("version")) not in VERSIONS:
        raise Error(f"{label}: got version {version!r}, expected 1 to {VERSIONS[-1]}. A newer onnxq may read it")
    for key, kind in _KINDS.items():
        if not isinstance(document.get(key), kind):
            raise Error(
                f'{label}: got {type(document.get(key)).__name__} under "{key}", expected what onnxq writes there'
            )
    rows, rewrites = [], []
    for index, entry in enumerate(document["tensors"]):
        with _located(label, text, "tensors", index):
            rows.append(_row(entry))
    for index, entry in enumerate(document.get("rewrites") or []):
        with _located(label, text, "rewrites", index):
            rewrites.append(_rewrite(entry))
    unrecorded = bool(document.get("unrecorded_rewrites"))
    return Table(rows, document.get("recipe") or {}, rewrites, document.get("float_layers"), label, unrecorded)


def _row(entry: Mapping[str, Any]) -> TableRow:
    given: dict[str, Any] = {"dtype": "int8", "zero_point": 0, "axis": None, "method": "given"}
    given |= {"consumers": [], "shape": None, "block_size": None, "factors": None}
    given |= {key: entry[key] for key in ("name", "kind", "scale", *(key for key in given if key in entry))}
    if given["kind"] not in ("activation", "weight") or given["dtype"] not in TYPE_BITS:
        raise ValueError(f"expected the kind 'activation' or 'weight', and a dtype among {quoted(TYPE_BITS)}")
    row = TableRow(**given, bits=entry.get("bits", TYPE_BITS[given["dtype"]]))
    if not isinstance(row.consumers, list) or not all(
        isinstance(x, str) for x in (row.name, row.method, *row.consumers)
    ):
        raise ValueError("expected text for name and method, and a list of texts for consumers")
    if not isinstance(row.bits, int) or not 2 <= row.bits <= TYPE_BITS[row.dtype]:
        raise ValueError(f"got {row.bits!r} bits, expected 2 to {TYPE_BITS[row.dtype]}")
    steps, zero_point = _floats(row.scale, "scale", positive=True), np.array(row.zero_point)
    if row.block_size is not None:
        if type(row.block_size) is not int or row.block_size < 1 or row.kind != "weight":
            raise ValueError(f"got the block_size {row.block_size!r}, expected a positive whole number, on a weight")
        if type(row.axis) is not int or not 0 <= row.axis < steps.ndim:
            raise ValueError("expected scales of the weight's rank, and the axis of their blocks")
    elif not isinstance(row.axis, int | None) or steps.ndim != (row.axis is not None):
        raise ValueError("expected one scale and a null axis, or a list of scales and their axis")
    if row.factors is not None and (_floats(row.factors, "factors", positive=True).ndim != 1 or row.kind != "weight"):
        raise ValueError("expected factors only for an embedding table, with one for each column")
    if zero_point.dtype.kind != "i" or zero_point.shape not in ((), steps.shape):
        raise ValueError("expected a whole number for zero_point, or one for each scale")
    if row.format == "fp8" and (zero_point.any() or row.bits != E4M3.bits):
        raise ValueError("expected FP8 to have 8 bits and a zero_point of 0")
    number_format = row.as_scale().format
    if zero_point.min() < number_format.low or zero_point.max() > number_format.high:
        raise ValueError(f"expected a zero_point from {number_format.low} to {number_format.high}")
    return row


def _rewrite(entry: Mapping[str, Any]) -> Rewrite:
    keys = ("factors", "shifts", "means")
    factors, shifts, means = (None if entry.get(k) is None else _floats(entry[k], k, k == "factors") for k in keys)
    consumers = [str(name) for name in entry["consumers"]]
    kind, block, has_numbers = entry["kind"], entry.get("block"), factors is not None or shifts is not None
    if kind in RUN_TIME_KINDS:
        if not consumers or has_numbers or means is not None or entry["folded"] or entry["axis"] != -1:
            raise ValueError(
                f"expected a {kind} entry to have consumers and axis -1, and no factors, shifts or folding"
            )
    elif not consumers or not has_numbers:
        raise ValueError("expected consumers, and factors or shifts")
    if (kind == ROTATION) != (isinstance(block, int) and block in BLOCKS):
        raise ValueError(f"got the block {block!r}, expected one of {BLOCKS} for a rotation, and none otherwise")
    offset = entry.get("offset")
    if offset is not None and not (kind == PER_TOKEN and isinstance(offset, int) and 0 <= offset < LEVELS):
        raise ValueError(
            f"got the offset {offset!r}, expected 0 to {LEVELS - 1} for per-token scales, and none otherwise"
        )
    head = (str(entry["kind"]), str(entry["tensor"]), int(entry["axis"]), bool(entry["folded"]))
    return Rewrite(*head, consumers, factors, shifts, means, block if kind == ROTATION else None, offset)


def _floats(given: Any, key: str, positive: bool) -> Array:
    values = np.array(given)
    if values.dtype.kind in "if" and values.size:
        with np.errstate(over="ignore"):
            values = values.astype(np.float32)
        if np.isfinite(values).all() and (not positive or (values > 0).all()):
            return values
    raise ValueError(f"got {str(given)[:40]} for {key}, expected {'positive, ' if positive else ''}finite numbers")


@contextmanager
def _located(label: str, text: str, key: str, index: int) -> Iterator[None]:
    try:
        yield
    except (KeyError, ValueError, TypeError, OverflowError) as cause:
        problem = f"{cause} is missing" if isinstance(cause, KeyError) else one_line(cause)
        raise Error(f'{label}{_line_of(text, key, index)}: entry {index} of "{key}": {problem}') from None


def _line_of(text: str, key: str, index: int) -> str:
    """The line of one entry in a list, for a message.

    The json module keeps no positions, so the list is walked again, one entry at a time.
    """
    try:
        position = text.index("[", text.rindex(f'"{key}"')) + 1
        for step in range(index + 1):
            while text[position] in " \t\r\n,":
                position += 1
            if step < index:
                position = json.JSONDecoder().raw_decode(text, position)[1]
    except (ValueError, IndexError):
        return ""
    return f", line {text.count(chr(10), 0, position) + 1}"
