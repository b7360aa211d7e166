"""Running several batches at once.

One small batch cannot keep all cores busy, and numpy's work on its results uses only one. So a few threads each take
a batch from start to end, while the caller's thread reads the next.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from typing import Any, TypeVar

from onnxq.data.batch import Batch
from onnxq.graph.ir import Model
from onnxq.graph.layers import RANDOM_OPS
from onnxq.graph.spill import is_huge_model
from onnxq.runtime.ort_backends import Runtime

_MOST_PARALLEL_RUNS = 4
_LARGEST_SHARED_BYTES = 1 << 28  # of one run's outputs; larger runs would multiply the peak memory


Result = TypeVar("Result")


def run_each(
    model: Model,
    runtime: Runtime,
    batches: Iterable[Batch],
    digest: Callable[[Batch, dict[str, Any]], Result],
    *,
    in_order: bool = False,
) -> Iterator[Result]:
    """What `digest` makes of each batch and the model's outputs, in order. It is called on any thread."""
    parallel_runs, shared_runtime = plan_threads(model, runtime)
    runner = shared_runtime.open(model, in_order=in_order)
    output_bytes = 0

    def work(batch: Batch) -> Result:
        nonlocal output_bytes
        outputs = runner.run(batch.feed, batch.label)
        output_bytes = sum(getattr(values, "nbytes", 0) for values in outputs.values())
        return digest(batch, outputs)

    # The first batch runs alone, to show how much memory a run takes.
    batches = iter(batches)
    yield from map(work, islice(batches, 1))
    if parallel_runs > 1 and output_bytes > _LARGEST_SHARED_BYTES:
        del runner  # or two sessions would be alive at once
        runner = runtime.open(model, in_order=in_order)
        parallel_runs = 1
    yield from map_in_threads(work, batches, parallel_runs)


def plan_threads(model: Model, runtime: Runtime) -> tuple[int, Runtime]:
    """How many batches to run at once, and the runtime for the sessions that they share."""
    cores = runtime.threads or _cores()
    # Seeded noise would go to whichever run asked first.
    is_random = any(node.kind in RANDOM_OPS for node in model.nodes())
    parallel_runs = 1 if is_random or is_huge_model(model) else min(cores, _MOST_PARALLEL_RUNS)
    # The thread that starts a run computes too, beside the session's pool.
    return parallel_runs, replace(runtime, threads=cores - parallel_runs + 1)


def map_in_threads(work: Callable[[Any], Result], items: Iterable[Any], parallel_runs: int) -> Iterator[Result]:
    """`map` on a few threads, which draws only a little ahead of its reader."""
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(parallel_runs) as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > parallel_runs + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
