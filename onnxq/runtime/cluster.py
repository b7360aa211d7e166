"""Spreading work over Dask distributed. A task has no side effects, so one that is run again counts once."""

import importlib.util
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from typing import Any

from onnxq.data.profile import DataProfile
from onnxq.data.samples import Samples, Selection
from onnxq.errors import Breakdown, Error, one_line
from onnxq.progress import bar
from onnxq.runtime.executor import Executor, Job, Merged, SharedTask
from onnxq.runtime.ort_backends import Runtime

_TASKS_PER_WORKER = 2  # each starts a session, and a lost worker loses one
_MOST_RESENDS = 3
_CORES_PER_LOCAL_WORKER = 4
_LOCAL = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.CRITICAL, "memory_limit": 0}
_CONNECT_SECONDS = 10
_WORKER_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class DaskExecutor(Executor):
    """An executor whose tasks run on the workers of a Dask cluster."""

    client: Any
    worker_threads: int

    @property
    def task_count(self) -> int:
        return _TASKS_PER_WORKER * max(len(self.client.nthreads()), 1)

    def run_pass(self, job: Job[Merged], samples: Samples, selection: Selection) -> Merged:
        """The merged results of tasks that each read their own share of the samples."""
        source = samples.data.source
        if not isinstance(source, str | os.PathLike):
            raise Error(
                f"data: got {type(source).__name__}, expected a path, since a cluster's workers read the samples "
                "themselves. Save them, or give a script that yields them"
            )
        reopen = samples.opener(replace(samples.data, source=str(Path(source).absolute())))
        count = self.task_count
        shares = [selection.split(index, count) for index in range(count)]
        results = self.map(_run_share, (job, reopen), shares)
        total, samples.profile = next(results)
        for result, profile in results:
            total.merge(result)
            samples.profile.merge(profile)
        return total

    def map(self, task: SharedTask, shared: Any, shares: Sequence[Any]) -> Iterator[Any]:
        """The task's result for each share, in order, so that sums repeat exactly. `shared` is sent once."""
        from distributed import CancelledError, KilledWorker

        worker_runtime = replace(self.runtime, threads=self.worker_threads)
        parcel = _Parcel((shared, worker_runtime))
        try:
            futures = self._submit(task, parcel, shares)
            for index in bar("on the cluster", "tasks", range(len(shares))):
                for resends in range(_MOST_RESENDS + 1):
                    try:
                        result = futures.pop(0).result()
                        break
                    except CancelledError:  # Dask runs a lost task again, unless the parcel's last copy went with it
                        if resends == _MOST_RESENDS:
                            raise
                        futures = self._submit(task, parcel, shares[index:])
                yield result
        except (KilledWorker, CancelledError, OSError) as cause:
            reason = one_line(cause) if isinstance(cause, OSError) else "its workers kept dying"
            raise Breakdown(f"the cluster could not finish: {reason}. Check its workers' memory and logs") from cause

    def _submit(self, task: SharedTask, parcel: "_Parcel", shares: Sequence[Any]) -> list[Any]:
        """Send the parcel to the cluster, and start the task on each share. Returns their futures."""
        self.client.wait_for_workers(1, timeout=_WORKER_SECONDS)
        (sent,) = self.client.scatter([parcel], hash=False)
        # Left to itself, Dask would queue the tasks on the one worker that holds the parcel.
        workers = cycle(self.client.nthreads() or [None])
        futures = []
        for share, worker in zip(shares, workers, strict=False):
            placement = {"workers": worker, "allow_other_workers": bool(worker)}
            futures.append(self.client.submit(_run_task, task, sent, _Parcel(share), pure=False, **placement))
        return futures


class _Parcel:
    """Keeps Dask from looking inside tuples and dataclasses for tasks of its own."""

    def __init__(self, content: Any) -> None:
        self.content = content


def _run_task(task: SharedTask, parcel: _Parcel, share: _Parcel) -> Any:
    shared, runtime = parcel.content
    return task(shared, share.content, runtime)


def _run_share(
    shared: tuple[Job[Merged], Callable[[], Samples]], share: Selection, runtime: Runtime
) -> tuple[Merged, DataProfile]:
    job, reopen = shared
    samples = reopen()
    result = Executor(runtime).run_pass(job, samples, share)
    return result, samples.profile


@contextmanager
def open_executor(runtime: Runtime, address: str | None) -> Iterator[Executor]:
    """The executor for a scheduler's address, or the local one. `local` starts workers that listen on loopback."""
    if address is None:
        yield Executor(runtime)
        return
    if importlib.util.find_spec("distributed") is None:
        raise Error("--scheduler needs Dask distributed, which is not installed. Install onnxq with its extra `dask`")
    from distributed import Client, LocalCluster

    with ExitStack() as stack:
        if address == "local":
            cores = os.cpu_count() or 1
            workers = max(cores // _CORES_PER_LOCAL_WORKER, 2)
            threads = max(cores // workers, 1)
            scheduler = stack.enter_context(LocalCluster(n_workers=workers, threads_per_worker=1, **_LOCAL))
        else:
            threads = 0
            scheduler = address
        try:
            client = stack.enter_context(Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False))
            client.wait_for_workers(1, timeout=_WORKER_SECONDS)
        except (OSError, ValueError) as cause:
            raise Error(
                f"scheduler: got {address!r}, expected `local` or the address of a Dask scheduler with workers: "
                f"{one_line(cause)}"
            ) from cause
        yield DaskExecutor(runtime, client=client, worker_threads=threads)
