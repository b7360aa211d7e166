"""Loading SciPy first where memory has a limit. Its OpenBLAS tries for ever to get its buffers as it loads."""

import mmap
import os
import sys
from importlib import import_module

_THREADS = "OPENBLAS_NUM_THREADS"
_ROOM_BYTES = 96 << 20  # for its libraries, and the buffer of one thread


def load_scipy_while_there_is_room() -> None:
    """Import SciPy now if memory has a limit, such as `ulimit -v`. Otherwise that slow import waits for its use."""
    if sys.platform != "linux" or "scipy.special" in sys.modules:
        return
    import resource

    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    if all(limit == resource.RLIM_INFINITY for limit in limits):
        return
    mmap.mmap(-1, _ROOM_BYTES, mmap.MAP_PRIVATE).close()  # this fails where the load would hang
    threads = os.environ.get(_THREADS)
    os.environ[_THREADS] = "1"  # numpy has an OpenBLAS of its own, which does the work, and has read this already
    import_module("scipy.special")
    if threads is None:
        del os.environ[_THREADS]
    else:
        os.environ[_THREADS] = threads
