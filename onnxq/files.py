"""Writing files so that they appear whole or not at all, and never over an input."""

import json
import math
import os
import secrets
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from onnxq.errors import Error

PathLike = str | os.PathLike[str]
Writer = Callable[[BinaryIO], object]


def beside(model: Path, ending: str) -> Path:
    """A model's path with `.onnx` replaced."""
    return model.parent / ((model.stem if model.suffix.lower() == ".onnx" else model.name) + ending)


def require_writable(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Refuse outputs that would replace an input or each other, or that cannot be files."""
    inputs = [path for path in inputs if path.exists()]
    seen: set[Path] = set()
    for path in outputs:
        if path.is_dir():
            raise Error(f"cannot write {path}: got a folder, expected a file name")
        if path.exists() and not path.is_file():
            raise Error(f"cannot write {path}: got a device or a pipe, expected a file name")
        if path.exists() and any(path.samefile(source) for source in inputs):
            raise Error(f"cannot write {path}: it is an input of this run. Choose another output name")
        if path.resolve() in seen:
            raise Error(f"cannot write {path}: two outputs have that name. Choose another for one of them")
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise Error(f"cannot write {path}: {folder} is not a writable folder. Choose another output name")
        seen.add(path.resolve())


def write_together(writers: Mapping[Path, Writer]) -> None:
    """Write every file under a temporary name, and rename them only once all are complete."""
    drafts = {path: path.with_name(f".onnxq-{secrets.token_hex(6)}.tmp") for path in writers}
    try:
        for path, write in writers.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with drafts[path].open("xb") as file:
                write(file)
        for path, draft in drafts.items():
            draft.replace(path)
    except OSError as cause:
        raise Error(f"cannot write {path}: {cause.strerror}. Free some space or choose another folder") from cause
    finally:
        for draft in drafts.values():
            if draft.exists():
                draft.unlink()


def bytes_writer(content: bytes) -> Writer:
    """A writer of these bytes."""
    return lambda file: file.write(content)


def text_writer(text: str) -> Writer:
    """A writer of this text, as UTF-8."""
    return bytes_writer(text.encode(errors="backslashreplace"))


def json_writer(document: Mapping[str, Any]) -> Writer:
    """A writer of this document, as JSON."""
    return lambda file: file.write(json.dumps(document, indent=1, allow_nan=False).encode() + b"\n")


def finite_document(value: Any) -> Any:
    """The document with NaN and infinity as null, since JSON has neither."""
    if isinstance(value, dict):
        return {key: finite_document(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [finite_document(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def read_text(path: Path, expected: str, largest: int) -> str:
    """The text of a file that people may edit, with any line ending and perhaps a byte order mark."""
    try:
        if path.stat().st_size > largest:
            raise Error(f"{path}: got {path.stat().st_size} bytes, expected {expected} of at most {largest}")
        return path.read_text(encoding="utf-8-sig")
    except OSError as cause:
        raise Error(f"{path}: {cause.strerror}; expected {expected}") from cause
    except UnicodeError as cause:
        raise Error(f"{path}: got bytes that are not UTF-8, expected {expected}. Save it as UTF-8") from cause
