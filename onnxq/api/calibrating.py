"""`onnxq.calibrate` and `onnxq.merge`."""

from collections.abc import Sequence
from typing import Any

from onnxq.api.arguments import OpLibraries, open_model
from onnxq.errors import Error
from onnxq.files import PathLike
from onnxq.graph.load import ModelSource
from onnxq.passes.boundary import Cut
from onnxq.pipeline.shards import gather_stats
from onnxq.runtime.cluster import open_executor
from onnxq.runtime.ort_backends import Runtime
from onnxq.storage.statistics import SavedStatistics, merge_stats


def calibrate(
    model: ModelSource,
    data: Any,
    *,
    shard: tuple[int, int] = (1, 1),
    all_tensors: bool = False,
    provider: str | None = None,
    op_library: OpLibraries = None,
    scheduler: str | None = None,
) -> SavedStatistics:
    """Gather statistics that `quantize` can try any method on. `shard=(i, n)` takes every nth sample from the ith."""
    is_pair = isinstance(shard, tuple | list) and len(shard) == 2 and all(isinstance(number, int) for number in shard)
    if not is_pair or not 1 <= shard[0] <= shard[1]:
        raise Error(f"shard: got {shard!r}, expected I and N, with I from 1 to N")
    runtime = Runtime.named(provider, op_library)
    source = Cut.of(open_model(model), runtime).front
    index, count = shard
    with open_executor(runtime, scheduler) as executor:
        return gather_stats(source, data, executor, all_tensors, index, count)


def merge(stats: Sequence[PathLike | SavedStatistics]) -> SavedStatistics:
    """Join statistics of one model. In any order, the result is that of a single run over all their samples."""
    if not isinstance(stats, list | tuple):
        raise Error(f"stats: got {type(stats).__name__}, expected a list of paths or of what `calibrate` returns")
    return merge_stats(stats)
