"""Writing files so that they appear whole or not at all, and never over an input."""

import errno
import json
import math
import os
import secrets
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from onnxq.errors import Error, one_line, raise_if_out_of_memory

PathLike = str | os.PathLike[str]
Writer = Callable[[BinaryIO], object]
FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LARGEST_SETTINGS_BYTES = 1 << 26
_LONGEST_NAME = 255  # bytes, on every common file system


def beside(model: Path, ending: str) -> Path:
    """The path of a file beside a model: its name without `.onnx`, and then `ending`."""
    stem = model.stem if model.suffix.lower() == ".onnx" else model.name
    return model.parent / (stem + ending)


def file_path(path: PathLike, default_name: str | None = None) -> Path:
    """The file that an output's path names. If it names a folder or ends in a slash, that is `default_name` in it."""
    text = os.fspath(path)
    is_folder = text.endswith(("/", os.sep)) or os.path.isdir(text)  # noqa: PTH112  (Path's raises for a long name)
    if not is_folder:
        return Path(path)
    if default_name is None:
        raise Error(f"cannot write {text}: got a folder, expected a file name")
    return Path(path) / default_name


def require_writable(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Refuse outputs that would replace an input or each other, or that cannot be files."""
    inputs = list(inputs)
    seen = set()
    for output in outputs:
        path = file_path(output)
        _require_short_names(path)
        with writing(path):
            if path.exists() and not path.is_file():
                raise Error(f"cannot write {path}: got a device or a pipe, expected a file name")
            if is_among(path, inputs):
                raise Error(f"cannot write {path}: it is an input of this run. Choose another output name")
            if path.resolve() in seen:
                raise Error(f"cannot write {path}: two outputs have that name. Choose another for one of them")
            _require_writable_folder(path)
            seen.add(path.resolve())


def _require_short_names(path: Path) -> None:
    longest = max(len(os.fsencode(part)) for part in path.parts)
    if longest > _LONGEST_NAME:
        raise Error(
            f"cannot write {path}: got a name of {longest} bytes, expected {_LONGEST_NAME} at most. "
            "Choose a shorter output name"
        )


def _require_writable_folder(path: Path) -> None:
    """Check the nearest parent that exists. Any folders below it are made when the file is written."""
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise Error(f"cannot write {path}: {folder} is not a writable folder. Choose another output name")


def is_among(path: Path, others: Iterable[Path]) -> bool:
    """Whether a file exists and is one of the others, under any name or link."""
    return path.exists() and any(os.path.exists(other) and path.samefile(other) for other in others)  # noqa: PTH110


def write_together(writers: Mapping[Path, Writer]) -> None:
    """Write every file under a temporary name, and rename them only once all are complete."""
    drafts = {path: path.with_name(f".onnxq-{secrets.token_hex(6)}.tmp") for path in writers}
    new_folders = {folder for path in writers for folder in path.absolute().parents if not folder.exists()}
    try:
        for path, write in writers.items():
            with writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                with drafts[path].open("xb") as file:
                    write(file)
        try:
            _rename(drafts)
        finally:  # finish after an interrupt between two renames, which would leave a new model beside an old table
            _rename(drafts)
    finally:
        _clean_up(drafts.values(), new_folders)


def _clean_up(drafts: Iterable[Path], new_folders: Iterable[Path]) -> None:
    """Remove what a failure left. After a success, the drafts are gone and the folders are not empty."""
    for draft in drafts:
        with suppress(OSError):
            draft.unlink()
    for folder in sorted(new_folders, reverse=True):  # the deepest first
        with suppress(OSError):
            folder.rmdir()


def _rename(drafts: Mapping[Path, Path]) -> None:
    """Give each draft that is still there its final name."""
    for path, draft in drafts.items():
        with writing(path):
            if draft.exists():
                draft.replace(path)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an `OSError` into an `Error` that names the file and a fix."""
    try:
        yield
    except OSError as cause:
        fix = "Free some space or choose another folder" if cause.errno in FULL_DISK else "Choose another output name"
        raise Error(f"cannot write {path}: {cause.strerror}. {fix}") from cause


def bytes_writer(content: bytes) -> Writer:
    """A writer of these bytes."""
    return lambda file: file.write(content)


def text_writer(text: str) -> Writer:
    """A writer of this text, as UTF-8."""
    return bytes_writer(text.encode(errors="backslashreplace"))


def json_writer(document: Mapping[str, Any]) -> Writer:
    """A writer of this document, as JSON."""

    def write(file: BinaryIO) -> None:
        text = json.dumps(document, indent=1, allow_nan=False)
        file.write(text.encode() + b"\n")

    return write


def finite_document(value: Any) -> Any:
    """The document with NaN and infinity as null, since JSON has neither."""
    if isinstance(value, dict):
        return {key: finite_document(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [finite_document(entry) for entry in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def read_text(path: Path, expected: str, largest: int) -> str:
    """The text of a file that people may edit, with any line ending and perhaps a byte order mark.

    `expected` says what the file should be, for error messages. A file of over `largest` bytes is refused.
    """
    try:
        if path.stat().st_size > largest:
            raise Error(f"{path}: got {path.stat().st_size} bytes, expected {expected} of at most {largest}")
        return path.read_text(encoding="utf-8-sig")
    except OSError as cause:
        raise Error(f"{path}: {cause.strerror}; expected {expected}") from cause
    except UnicodeError as cause:
        raise Error(f"{path}: got bytes that are not UTF-8, expected {expected}. Save it as UTF-8") from cause


def read_json_object(path: Path, expected: str) -> dict[str, Any]:
    """A file of settings. `expected` says what it should be, for error messages."""
    try:
        settings = json.loads(read_text(path, expected, _LARGEST_SETTINGS_BYTES))
    except (ValueError, RecursionError) as cause:
        raise Error(f"{path}: got invalid JSON ({one_line(cause)}), expected {expected}. Mend it") from cause
    if not isinstance(settings, dict):
        raise Error(f"{path}: got a JSON {type(settings).__name__}, expected {expected}, which is an object")
    return settings


@contextmanager
def temporary_space(content: str) -> Iterator[None]:
    """Explain a failure to write a temporary file. `content` says what it was to hold."""
    try:
        yield
    except OSError as cause:
        raise_if_out_of_memory(cause)
        folder = tempfile.tempdir or "a temporary folder"
        raise Error(f"cannot keep {content} in {folder}: {cause.strerror}. Set TMPDIR to a larger disk") from cause
