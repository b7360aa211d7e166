"""The scale table: every quantizer of a model, as JSON."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from onnxq.errors import Error, one_line, quoted
from onnxq.graph.encodings import Encoding, encoding_of
from onnxq.graph.per_token import LEVELS
from onnxq.numerics.arrays import Array
from onnxq.numerics.float8_format import E4M3
from onnxq.numerics.hadamard import BLOCKS
from onnxq.numerics.integer_format import IntegerFormat
from onnxq.numerics.number_format import NumberFormat
from onnxq.numerics.scale import Granularity, Scale

FORMAT = "onnxq-scales"
VERSIONS = (1, 2, 3)
PER_TOKEN = "per-token"
ROTATION = "rotation"
RUN_TIME_KINDS = (ROTATION, PER_TOKEN)
GATED = "gated-equalization"
_KINDS_OF_VERSION_2 = (*RUN_TIME_KINDS, GATED)
LARGEST_BYTES = 1 << 33  # 20 billion weights in blocks of 64
_SECTION_TYPES: dict[str, Any] = {
    "tensors": list,
    "rewrites": list | None,
    "recipe": dict | None,
    "float_layers": dict | None,
}
TYPE_BITS = {"int4": 4, "uint4": 4, "int8": 8, "uint8": 8, "int16": 16, "uint16": 16, "int32": 32, E4M3.dtype: 8}
"""The types of levels that a row can have, each with its width."""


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
        """The row for a scale, with no consumers yet."""
        block_size = scale.granularity.block
        is_symmetric_in_blocks = block_size and not scale.zero_point.any()  # a 0 for each block would only take room
        zero_point = 0 if is_symmetric_in_blocks else np.full(scale.step.shape, scale.zero_point).tolist()
        return TableRow(
            name=name,
            kind=kind,
            dtype=scale.format.dtype,
            bits=scale.format.bits,
            scale=numbers(scale.step),
            zero_point=zero_point,
            axis=scale.axis,
            method=scale.method,
            shape=shape,
            block_size=block_size,
        )

    @property
    def encoding(self) -> Encoding:
        return encoding_of(self.dtype, has_blocks=bool(self.block_size))

    @property
    def format(self) -> str:
        """The name of its layer format, or of its type if no format owns that."""
        return self.encoding.name

    def as_scale(self) -> Scale:
        zero_point = np.array(self.zero_point, np.int32)
        number_format = self._number_format(asymmetric=bool(zero_point.any()))
        granularity = Granularity(self.axis, self.block_size)
        return Scale(np.array(self.scale, np.float32), number_format, self.method, granularity, zero_point)

    def _number_format(self, asymmetric: bool) -> NumberFormat:
        if self.dtype == E4M3.dtype:
            return E4M3
        if self.dtype.startswith("u"):
            return IntegerFormat(self.dtype, 0, 2**self.bits - 1, self.bits, asymmetric)
        high = 2 ** (self.bits - 1) - 1
        # Only a symmetric weight that is not in blocks leaves its lowest level unused.
        uses_lowest_level = self.kind == "activation" or asymmetric or self.block_size
        low = -high - 1 if uses_lowest_level else -high
        return IntegerFormat(self.dtype, low, high, self.bits, asymmetric)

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
        document = {
            "format": FORMAT,
            "version": self._oldest_version(),
            "recipe": self.recipe,
            "float_layers": self.float_layers,
        }
        if self.unrecorded_rewrites:
            document["unrecorded_rewrites"] = True
        document["rewrites"] = [rewrite.to_json() for rewrite in self.rewrites]
        document["tensors"] = [row.to_json() for row in self.rows]
        return document

    def _oldest_version(self) -> int:
        """The oldest version that holds it. It is written in that one, so that as many releases as possible read it."""
        if any(row.factors for row in self.rows):
            return 3
        has_later_format = self.recipe.get("format", "int8") != "int8"
        has_later_rows = any(row.encoding.has_float_levels or row.block_size for row in self.rows)
        has_later_rewrites = any(rewrite.kind in _KINDS_OF_VERSION_2 for rewrite in self.rewrites)
        return 2 if has_later_format or has_later_rows or has_later_rewrites else 1


def numbers(values: Array) -> Any:
    """Each float32 as the double that equals it, so that any reader gets the same bits back."""
    return np.asarray(values, np.float32).tolist()


def table_bytes(document: Mapping[str, Any]) -> bytes:
    """A table's JSON with one row a line, so that people can edit it and a diff shows what changed."""

    def entry(key: str, value: Any) -> str:
        if isinstance(value, list) and value:
            items = ",\n".join(f"  {json.dumps(item, allow_nan=False)}" for item in value)
            return f' "{key}": [\n{items}\n ]'
        return f" {json.dumps(key)}: {json.dumps(value, allow_nan=False)}"

    entries = ",\n".join(entry(key, value) for key, value in document.items())
    return f"{{\n{entries}\n}}\n".encode()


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
    version = document.get("version")
    if version not in VERSIONS:
        raise Error(f"{label}: got version {version!r}, expected 1 to {VERSIONS[-1]}. A newer onnxq may read it")
    for key, expected_type in _SECTION_TYPES.items():
        section = document.get(key)
        if not isinstance(section, expected_type):
            raise Error(f'{label}: got {type(section).__name__} under "{key}", expected what onnxq writes there')
    rows = []
    rewrites = []
    for index, entry in enumerate(document["tensors"]):
        with _located(label, text, "tensors", index):
            rows.append(_row(entry))
    for index, entry in enumerate(document.get("rewrites") or []):
        with _located(label, text, "rewrites", index):
            rewrites.append(_rewrite(entry))
    return Table(
        rows=rows,
        recipe=document.get("recipe") or {},
        rewrites=rewrites,
        float_layers=document.get("float_layers"),
        label=label,
        unrecorded_rewrites=bool(document.get("unrecorded_rewrites")),
    )


def _row(entry: Mapping[str, Any]) -> TableRow:
    """The row that an entry of "tensors" holds, validated. It needs only a name, a kind and a scale."""
    name = entry["name"]
    kind = entry["kind"]
    scale = entry["scale"]
    dtype = entry.get("dtype", "int8")
    if kind not in ("activation", "weight") or dtype not in TYPE_BITS:
        raise ValueError(f"expected the kind 'activation' or 'weight', and a dtype among {quoted(TYPE_BITS)}")
    row = TableRow(
        name=name,
        kind=kind,
        dtype=dtype,
        bits=entry.get("bits", TYPE_BITS[dtype]),
        scale=scale,
        zero_point=entry.get("zero_point", 0),
        axis=entry.get("axis"),
        method=entry.get("method", "given"),
        consumers=entry.get("consumers", []),
        shape=entry.get("shape"),
        block_size=entry.get("block_size"),
        factors=entry.get("factors"),
    )
    _validate_texts(row)
    if not isinstance(row.bits, int) or not 2 <= row.bits <= TYPE_BITS[row.dtype]:
        raise ValueError(f"got {row.bits!r} bits, expected 2 to {TYPE_BITS[row.dtype]}")
    steps = _floats(row.scale, "scale", positive=True)
    _validate_granularity(row, steps)
    if row.factors is not None:
        factors = _floats(row.factors, "factors", positive=True)
        if factors.ndim != 1 or row.kind != "weight":
            raise ValueError("expected factors only for an embedding table, with one for each column")
    _validate_zero_point(row, steps)
    return row


def _validate_texts(row: TableRow) -> None:
    if isinstance(row.consumers, list):
        texts = [row.name, row.method, *row.consumers]
        if all(isinstance(text, str) for text in texts):
            return
    raise ValueError("expected text for name and method, and a list of texts for consumers")


def _validate_granularity(row: TableRow, steps: Array) -> None:
    if row.block_size is None:
        expected_rank = 0 if row.axis is None else 1
        if not isinstance(row.axis, int | None) or steps.ndim != expected_rank:
            raise ValueError("expected one scale and a null axis, or a list of scales and their axis")
        return
    if type(row.block_size) is not int or row.block_size < 1 or row.kind != "weight":
        raise ValueError(f"got the block_size {row.block_size!r}, expected a positive whole number, on a weight")
    if type(row.axis) is not int or not 0 <= row.axis < steps.ndim:
        raise ValueError("expected scales of the weight's rank, and the axis of their blocks")


def _validate_zero_point(row: TableRow, steps: Array) -> None:
    zero_point = np.array(row.zero_point)
    if zero_point.dtype.kind != "i" or zero_point.shape not in ((), steps.shape):
        raise ValueError("expected a whole number for zero_point, or one for each scale")
    if row.dtype == E4M3.dtype and (zero_point.any() or row.bits != E4M3.bits):
        raise ValueError("expected FP8 to have 8 bits and a zero_point of 0")
    number_format = row.as_scale().format
    if zero_point.min() < number_format.low or zero_point.max() > number_format.high:
        raise ValueError(f"expected a zero_point from {number_format.low} to {number_format.high}")


def _rewrite(entry: Mapping[str, Any]) -> Rewrite:
    """The rewrite that an entry of "rewrites" holds, validated."""
    factors = _optional_floats(entry, "factors", positive=True)
    shifts = _optional_floats(entry, "shifts", positive=False)
    means = _optional_floats(entry, "means", positive=False)
    consumers = [str(name) for name in entry["consumers"]]
    kind = entry["kind"]
    has_numbers = factors is not None or shifts is not None
    if kind in RUN_TIME_KINDS:
        if not consumers or has_numbers or means is not None or entry["folded"] or entry["axis"] != -1:
            raise ValueError(
                f"expected a {kind} entry to have consumers and axis -1, and no factors, shifts or folding"
            )
    elif not consumers or not has_numbers:
        raise ValueError("expected consumers, and factors or shifts")

    block = entry.get("block")
    has_valid_block = isinstance(block, int) and block in BLOCKS
    if has_valid_block != (kind == ROTATION):
        raise ValueError(f"got the block {block!r}, expected one of {BLOCKS} for a rotation, and none otherwise")
    offset = entry.get("offset")
    has_valid_offset = kind == PER_TOKEN and isinstance(offset, int) and 0 <= offset < LEVELS
    if offset is not None and not has_valid_offset:
        raise ValueError(
            f"got the offset {offset!r}, expected 0 to {LEVELS - 1} for per-token scales, and none otherwise"
        )
    return Rewrite(
        kind=str(kind),
        tensor=str(entry["tensor"]),
        axis=int(entry["axis"]),
        folded=bool(entry["folded"]),
        consumers=consumers,
        factors=factors,
        shifts=shifts,
        means=means,
        block=block if kind == ROTATION else None,
        offset=offset,
    )


def _optional_floats(entry: Mapping[str, Any], key: str, positive: bool) -> Array | None:
    return None if entry.get(key) is None else _floats(entry[key], key, positive)


def _floats(given: Any, key: str, positive: bool) -> Array:
    values = np.array(given)
    if values.dtype.kind in "if" and values.size:
        with np.errstate(over="ignore"):
            values = values.astype(np.float32)
        if np.isfinite(values).all() and (not positive or (values > 0).all()):
            return values
    expected = "positive, finite numbers" if positive else "finite numbers"
    raise ValueError(f"got {str(given)[:40]} for {key}, expected {expected}")


@contextmanager
def _located(label: str, text: str, key: str, index: int) -> Iterator[None]:
    """Turn a failure to read one entry of a list into an `Error` that says where the entry is."""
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
    line = text.count("\n", 0, position) + 1
    return f", line {line}"
