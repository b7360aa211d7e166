"""Other tools' calibration tables, and CSV."""

import csv
import io
import math
import re
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np

from onnxq.errors import Error, one_line, quoted
from onnxq.storage.table import LARGEST_BYTES, Table, TableRow, table_bytes

_CACHE_HEADER = "TRT-8601-EntropyCalibration2"
_HEX_DIGITS = 8
_CSV_COLUMNS = ("name", "kind", "dtype", "bits", "channel", "scale", "zero_point", "axis", "method", "consumers")


def export_table(table: Table, form: str) -> bytes:
    """The bytes of a table in one of the formats of `onnxq table`."""
    writers = {"json": _json, "csv": _csv, "tensorrt-cache": _cache, "ort-flatbuffer": _flatbuffer}
    if form not in writers:
        raise Error(f"format: got {form!r}, expected one of {quoted(writers)}")
    return writers[form](table)


def parse_cache(text: str, path: Path) -> Table:
    """The scales in a TensorRT calibration cache, as a table."""
    lines = [(number, line.rstrip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines or not lines[0][1].lstrip().upper().startswith("TRT-"):
        raise Error(
            f"{path}, line {lines[0][0] if lines else 1}: got another kind of file, expected a JSON scale table, or a "
            f"TensorRT calibration cache, which starts like {_CACHE_HEADER}"
        )
    rows: dict[str, TableRow] = {}
    for number, line in lines[1:]:
        parts = re.fullmatch(r"(.+):\s*([0-9a-fA-F]{1,8})", line)
        scale = struct.unpack(">f", bytes.fromhex(parts[2].zfill(8)))[0] if parts else math.nan
        if parts is None or not math.isfinite(scale) or scale < 0:
            raise Error(
                f"{path}, line {number}: got {line[:60]!r}, expected a name, a colon and the hex of a positive "
                "float32, such as 'input: 3c010a14'"
            )
        # TensorRT writes no leading zeros, so fewer than 8 digits mean under 3e-29: no range, or else lost digits.
        is_short = len(parts[2]) < _HEX_DIGITS
        if is_short and number == lines[-1][0] and not re.search(r":\s+0+$", line):
            raise Error(
                f"{path}, line {number}: got {line[-60:]!r}, expected {_HEX_DIGITS} hex digits after the colon. The "
                "file seems cut off: copy it again, or remove that line"
            )
        if parts[1] in rows and rows[parts[1]].scale != scale:
            raise Error(f"{path}, line {number}: got a second scale for {parts[1]!r}, expected one. Remove either")
        if scale and not is_short:  # TensorRT writes 0 for a tensor that it saw no values in
            rows[parts[1]] = TableRow(parts[1], "activation", "int8", 8, scale, 0, None, "cache")
    if not rows:
        raise Error(f"{path}: got a calibration cache with no scales, expected a line for each tensor")
    return Table(list(rows.values()), label=str(path))


def is_flatbuffer(path: Path) -> bool:
    """Whether a file starts with a small offset in four bytes, as no text does."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(4)[1:] == bytes(3)
    return False


def read_flatbuffer(path: Path) -> Table:
    """The ranges in a table for onnxruntime's TensorRT provider, as scales."""
    if (size := path.stat().st_size) > LARGEST_BYTES:
        raise Error(f"{path}: got {size} bytes, expected a calibration table of at most {LARGEST_BYTES}")
    content, rows = path.read_bytes(), []

    def table_at(position: int) -> Any:
        return flatbuffers.table.Table(content, position + struct.unpack_from("<I", content, position)[0])

    try:
        root = table_at(0)
        start, count = root.Vector(root.Offset(4)), root.VectorLen(root.Offset(4))
        for entry in map(table_at, range(start, start + 4 * count, 4)):
            name, amax = (entry.String(entry.Pos + entry.Offset(slot)).decode() for slot in (4, 6))
            if not 0 <= (scale := float(amax) / 127) < math.inf:
                raise ValueError(f"the range of {name!r} is {amax}")
            rows += [TableRow(name, "activation", "int8", 8, scale, 0, None, "cache")] if scale else []
    except (struct.error, IndexError, TypeError, ValueError) as cause:
        raise Error(
            f"{path}: got a truncated or damaged file ({one_line(cause)}), expected an ort-flatbuffer. Write it again"
        ) from None
    if not rows:
        raise Error(f"{path}: got a calibration table with no ranges, expected one for each tensor")
    return Table(rows, label=str(path))


def _json(table: Table) -> bytes:
    return table_bytes(table.to_json())


def _csv(table: Table) -> bytes:
    """A line for each scale. A quote before = + - or @ keeps a spreadsheet from running a name as a formula."""

    def text(value: str) -> str:
        return f"'{value}" if value.lstrip()[:1] in ("=", "+", "-", "@") or value[:1] in ("\t", "\r") else value

    output = io.StringIO()
    writer = csv.writer(output)
    has_blocks = any(row.block_size for row in table.rows)
    writer.writerow([*_CSV_COLUMNS, *["block_size"] * has_blocks])
    for row in table.rows:
        scales, points = (x.ravel().tolist() for x in np.broadcast_arrays(row.scale, row.zero_point))
        tail = (row.axis, text(row.method), text(";".join(row.consumers)), *[row.block_size] * has_blocks)
        for channel, numbers in enumerate(zip(scales, points, strict=True)):
            head = (text(row.name), row.kind, row.dtype, row.bits, None if row.axis is None else channel)
            writer.writerow([*head, *numbers, *tail])
    return output.getvalue().encode()


def _cache(table: Table) -> bytes:
    scales = _source_scales(table)
    if broken := [name for name in scales if "\n" in name or "\r" in name]:
        raise Error(
            f"a calibration cache cannot hold the name {broken[0]!r}, which has a line break. Rename the tensor"
        )
    lines = [f"{name}: {struct.pack('>f', scale).hex()}\n" for name, scale in scales.items()]
    return "".join([f"{_CACHE_HEADER}\n", *lines]).encode()


def _flatbuffer(table: Table) -> bytes:
    """TrtTable { dict: [KeyValue { key, value: string }] }, sorted, as its readers search it by key."""
    builder, entries = flatbuffers.Builder(), []
    for name, scale in sorted(_source_scales(table).items(), key=lambda item: item[0].encode()):
        strings = [builder.CreateString(text) for text in (name, repr(scale * 127))]
        builder.StartObject(2)
        for slot, string in enumerate(strings):
            builder.PrependUOffsetTRelativeSlot(slot, string, 0)
        entries.append(builder.EndObject())
    builder.StartVector(4, len(entries), 4)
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
    if other := next((row.format for row in table.rows if row.format != "int8"), None):
        raise Error(f"{table.label}: got {other.upper()} scales, and this format holds only INT8's. Use json or csv")
    scales: dict[str, float] = {}
    for row in (row for row in table.rows if row.kind == "activation"):
        if isinstance(row.scale, list) or (row.dtype, row.bits, row.zero_point) != ("int8", 8, 0):
            raise Error(
                f"{table.label}: {row.name!r} is not symmetric int8 with one scale, which is all that this format "
                "holds. Quantize again with --target tensorrt"
            )
        scales[row.name] = max(row.scale, scales.get(row.name, 0))
    return scales
