"""The exceptions that onnxq raises on purpose, and helpers for their wording."""

import difflib
import errno
import re
from collections.abc import Iterable

# How a lack of memory is worded by C++, onnxruntime's arenas, CUDA, protobuf, the dynamic loader and threads.
_NO_MEMORY = re.compile(
    r"bad.alloc|failed to allocate|cannot allocate memory|out of memory|ALLOC_FAILED|arena alloc failed"
    r"|is smaller than requested bytes|failed to map segment|can't start new thread|pthread_create failed",
    re.IGNORECASE,
)
_LONGEST_QUOTE = 500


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
    """The message of a lack of memory, if this exception or one that led to it is about that."""
    while failure is not None:
        if isinstance(failure, MemoryError) or getattr(failure, "errno", None) == errno.ENOMEM:
            return one_line(failure)
        if not isinstance(failure, Error):
            message = str(failure)
            found = _NO_MEMORY.search(message)
            if found:
                return one_line(message[found.start() :])  # onnxruntime puts a long source path before the cause
        failure = failure.__cause__ or failure.__context__
    return None


def raise_if_out_of_memory(cause: BaseException) -> None:
    """Raise `MemoryError` if `cause` is a lack of memory.

    Call it before turning a library's exception into an `Error`, which blames the input and which some callers catch.
    """
    message = memory_failure(cause)
    if message:
        raise MemoryError(message) from cause


def nearest(name: str, known: Iterable[str], most: int = 3) -> str:
    """The few known names most like `name`, quoted, for an error message."""
    return quoted(difflib.get_close_matches(name, sorted(set(known)), n=most, cutoff=0))


def quoted(names: Iterable[object], most: int = 8) -> str:
    """The first few names, quoted and joined, for an error message."""
    listed = [repr(name) for name in names]
    text = ", ".join(listed[:most])
    if len(listed) > most:
        text += f" and {len(listed) - most} more"
    return text or "none"


def one_line(cause: BaseException | str) -> str:
    """Another library's message, on one line and cut short, to quote inside one of ours."""
    line = " ".join(str(cause).split())
    return line[:_LONGEST_QUOTE] or type(cause).__name__


def printable(value: object) -> str:
    """Text with control characters spelled out, so that a name from a model cannot steer the terminal."""
    return "".join(char if char.isprintable() else _escaped(char) for char in str(value))


def _escaped(char: str) -> str:
    return repr(char).strip("'")


def shortened(name: str, most: int = 48) -> str:
    """A long name without its middle, as names from one model differ at their ends."""
    if len(name) <= most:
        return name
    half = most // 2
    start = name[: half - 2]
    end = name[-(half - 1) :]
    return f"{start}...{end}"
