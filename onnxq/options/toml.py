"""Recipes as TOML."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import tomli
import tomli_w

from onnxq.errors import Error, one_line
from onnxq.files import read_text
from onnxq.options.validation import plain, require_known_keys

VERSION = 1
Options = TypeVar("Options")
_LARGEST_BYTES = 1 << 24
_OVERRIDE_HEADER = re.compile(r"\s*\[\[\s*override\s*\]\]")
_REFUSED_KEY = re.compile(r"got the unknown key '([^']*)'|(\w+)")


def read_recipe(
    path: Path, changes: Mapping[str, Any], kind: type[Options], read_override: Callable[[Any], object]
) -> Options:
    """The dataclass `kind`, made from a file's entries and `changes`. A refusal names the line."""
    text = read_text(path, "a TOML recipe", _LARGEST_BYTES)
    lines = text.split("\n")
    document = _parsed(path, text)
    tables = _as_list(document.pop("override", []))
    entries = {key.replace("-", "_"): value for key, value in document.items()}
    with _located(path, lines, 0):
        require_known_keys(entries, kind)
    starts = [number for number, line in enumerate(lines) if _OVERRIDE_HEADER.match(line)]
    overrides = []
    for index, table in enumerate(tables):
        with _located(path, lines, starts[index] if index < len(starts) else 0):
            overrides.append(read_override(table))
    entries["overrides"] = entries.get("overrides") or overrides
    for key, value in changes.items():
        if isinstance(plain(value), list):
            value = [*_as_list(entries.get(key, [])), *value]
        entries[key] = value
    with _located(path, lines, 0):
        require_known_keys(entries, kind)
        return kind(**entries)


def recipe_text(entries: Mapping[str, Any]) -> str:
    """A recipe's entries as TOML. The defaults are written too, so that the file means the same if one changes."""
    options = {key: value for key, value in entries.items() if key != "overrides" and value not in (None, [])}
    tables = [f"\n[[override]]\n{tomli_w.dumps(override)}" for override in entries["overrides"]]
    return tomli_w.dumps({"version": VERSION} | options) + "".join(tables)


def is_as_written(path: Path) -> bool:
    """Whether a file is exactly as onnxq wrote it, so that removing it loses no one's work."""
    try:
        text = path.read_text(encoding="utf-8")
        entries = tomli.loads(text)
        overrides = entries.pop("override", [])
        return "set_aside" in entries and recipe_text({"overrides": overrides} | entries) == text
    except (OSError, ValueError, TypeError, RecursionError):
        return False


def _parsed(path: Path, text: str) -> dict[str, Any]:
    try:
        document = tomli.loads(text)
    except (tomli.TOMLDecodeError, RecursionError) as cause:
        raise Error(f"{path}: got invalid TOML: {one_line(cause)}") from None
    version = document.pop("version", VERSION)
    if version != VERSION:
        raise Error(f"{path}: got recipe version {version!r}, expected {VERSION}. A newer onnxq may read it")
    return document


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


@contextmanager
def _located(path: Path, lines: list[str], start: int) -> Iterator[None]:
    """Add to a refusal the line of the key that it is about, or else `start`, where its override begins."""
    try:
        yield
    except Error as refusal:
        index = _line_of_key(str(refusal), lines, start)
        if index is None and not start:
            raise Error(f"{path}: {refusal}") from None
        raise Error(f"{path}, line {(index or start) + 1}: {refusal}") from None


def _line_of_key(refusal: str, lines: list[str], start: int) -> int | None:
    named = _REFUSED_KEY.match(refusal)
    key = (named[1] or named[2] or "") if named else ""
    pattern = r"[\s\[\"']*" + re.escape(key).replace("_", "[-_]") + r"[\s\"']*[=\]]"
    return next((index for index in range(start, len(lines)) if re.match(pattern, lines[index])), None)
