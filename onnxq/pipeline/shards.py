"""The whole job of `calibrate`: the statistics of one shard of the data, in a form that any later recipe can use."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from onnxq.data.batch import Batch
from onnxq.data.samples import Selection
from onnxq.errors import Error
from onnxq.evaluation.criteria import Criteria
from onnxq.evaluation.evaluator import Evaluator
from onnxq.graph.ir import Model
from onnxq.graph.layers import layers_of
from onnxq.numerics.histogram import Statistics
from onnxq.options.override import Override
from onnxq.options.settings import Settings, default_settings
from onnxq.passes.collect import Watched, collect, watched_by
from onnxq.passes.plan import make_plan, require_quantized
from onnxq.passes.prepare import runnable
from onnxq.pipeline.all_tensors import source_histograms
from onnxq.pipeline.preparation import prepare_verified
from onnxq.runtime.executor import CalibrationData, Executor
from onnxq.runtime.opening import open_samples
from onnxq.runtime.ort_backends import Runtime
from onnxq.storage.fingerprints import fingerprint, structure_fingerprint
from onnxq.storage.statistics import SavedStatistics, Shard


@dataclass
class _HashedStatistics:
    statistics: Statistics
    digest: int
    """A sum over the runs, so that their order and their split among workers do not matter."""

    def merge(self, other: "_HashedStatistics") -> None:
        self.statistics.merge(other.statistics)
        self.digest += other.digest


def gather_stats(
    source: Model, data: Any, executor: Executor, all_tensors: bool, index: int, count: int
) -> SavedStatistics:
    """The statistics of shard `index` of `count`, for every layer that any target could quantize."""
    reference = runnable(source)
    samples = open_samples(data, reference, executor.runtime, repeated=True, builds=True)
    first = next(iter(samples))
    evaluator = Evaluator.of(reference, [first], executor.runtime, Criteria(), "calibration")
    model = prepare_verified(source, default_settings("tensorrt"), evaluator).model
    watched = _watched_by_any_plan(model, source.label)
    shard_data = CalibrationData(samples, Selection().split(index - 1, count), executor)
    hashed = shard_data.run_pass(partial(_collect_hashed, model, watched))
    statistics = hashed.statistics
    profile = samples.profile
    if not statistics.samples:
        raise Error(f"--shard {index}/{count}: got no samples, as the data has only {profile.used}. Use fewer shards")
    if all_tensors:
        statistics.histograms |= source_histograms(source, shard_data, watched)
    origin = f"{_digest(first):032x}-{profile.used}"
    shard = Shard(index, count, statistics.samples, f"{hashed.digest % 2**128:032x}", origin)
    return SavedStatistics(
        fingerprint(source),
        [shard],
        statistics,
        profile.shapes,
        [*source.files, *samples.files],
        profile.left_over,
        structure_fingerprint(source),
        samples.notes,
    )


def _watched_by_any_plan(model: Model, label: str) -> Watched:
    """The tensors that either target quantizes, by its rules or with every layer included."""
    every_layer = tuple(Override(nodes=layer.node.name, quantize=True) for layer in layers_of(model))
    watched: dict[str, list[str]] = {}
    for target in ("onnxruntime", "tensorrt"):
        widest = Settings(target=target, overrides=every_layer)
        widest_plan = make_plan(model, widest)
        if every_layer:
            require_quantized(widest_plan, widest, label)
        watched |= watched_by(widest_plan)
        watched |= watched_by(make_plan(model, Settings(target=target)))
    return watched


def _collect_hashed(model: Model, watched: Watched, batches: Iterable[Batch], runtime: Runtime) -> _HashedStatistics:
    digest = 0

    def hashing() -> Iterator[Batch]:
        nonlocal digest
        for batch in batches:
            digest += sum(map(_digest, batch.joined_from or [batch]))
            yield batch

    statistics = collect(model, watched, True, hashing(), runtime)
    return _HashedStatistics(statistics, digest)


def _digest(batch: Batch) -> int:
    digest = hashlib.sha256()
    for _, values in sorted(batch.feed.items()):
        is_plain = isinstance(values, np.ndarray) and not values.dtype.hasobject
        digest.update(values.tobytes() if is_plain else repr(values).encode())
    return int.from_bytes(digest.digest()[:16], "big")
