"""The one message, and the exit status, for whatever ends a command early."""

import errno
import traceback
from pathlib import Path

from onnxq.errors import Breakdown, BudgetNotMet, Error, memory_failure, one_line
from onnxq.files import FULL_DISK

FAILED = 1
WRONG_INPUT = 2
BROKE_DOWN = 3
LESS_MEMORY = "Free some memory, use a smaller --batch-size, or run it on a larger machine"
_PACKAGE = Path(__file__).parent.parent


def explained(failure: Exception) -> tuple[str, int]:
    """The message and the status. A lack of memory is looked for first, as it can surface as any other error."""
    if cause := memory_failure(failure):
        return f"memory ran out ({cause}). {LESS_MEMORY}", BROKE_DOWN
    if isinstance(failure, BudgetNotMet):
        return str(failure), FAILED
    if isinstance(failure, Breakdown):
        return str(failure), BROKE_DOWN
    if isinstance(failure, Error):
        return str(failure), WRONG_INPUT
    if isinstance(failure, OSError) and failure.errno in (*FULL_DISK, errno.ENAMETOOLONG):
        fix = "Free some space, or set TMPDIR to a larger disk" if failure.errno in FULL_DISK else "Use a shorter one"
        return f"{failure.filename or 'a file'}: {failure.strerror}. {fix}", WRONG_INPUT
    what = f"{type(failure).__name__} at {_place(failure)}: {one_line(failure)}"
    return (
        f"onnxq itself failed, with {what}. Please report it. The same call in Python shows the traceback",
        BROKE_DOWN,
    )


def _place(failure: Exception) -> str:
    """The last line of onnxq that it passed through."""
    frames = traceback.extract_tb(failure.__traceback__)
    last = [frame for frame in frames if Path(frame.filename).is_relative_to(_PACKAGE)][-1]
    return f"{Path(last.filename).relative_to(_PACKAGE).as_posix()}:{last.lineno}"
