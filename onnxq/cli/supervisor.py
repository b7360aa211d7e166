"""Running a command in a child process, so that even its death gives a message and a true exit status.

Python cannot catch a crash in a library, the SIGKILL of a system with no memory left, or OpenBLAS, which exits with
status 1 when an allocation fails.
"""

import ctypes
import mmap
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from onnxq.cli.failures import BROKE_DOWN, LESS_MEMORY

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_SET_PARENT_DEATH_SIGNAL = 1  # an option of Linux's prctl


def supervised(command: Callable[[], Any]) -> Any:
    """Run a command that ends in SystemExit. Only on Linux is it safe to fork for that."""
    if sys.platform != "linux":
        return command()
    ended = mmap.mmap(-1, 1)  # both processes see it
    child = os.fork()
    if not child:
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        try:
            return command()
        except SystemExit:
            ended[0] = 1
            raise
    status = _wait_for(child)
    if status < 0 and -status in STOP_SIGNALS:
        status = 128 - status
    elif status < 0 or not ended[0]:
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else "was ended by a library"
        print(f"Error: onnxq {how}, most likely as memory ran out. {LESS_MEMORY}", file=sys.stderr, flush=True)
        status = BROKE_DOWN
    os._exit(status)  # the child has already run what this process would run at its exit


def _wait_for(child: int) -> int:
    """The child's exit status, or minus the signal that killed it."""

    def forward(number: int, _: object) -> None:
        with suppress(ProcessLookupError):
            os.kill(child, number)

    for number in STOP_SIGNALS:
        signal.signal(number, forward)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
