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
Settings = TypeVar("Settings")
_LARGEST_BYTES = 1 << 24
_OVERRIDE_HEADER = re.compile(r"\s*\[\[\s*override\s*\]\]")


def read_recipe(
    path: Path, changes: Mapping[str, Any], kind: type[Settings], read_override: Callable[[Any], object]
) -> Settings:
    """The dataclass `kind`, made from a file's entries and `changes`. A refusal names the line."""
    text = read_text(path, "a TOML recipe", _LARGEST_BYTES)
    try:
        document = tomli.loads(text)
    except (tomli.TOMLDecodeError, RecursionError) as cause:
        raise Error(f"{path}: got invalid TOML: {one_line(cause)}") from None
    lines = text.split("\n")
    if (version := document.pop("version", VERSION)) != VERSION:
        raise Error(f"{path}: got recipe version {version!r}, expected {VERSION}. A newer onnxq may read it")
    entries = {key.replace("-", "_"): value for key, value in document.items() if key != "override"}
    with _located(path, lines, 0):
        require_known_keys(entries, kind)
    tables = document.get("override", [])
    starts = [number for number, line in enumerate(lines) if _OVERRIDE_HEADER.match(line)]
    overrides = []
    for index, table in enumerate(tables if isinstance(tables, list) else [tables]):
        with _located(path, lines, starts[index] if index < len(starts) else 0):
            overrides.append(read_override(table))
    entries["overrides"] = entries.get("overrides") or overrides
    for key, value in changes.items():
        own = entries.get(key, [])
        listed = own if isinstance(own, list) else [own]
        entries[key] = [*listed, *value] if isinstance(plain(value), list) else value
    with _located(path, lines, 0):
        require_known_keys(entries, kind)
        return kind(**entries)


def recipe_text(entries: dict[str, Any]) -> str:
    """A recipe's entries as TOML. All are written out, so that the file means the same if a default changes."""
    tables = "".join(f"\n[[override]]\n{tomli_w.dumps(entry)}" for entry in entries.pop("overrides"))
    return tomli_w.dumps({"version": VERSION} | {k: v for k, v in entries.items() if v not in (None, [])}) + tables


@contextmanager
def _located(path: Path, lines: list[str], start: int) -> Iterator[None]:
    """Name the line of the key that a refusal is about, or else that of its override."""
    try:
        yield
    except Error as refusal:
        key = re.match(r"got the unknown key '([^']*)'|(\w+)", str(refusal))
        pattern = r"[\s\[\"']*" + re.escape(key[1] or key[2] if key else "").replace("_", "[-_]") + r"[\s\"']*[=\]]"
        found = (number for number in range(start, len(lines)) if re.match(pattern, lines[number]))
        number = next(found, start or None)
        raise Error(f"{path}{'' if number is None else f', line {number + 1}'}: {refusal}") from None
