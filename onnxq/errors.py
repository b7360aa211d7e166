"""The exceptions that onnxq raises on purpose, and helpers for their wording."""

import difflib
import errno
import re
from collections.abc import Iterable

# How C++, onnxruntime's arenas, CUDA, protobuf, the loader and the start of a thread each say it.
_NO_MEMORY = re.compile(
    r"bad.alloc|failed to allocate|cannot allocate memory|out of memory|ALLOC_FAILED|arena alloc failed"
    r"|is smaller than requested bytes|failed to map segment|can't start new thread|pthread_create failed",
    re.IGNORECASE,
)


class Error(Exception):
    """A refusal. The message names the cause and the fix."""


class BudgetNotMet(Error):
    """No choice of quantized layers is accurate enough, or fast enough for `tune`. The message has the best figure."""


class Breakdown(Error):
    """A process that onnxq relies on failed, through no fault of the input."""


def says_no_memory(text: str) -> bool:
    """Whether a library's message is that of a failed allocation."""
    return _NO_MEMORY.search(text) is not None


def memory_failure(failure: BaseException | None) -> str | None:
    """What this exception, or one that led to it, says of a lack of memory."""
    while failure is not None:
        if isinstance(failure, MemoryError) or getattr(failure, "errno", None) == errno.ENOMEM:
            return one_line(failure)
        if not isinstance(failure, Error) and (found := _NO_MEMORY.search(str(failure))):
            return one_line(found.string[found.start() :])  # onnxruntime starts with a long place in its source
        failure = failure.__cause__ or failure.__context__
    return None


def raise_if_out_of_memory(cause: BaseException) -> None:
    """Keep a lack of memory from becoming an `Error`, which blames the input, and which some callers pass over."""
    if found := memory_failure(cause):
        raise MemoryError(found) from cause


def nearest(name: str, known: Iterable[str], most: int = 3) -> str:
    """The few known names most like `name`, quoted, for an error message."""
    return quoted(difflib.get_close_matches(name, sorted(set(known)), n=most, cutoff=0))


def quoted(names: Iterable[object], most: int = 8) -> str:
    """The first few names, quoted and joined, for an error message."""
    listed = [repr(name) for name in names]
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return (", ".join(listed[:most]) + rest) or "none"


def one_line(cause: BaseException | str) -> str:
    """Another library's message, fit to stand inside one of ours."""
    return " ".join(str(cause).split())[:500] or type(cause).__name__


def printable(value: object) -> str:
    """Text with control characters spelled out, so that a name from a model cannot steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(value))


def shortened(name: str, most: int = 48) -> str:
    """A long name without its middle, as names from one model differ at their ends."""
    return name if len(name) <= most else f"{name[: most // 2 - 2]}...{name[-(most // 2 - 1) :]}"
