"""Narrowing the bounds from a few samples with more of the data, which has also calibrated.

A model is more accurate on the samples that calibrated it. So for the bounds, its error on them is magnified until
their SQNR is the least that the first samples promise for fresh data.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count, islice

from onnxq.data.disk_cache import DiskCache
from onnxq.evaluation.contender import Observed
from onnxq.evaluation.criteria import magnified
from onnxq.evaluation.evaluator import Evaluator
from onnxq.evaluation.reference import ReferenceRun
from onnxq.graph.ir import Model
from onnxq.results.comparison import Comparison, OutputError

_MOST_MAGNIFIED_DB = 40


def with_second_opinion(first: Comparison, model: Model, wider: Evaluator) -> Comparison:
    """The result with the score and the bounds that `wider`'s samples give. SQNR's bounds can only fall."""
    return _combined(first, wider, DiskCache(wider.observe(model, wider.runs)))


def growing_opinions(first: Comparison, model: Model, wider: Evaluator, step: int) -> Iterator[Comparison]:
    """The same on `step` more of `wider`'s runs each time, from twice that many. No run is made before it is needed."""
    observed = DiskCache(wider.observe(model, wider.runs))
    for wanted in count(2 * step, step):
        runs = DiskCache(islice(wider.runs, wanted))
        yield _combined(first, replace(wider, runs=runs), observed)
        if next(islice(wider.runs, wanted, None), None) is None:
            return


def _combined(first: Comparison, wider: Evaluator, observed: Iterable[Observed]) -> Comparison:
    second = wider.accumulate(observed).result()
    flattery_db = second.sqnr_db - first.sqnr_low_db
    factor = 10 ** (min(max(flattery_db, 0), _MOST_MAGNIFIED_DB) / 20) if math.isfinite(flattery_db) else 1
    bounds = second
    # The outputs of choices that differ cannot be subtracted.
    if not wider.layout.choices and (second.task or second.accuracy or second.agreement_low is not None):
        pairs = zip(wider.runs, observed, strict=False)
        bounds = wider.accumulate(_magnified(run, one, factor) for run, one in pairs).result()
    task, accuracy = first.task, first.accuracy
    if second.task is not None and bounds.task is not None:
        low = min(bounds.task.low, second.task.low)
        task = replace(second.task, low=low, origin=wider.origin)
    if accuracy is not None and bounds.accuracy is not None:
        accuracy = replace(accuracy, drop_high=max(bounds.accuracy.drop_high, accuracy.drop))
    return replace(
        first,
        outputs=[_lowered(*pair) for pair in zip(first.outputs, second.outputs, strict=True)],
        task=task,
        raw_because="" if task else first.raw_because,
        accuracy=accuracy,
        agreement_low=bounds.agreement_low,
        confirming_samples=second.samples,
    )


def _magnified(run: ReferenceRun, observed: Observed, factor: float) -> Observed:
    outputs = magnified(run.outputs, observed.free, factor)
    return Observed(outputs, outputs)


def _lowered(first: OutputError, second: OutputError) -> OutputError:
    others = {part.name: part for part in second.parts}
    parts = [_lowered(part, others.get(part.name, part)) for part in first.parts]
    return replace(first, parts=parts, sqnr_low_db=min(first.sqnr_low_db, second.sqnr_low_db))
