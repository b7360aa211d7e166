"""The few calls to CUDA's runtime that Polygraphy lacks: finding a GPU, and timing work as a CUDA graph."""

import ctypes
import os
from collections.abc import Callable
from importlib import metadata
from time import perf_counter
from typing import Any

from onnxq.errors import Error, one_line

_RELAXED_CAPTURE = 2
TIMED_SECONDS = 0.05
_MOST_LAUNCHES = 1000


def offer_installed_cuda() -> None:
    """Let Polygraphy find the CUDA runtime of the extra `engine`."""
    for distribution in metadata.distributions(name="nvidia-cuda-runtime"):
        folder = str(distribution.locate_file("nvidia/cu13/lib"))
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), folder]))


def require_gpu() -> None:
    """Refuse to go on without CUDA, a driver and a GPU."""
    instead = "Run it on a machine with one, or plan the kernels here with `onnxq check --build`"
    try:
        cuda = _cuda()
    except OSError as cause:
        fix = "Install the CUDA toolkit, or add its folder to LD_LIBRARY_PATH"
        raise Error(f"--runtime tensorrt needs CUDA's runtime library: {one_line(cause)}. {fix}") from None
    status = cuda.cudaGetDeviceCount(ctypes.byref(ctypes.c_int()))
    if status:
        reason = _error_text(status)
        raise Error(f"--runtime tensorrt needs an NVIDIA GPU and its driver, and CUDA says: {reason}. {instead}")


def time_on_gpu(enqueue: Callable[[], object], stream: int) -> tuple[float, bool]:
    """The milliseconds of some work on a stream, and whether it was captured as a graph.

    A graph leaves out the time of launching each kernel. Work that waits for its own results cannot be captured.
    """
    cuda = _cuda()
    handle = ctypes.c_void_p(stream)
    graph = ctypes.c_void_p()
    _check(cuda.cudaStreamBeginCapture(handle, _RELAXED_CAPTURE))
    is_enqueued = enqueue()
    if cuda.cudaStreamEndCapture(handle, ctypes.byref(graph)) or not is_enqueued:
        cuda.cudaGetLastError()  # or the next call would report it
        return _milliseconds(enqueue, handle), False

    executable = ctypes.c_void_p()
    _check(cuda.cudaGraphInstantiateWithFlags(ctypes.byref(executable), graph, ctypes.c_ulonglong(0)))
    try:
        return _milliseconds(lambda: _check(cuda.cudaGraphLaunch(executable, handle)), handle), True
    finally:
        cuda.cudaGraphExecDestroy(executable)
        cuda.cudaGraphDestroy(graph)


def _milliseconds(launch: Callable[[], object], stream: ctypes.c_void_p) -> float:
    """The mean time of many launches in a row. The GPU works on one while the next is queued."""

    def seconds_of(count: int) -> float:
        start = perf_counter()
        for _ in range(count):
            launch()
        _check(_cuda().cudaStreamSynchronize(stream))
        return (perf_counter() - start) / count

    seconds_of(1)  # the first launch uploads the graph
    count = min(int(TIMED_SECONDS / seconds_of(1)) + 1, _MOST_LAUNCHES)
    return 1000 * seconds_of(count)


def _cuda() -> Any:
    from polygraphy import cuda

    return cuda.wrapper().handle


def _check(status: int) -> None:
    if status:
        raise Error(f"CUDA failed while an engine was timed: {_error_text(status)}. Try --runtime trtexec")


def _error_text(status: int) -> str:
    describe = _cuda().cudaGetErrorString
    describe.restype = ctypes.c_char_p
    return str(describe(status).decode())
