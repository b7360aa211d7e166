"""Files of text as records: plain lines, CSV, TSV, JSON and JSON lines."""

import csv
import json
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from onnxq.data.file_kinds import JSON_LINES
from onnxq.data.text.records import HEAD, Records, is_number, records_of
from onnxq.errors import Error, quoted
from onnxq.files import read_text

Row = tuple[str, list[str]]
"""What messages call a row, and its fields."""
_DELIMITERS = ",;\t"
_LONGEST_LINE = 1 << 24
_LARGEST_JSON = 1 << 28


def read_records(path: Path, columns: Sequence[str]) -> Records:
    """The records of a file, by its suffix. `columns` are those that the user named."""
    suffix = path.suffix.lower()
    if suffix in JSON_LINES:
        return Records(_json_lines(path), str(path))
    if suffix == ".json":
        return _json_document(path)
    if suffix == ".csv":
        return _table(path, _delimiter(path), csv.QUOTE_MINIMAL, columns)
    if suffix == ".tsv":
        return _table(path, "\t", _tsv_quoting(path), columns)
    if suffix.startswith(".py"):
        raise Error(f"{path}: got a script and a tokenizer, expected a file of texts. Drop --tokenizer, or save them")
    head = _first_lines(path)
    tabbed_lines = sum("\t" in line.strip() for line in head)
    if tabbed_lines > len(head) / 2:
        return _table(path, "\t", csv.QUOTE_NONE, columns)
    return Records(_numbered_lines(path), str(path))


def _json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    for origin, line in _numbered_lines(path):
        try:
            yield origin, json.loads(line)
        except (ValueError, RecursionError) as cause:
            raise Error(f"{origin}: got {line.strip()[:40]!r}, expected one whole JSON value on each line") from cause


def _json_document(path: Path) -> Records:
    try:
        document = json.loads(read_text(path, "texts as JSON (.jsonl has no limit)", _LARGEST_JSON))
    except json.JSONDecodeError as cause:
        if cause.msg == "Extra data":  # pandas and datasets give JSON lines this suffix too
            return Records(_json_lines(path), str(path))
        raise Error(f"{path}, line {cause.lineno}: got broken JSON ({cause.msg}), expected a list of texts") from cause
    return records_of(document, str(path))


def _table(path: Path, delimiter: str, quoting: Any, columns: Sequence[str]) -> Records:
    """The rows of a CSV or a TSV as dicts. Without a header, the columns are called 1, 2 and so on."""
    rows = _rows(path, delimiter, quoting)
    head = list(islice(rows, HEAD))
    head_fields = [fields for _, fields in head]
    first = [field.strip() for field in head_fields[0]] if head else []
    if _is_header(first, head_fields[1:], columns):
        names = first
        head = head[1:]
    else:
        names = [str(number) for number in range(1, len(first) + 1)]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise Error(f"{path}: got more than one column called {quoted(repeated)}, expected one. Rename the others")
    records = ((origin, dict(zip(names, fields, strict=True))) for origin, fields in chain(head, rows))
    return Records(records, str(path), is_tabbed=delimiter == "\t")


def _is_header(first: Sequence[str], later: Sequence[Sequence[str]], columns: Sequence[str]) -> bool:
    """Whether the first row holds the columns' names.

    It does if it has a name that the user gave, if a field is a word above numbers or a number above words, or if all
    its fields are short.
    """
    if any(name in first and not name.isdigit() for name in columns):
        return True
    for index, name in enumerate(first):
        below = [fields[index] for fields in later if fields[index].strip()]
        if name and below and all(is_number(value) != is_number(name) for value in below):
            return True
    # Two words may be a name, but not where the texts are as short.
    has_short_texts = any(_are_names(fields, most_words=2) for fields in later)
    return _are_names(first, most_words=1 if has_short_texts else 2)


def _are_names(fields: Sequence[str], most_words: int) -> bool:
    return all(len(field.split()) <= most_words and not is_number(field) for field in fields)


def _delimiter(path: Path) -> str:
    """The delimiter that gives the most rows as many fields as the first. `csv.Sniffer` is misled by prose."""
    head = _first_lines(path)

    def even_rows(delimiter: str) -> int:
        widths = [len(fields) for fields in _reader(head, delimiter=delimiter)]
        if not widths or widths[0] <= 1:
            return 0
        return widths.count(widths[0])

    return max(_DELIMITERS, key=even_rows)


def _tsv_quoting(path: Path) -> Any:
    """Spreadsheets and pandas quote a TSV's fields. In most data sets, a quotation mark is part of the text."""
    with suppress(Error):
        deque(_rows(path, "\t", csv.QUOTE_MINIMAL), maxlen=0)  # read it all, to see whether it parses
        return csv.QUOTE_MINIMAL
    return csv.QUOTE_NONE


def _rows(path: Path, delimiter: str, quoting: Any) -> Iterator[Row]:
    """The rows that are not blank. All have as many fields as the first."""
    reader = _reader(_lines(path), delimiter=delimiter, quoting=quoting, strict=True)
    fix = "Put a text that holds a delimiter or a line break in double quotes, and double each one inside it"
    if delimiter == "\t":
        fix = "Take tabs and line breaks out of the texts, or give them as .jsonl"
    width = 0
    origin = f"{path}, line 1"
    try:
        for fields in reader:
            if any(field.strip() for field in fields):
                width = width or len(fields)
                if len(fields) != width:
                    raise Error(f"{origin}: got {len(fields)} field(s), expected {width} as in the first row. {fix}")
                yield origin, fields
            origin = f"{path}, line {reader.line_num + 1}"
    except csv.Error as cause:
        raise Error(f"{origin}: got a broken row ({cause}), expected CSV. {fix}") from cause


def _reader(lines: Iterable[str], **dialect: Any) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_LINE))  # its own is shorter than many documents
    return csv.reader(lines, **dialect)


def _first_lines(path: Path) -> list[str]:
    """The first few that are not blank."""
    return list(islice(filter(str.strip, _lines(path)), HEAD))


def _numbered_lines(path: Path) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(_lines(path), 1):
        if line.strip():
            yield f"{path}, line {number}", line


def _lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            while line := file.readline(_LONGEST_LINE + 1):
                if "\0" in line:
                    raise Error(f"{path}: got binary data, expected texts as UTF-8")
                if len(line) > _LONGEST_LINE:
                    raise Error(f"{path}: got a line of over {_LONGEST_LINE} characters, expected texts as UTF-8")
                yield line
    except OSError as cause:
        raise Error(f"{path}: {cause.strerror}; expected a file of texts") from cause
    except UnicodeError as cause:
        raise Error(f"{path}: got bytes that are not UTF-8, expected texts. Save it as UTF-8") from cause
