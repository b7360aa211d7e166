"""Gathering the statistics of one shard of the data, in a form that any later recipe can use."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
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
from onnxq.options.recipe import Recipe, with_defaults
from onnxq.passes.collect import Watched, collect, watched_by
from onnxq.passes.plan import make_plan, require_quantized
from onnxq.passes.prepare import runnable
from onnxq.pipeline.all_tensors import source_histograms
from onnxq.pipeline.preparation import prepare_verified
from onnxq.runtime.executor import CalibrationData, Executor
from onnxq.runtime.opening import open_samples
from onnxq.runtime.session import Runtime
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
    recipe, reference = with_defaults(Recipe(refine="none")), runnable(source)
    samples = open_samples(data, reference, executor.runtime, repeated=True)
    first = next(iter(samples))
    evaluator = Evaluator.of(reference, [first], executor.runtime, Criteria(), "calibration")
    model = prepare_verified(source, recipe, evaluator).model
    watched: dict[str, list[str]] = {}
    every_layer = [{"nodes": layer.node.name, "quantize": True} for layer in layers_of(model)]
    for target in ("onnxruntime", "tensorrt"):
        for overrides in (every_layer, []):
            plan = make_plan(model, Recipe(target=target, overrides=overrides))
            watched |= watched_by(require_quantized(plan, recipe, source.label) if overrides else plan)
    shard_data = CalibrationData(samples, Selection().split(index - 1, count), executor)
    hashed = shard_data.run_pass(partial(_collect_hashed, model, watched))
    statistics = hashed.statistics
    if not statistics.samples:
        raise Error(
            f"--shard {index}/{count}: got no samples, as the data has only {samples.profile.used}. Use fewer shards"
        )
    if all_tensors:
        statistics.histograms |= source_histograms(source, shard_data, watched)
    origin = f"{_digest(first):032x}-{samples.profile.used}"
    shard = Shard(index, count, statistics.samples, f"{hashed.digest % 2**128:032x}", origin)
    files, profile = [*source.files, *samples.files], samples.profile
    return SavedStatistics(
        fingerprint(source),
        [shard],
        statistics,
        profile.shapes,
        files,
        profile.left_over,
        structure_fingerprint(source),
        samples.notes,
    )


def _collect_hashed(model: Model, watched: Watched, batches: Iterable[Batch], runtime: Runtime) -> _HashedStatistics:
    hashed = _HashedStatistics(Statistics(), 0)

    def hashing() -> Iterator[Batch]:
        for batch in batches:
            hashed.digest += sum(map(_digest, batch.joined_from or [batch]))
            yield batch

    return replace(hashed, statistics=collect(model, watched, True, hashing(), runtime), digest=hashed.digest)


def _digest(batch: Batch) -> int:
    digest = hashlib.sha256()
    for _, values in sorted(batch.feed.items()):
        is_plain = isinstance(values, np.ndarray) and not values.dtype.hasobject
        digest.update(values.tobytes() if is_plain else repr(values).encode())
    return int.from_bytes(digest.digest()[:16], "big")
