"""Telling a recipe file that onnxq wrote from one that a person wrote or edited."""

from pathlib import Path

import tomli

from onnxq.options.toml import recipe_text


def is_as_written(path: Path) -> bool:
    """Whether a file is exactly what `recipe_text` gives for its entries, so that removing it loses no one's work."""
    try:
        text = path.read_text(encoding="utf-8")
        entries = tomli.loads(text)
        return "set_aside" in entries and recipe_text({"overrides": entries.pop("override", [])} | entries) == text
    except (OSError, ValueError, TypeError, RecursionError):
        return False
