"""Telling the kind of a file. The command line asks too, so this imports nothing heavy."""

import re
from pathlib import Path

SCRIPT = re.compile(r"(?P<path>.+\.py)(?::(?P<function>\w+))?")
"""How the user names a script: FILE.py, or FILE.py:FUNCTION."""
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".gif", ".avif")
AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus")
JSON_LINES = (".jsonl", ".ndjson")
_TEXT = (".txt", ".csv", ".tsv", ".json", *JSON_LINES)
_POLYGRAPHY_START = re.compile(rb'\s*\[?\s*\{\s*"[^"]*"\s*:\s*\{\s*"(array|polygraphy_class)"')
_START_BYTES = 4096


def holds_text(path: Path) -> bool:
    """Whether a file is of a kind that a tokenizer reads."""
    return path.suffix.lower() in _TEXT and not is_polygraphy(path)


def is_polygraphy(path: Path) -> bool:
    """Whether a file starts as those of `polygraphy run --save-inputs` do."""
    if path.suffix.lower() != ".json":
        return False
    try:
        with path.open("rb") as file:
            return _POLYGRAPHY_START.match(file.read(_START_BYTES)) is not None
    except OSError:
        return False
