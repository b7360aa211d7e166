"""Other tools' calibration tables, and CSV."""

import csv
import io
import math
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np

from onnxq.errors import Error, one_line, quoted
from onnxq.graph.encodings import INT8_ENCODING
from onnxq.storage.table import LARGEST_BYTES, Table, TableRow, table_bytes

_CACHE_HEADER = "TRT-8601-EntropyCalibration2"
_HEX_DIGITS = 8
_LARGEST_LEVEL = 127  # a flatbuffer holds ranges, each of which is a scale times this
# Where a flatbuffer's table notes the places of its first and its second field.
_FIRST_FIELD = 4
_SECOND_FIELD = 6
_OFFSET_BYTES = 4
_CSV_COLUMNS = ("name", "kind", "dtype", "bits", "channel", "scale", "zero_point", "axis", "method", "consumers")


def export_table(table: Table, form: str) -> bytes:
    """The bytes of a table in one of the formats of `onnxq table`."""
    writers = {"json": _json, "csv": _csv, "tensorrt-cache": _cache, "ort-flatbuffer": _flatbuffer}
    if form not in writers:
        raise Error(f"format: got {form!r}, expected one of {quoted(writers)}")
    return writers[form](table)


def parse_cache(text: str, path: Path) -> Table:
    """The scales in a TensorRT calibration cache, as a table."""
    lines = {number: line.rstrip() for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    header_number = min(lines, default=1)
    last_number = max(lines, default=1)
    header = lines.pop(header_number, "")
    if not header.lstrip().upper().startswith("TRT-"):
        raise Error(
            f"{path}, line {header_number}: got another kind of file, expected a JSON scale table, or a "
            f"TensorRT calibration cache, which starts like {_CACHE_HEADER}"
        )
    rows: dict[str, TableRow] = {}
    for number, line in lines.items():
        place = f"{path}, line {number}"
        name, digits, scale = _parse_cache_line(line, place)
        # TensorRT writes no leading zeros, so fewer than 8 digits mean under 3e-29: no range, or else lost digits.
        is_short = len(digits) < _HEX_DIGITS
        if is_short and number == last_number and not re.search(r":\s+0+$", line):
            raise Error(
                f"{place}: got {line[-60:]!r}, expected {_HEX_DIGITS} hex digits after the colon. The "
                "file seems cut off: copy it again, or remove that line"
            )
        if name in rows and rows[name].scale != scale:
            raise Error(f"{place}: got a second scale for {name!r}, expected one. Remove either")
        if scale and not is_short:  # TensorRT writes 0 for a tensor that it saw no values in
            rows[name] = _activation_row(name, scale)
    if not rows:
        raise Error(f"{path}: got a calibration cache with no scales, expected a line for each tensor")
    return Table(list(rows.values()), label=str(path))


def _parse_cache_line(line: str, place: str) -> tuple[str, str, float]:
    """A tensor's name, the hex digits after it, and the scale that they encode."""
    match = re.fullmatch(r"(.+):\s*([0-9a-fA-F]{1,8})", line)
    if match is not None:
        name, digits = match.groups()
        (scale,) = struct.unpack(">f", bytes.fromhex(digits.zfill(_HEX_DIGITS)))
        if 0 <= scale < math.inf:
            return name, digits, scale
    raise Error(
        f"{place}: got {line[:60]!r}, expected a name, a colon and the hex of a positive "
        "float32, such as 'input: 3c010a14'"
    )


def _activation_row(name: str, scale: float) -> TableRow:
    return TableRow(name, kind="activation", dtype="int8", bits=8, scale=scale, zero_point=0, axis=None, method="cache")


def is_flatbuffer(path: Path) -> bool:
    """Whether a file starts with a small offset in four bytes, as no text does."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(4)[1:] == bytes(3)
    return False


def read_flatbuffer(path: Path) -> Table:
    """The ranges in a table for onnxruntime's TensorRT provider, as scales."""
    size = path.stat().st_size
    if size > LARGEST_BYTES:
        raise Error(f"{path}: got {size} bytes, expected a calibration table of at most {LARGEST_BYTES}")
    content = path.read_bytes()
    rows = []
    try:
        for name, amax in _flatbuffer_entries(content):
            scale = float(amax) / _LARGEST_LEVEL
            if not 0 <= scale < math.inf:
                raise ValueError(f"the range of {name!r} is {amax}")
            if scale:
                rows.append(_activation_row(name, scale))
    except (struct.error, IndexError, TypeError, ValueError) as cause:
        raise Error(
            f"{path}: got a truncated or damaged file ({one_line(cause)}), expected an ort-flatbuffer. Write it again"
        ) from None
    if not rows:
        raise Error(f"{path}: got a calibration table with no ranges, expected one for each tensor")
    return Table(rows, label=str(path))


def _flatbuffer_entries(content: bytes) -> Iterator[tuple[str, str]]:
    """Each key and value of the dictionary that `_flatbuffer` writes."""

    def table_at(position: int) -> Any:
        (offset,) = struct.unpack_from("<I", content, position)
        return flatbuffers.table.Table(content, position + offset)

    root = table_at(0)
    vector = root.Offset(_FIRST_FIELD)
    start = root.Vector(vector)
    for index in range(root.VectorLen(vector)):
        entry = table_at(start + index * _OFFSET_BYTES)
        key = entry.String(entry.Pos + entry.Offset(_FIRST_FIELD)).decode()
        value = entry.String(entry.Pos + entry.Offset(_SECOND_FIELD)).decode()
        yield key, value


def _json(table: Table) -> bytes:
    return table_bytes(table.to_json())


def _csv(table: Table) -> bytes:
    """A line for each scale."""
    columns = list(_CSV_COLUMNS)
    has_blocks = any(row.block_size for row in table.rows)
    if has_blocks:
        columns.append("block_size")
    output = io.StringIO()
    writer = csv.writer(output)
    writer.writerow(columns)
    for row in table.rows:
        before = [_spreadsheet_text(row.name), row.kind, row.dtype, row.bits]
        after = [row.axis, _spreadsheet_text(row.method), _spreadsheet_text(";".join(row.consumers))]
        if has_blocks:
            after.append(row.block_size)
        scales, zero_points = np.broadcast_arrays(row.scale, row.zero_point)
        pairs = zip(scales.ravel().tolist(), zero_points.ravel().tolist(), strict=True)
        for index, (scale, zero_point) in enumerate(pairs):
            channel = None if row.axis is None else index
            writer.writerow([*before, channel, scale, zero_point, *after])
    return output.getvalue().encode()


def _spreadsheet_text(text: str) -> str:
    """The text, with a quote before it if a spreadsheet would otherwise run it as a formula."""
    may_be_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return f"'{text}" if may_be_formula else text


def _cache(table: Table) -> bytes:
    scales = _source_scales(table)
    for name in scales:
        if "\n" in name or "\r" in name:
            raise Error(f"a calibration cache cannot hold the name {name!r}, which has a line break. Rename the tensor")
    lines = [f"{name}: {struct.pack('>f', scale).hex()}\n" for name, scale in scales.items()]
    return "".join([f"{_CACHE_HEADER}\n", *lines]).encode()


def _flatbuffer(table: Table) -> bytes:
    """TrtTable { dict: [KeyValue { key, value: string }] }, sorted, as its readers search it by key."""
    builder = flatbuffers.Builder()
    entries = []
    for name, scale in sorted(_source_scales(table).items(), key=lambda item: item[0].encode()):
        key = builder.CreateString(name)
        value = builder.CreateString(repr(scale * _LARGEST_LEVEL))
        builder.StartObject(2)
        builder.PrependUOffsetTRelativeSlot(0, key, 0)
        builder.PrependUOffsetTRelativeSlot(1, value, 0)
        entries.append(builder.EndObject())
    builder.StartVector(_OFFSET_BYTES, len(entries), _OFFSET_BYTES)
    for entry in reversed(entries):
        builder.PrependUOffsetTRelative(entry)
    vector = builder.EndVector()
    builder.StartObject(1)
    builder.PrependUOffsetTRelativeSlot(0, vector, 0)
    builder.Finish(builder.EndObject())
    return bytes(builder.Output())


def _source_scales(table: Table) -> dict[str, float]:
    """One symmetric int8 scale for each activation of the source model, the largest where it has two."""
    if table.rewrites or table.unrecorded_rewrites:
        raise Error(
            f"{table.label}: its scales are for tensors that refinement rewrote, and do not fit the source model. "
            "Quantize again with --refine none (and --all-tensors)"
        )
    for row in table.rows:
        is_foreign_weight = row.kind == "weight" and not row.encoding.is_supported  # no weight is exported
        if row.encoding != INT8_ENCODING and not is_foreign_weight:
            raise Error(
                f"{table.label}: got {row.format.upper()} scales, and this format holds only INT8's. Use json or csv"
            )
    scales: dict[str, float] = {}
    for row in table.rows:
        if row.kind != "activation":
            continue
        if isinstance(row.scale, list) or (row.dtype, row.bits, row.zero_point) != ("int8", 8, 0):
            raise Error(
                f"{table.label}: {row.name!r} is not symmetric int8 with one scale, which is all that this format "
                "holds. Quantize again with --target tensorrt"
            )
        scales[row.name] = max(row.scale, scales.get(row.name, 0))
    return scales
