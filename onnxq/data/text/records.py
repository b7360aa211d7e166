"""Taking a text, or a pair of texts, out of each record: a string, two strings, or a row with named columns."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np

from onnxq.errors import Error, printable, quoted

Text = str | tuple[str, str]
"""One text, or a pair."""
HEAD = 200
"""How many records at the start decide how all are read."""
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?\.?")


@dataclass(frozen=True)
class Records:
    """A source's records, which can be read once."""

    items: Iterator[tuple[str, Any]]
    """Each record's origin, which is what messages call it, and its value."""
    origin: str
    is_tabbed: bool = False
    """Whether they come from a file of tab-separated fields."""


def records_of(source: Any, origin: str) -> Records:
    """The records of an iterable, or of a dict or a data frame of columns."""
    is_dict_like = hasattr(source, "keys") and hasattr(source, "items")
    if is_dict_like and getattr(source, "ndim", 2) == 2:  # a pandas Series is dict-like too, but has one axis
        source = _rows_of_columns(dict(source.items()), origin)
    if not _is_collection(source):
        raise Error(f"{origin}: got {type(source).__name__} and a tokenizer, expected a file or a list of texts")
    items = ((f"{origin}, item {index}", item) for index, item in enumerate(source))
    return Records(items, origin)


class TextColumns:
    """The texts of some records, from the columns that the user named, or else from the only ones that can be meant."""

    def __init__(self, records: Records, named: Sequence[str], takes_pairs: bool) -> None:
        head = list(islice(records.items, HEAD))
        rows = [record for _, record in head if isinstance(record, Mapping)]
        self._items = chain(head, records.items)
        self._origin = printable(records.origin)
        self._is_guessed = bool(rows) and not named
        self._columns = _text_columns(rows, records, takes_pairs) if self._is_guessed else named
        self._empty = 0

    def __iter__(self) -> Iterator[tuple[str, Text]]:
        for origin, record in self._items:
            fields = [_as_text(value, origin) for value in self._fields(record, origin)]
            if not any(field.strip() for field in fields):
                self._empty += 1
            elif len(fields) == 1:
                yield origin, fields[0]
            else:
                yield origin, (fields[0], fields[1])

    def notes(self) -> list[str]:
        """What was chosen and skipped, once all have been read."""
        notes = []
        if self._is_guessed:
            notes.append(f"Texts are from the column(s) {quoted(self._columns)} of {self._origin}")
        if self._empty:
            notes.append(f"Skipped {self._empty} row(s) of {self._origin} with no text")
        return notes

    def _fields(self, record: Any, origin: str) -> list[Any]:
        if self._columns:
            if not isinstance(record, Mapping):
                raise Error(
                    f"{origin}: got a value with no columns, expected {quoted(self._columns)}. "
                    "Drop --column, or give a CSV, a TSV or JSON objects"
                )
            if missing := [name for name in self._columns if name not in record]:
                raise Error(f"{origin}: got the columns {quoted(record, 20)}, expected {missing[0]!r}. See --column")
            return [record[name] for name in self._columns]
        if isinstance(record, str):
            return [record.strip()]
        if isinstance(record, list | tuple | np.ndarray) and len(record) in (1, 2):
            return list(record)
        return [record]


def is_number(text: str) -> bool:
    """Whether a field is a number, with a decimal point or a comma."""
    return _NUMBER.fullmatch(text.strip()) is not None


def _text_columns(rows: Sequence[Mapping[str, Any]], records: Records, takes_pairs: bool) -> list[str]:
    """The only column that can be meant to hold the texts, or the only two for pairs."""
    names = list(dict.fromkeys(chain.from_iterable(rows)))
    texts = {name: [row[name] for row in rows if _is_words(row.get(name))] for name in names}
    textual = [name for name in names if texts[name]]
    prose = [name for name in textual if any(_is_prose(text) for text in texts[name])]
    may_be_pairs = False
    if takes_pairs and records.is_tabbed:  # only then is every field a string
        filled = [name for name in names if any(row.get(name) != "" for row in rows)]
        may_be_pairs = len(textual) == len(filled) == 2
    if may_be_pairs:
        # Beside one column of prose, single words may as well be ids as queries.
        if len(prose) != 1:
            return textual
    else:
        likeliest = prose or textual
        if len(likeliest) == 1:
            return likeliest
    if not textual:
        raise Error(f"{records.origin}: got no text in the columns {quoted(names, 20)}, expected a column of strings")
    raise Error(
        f"{records.origin}: got text in the columns {quoted(textual, 20)}, expected it in one. "
        "Choose it with --column NAME, or give that twice for pairs"
    )


def _is_words(value: Any) -> bool:
    return isinstance(value, str) and any(map(str.isalpha, value)) and not is_number(value)


def _is_prose(text: str) -> bool:
    """Ids and labels are single words. Text that is not ASCII may be in a script that has no spaces."""
    return len(text.split()) > 1 or not text.isascii()


def _as_text(value: Any, origin: str) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):  # an empty cell, in JSON and in pandas
        return ""
    if not isinstance(value, str):
        raise Error(f"{origin}: got {type(value).__name__} and a tokenizer, expected a text or a pair of texts")
    return str(value)


def _is_collection(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def _rows_of_columns(columns: Mapping[str, Any], origin: str) -> Iterator[dict[str, Any]]:
    for name, values in columns.items():
        if not _is_collection(values):
            raise Error(f"{origin}: got {type(values).__name__} under {name!r}, expected a list for each column")
    lists = [list(values) for values in columns.values()]
    lengths = {len(values) for values in lists}
    if len(lengths) > 1:
        raise Error(f"{origin}: got columns of {quoted(sorted(lengths))} values, expected them all of one length")
    return (dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True))
