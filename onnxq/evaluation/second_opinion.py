"""Narrowing the bounds from a few samples with more of the data, which has also calibrated.

A model is more accurate on the samples that calibrated it, so their score flatters it. The first samples, which did not
calibrate, bound how much larger the error may be on fresh data. Misses grow in step with the error, so the share of
misses is multiplied by that factor.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from onnxq.evaluation.accumulator import ErrorAccumulator
from onnxq.evaluation.evaluator import Evaluator
from onnxq.graph.ir import Model
from onnxq.results.comparison import Comparison, OutputError

_MOST_FLATTERY_DB = 40


def with_second_opinion(first: Comparison, model: Model, wider: Evaluator) -> Comparison:
    """The result with the score and the bounds that `wider`'s samples give. SQNR's bounds can only fall."""
    observed = wider.observe(model, wider.runs)
    return _combined(first, wider.accumulate(observed).result())


def growing_opinions(first: Comparison, model: Model, wider: Evaluator, step: int) -> Iterator[Comparison]:
    """Second opinions on ever more of `wider`'s runs: twice `step`, then `step` more each time, and at last all.

    No run is made before it is needed.
    """
    errors = ErrorAccumulator(wider.layout, wider.criteria, wider.task)
    pairs = zip(wider.runs, wider.observe(model, wider.runs), strict=True)
    for count, (run, observed) in enumerate(pairs, start=1):
        errors.add(run, observed)
        if count > step and count % step == 0:
            yield _combined(first, errors.result())
    yield _combined(first, errors.result())


def _combined(first: Comparison, second: Comparison) -> Comparison:
    factor = _error_growth(first, second)

    def on_fresh_data(percent: float) -> float:
        return 100 * (percent / 100) ** factor

    task = first.task
    if second.task is not None:
        task = replace(second.task, low=on_fresh_data(second.task.low), origin="calibration")
    accuracy = first.accuracy
    if accuracy is not None and second.accuracy is not None:
        drop_high = 100 - on_fresh_data(100 - max(second.accuracy.drop_high, 0))
        accuracy = replace(accuracy, drop_high=max(drop_high, accuracy.drop))
    return replace(
        first,
        outputs=[_lowered(output, other) for output, other in zip(first.outputs, second.outputs, strict=True)],
        task=task,
        raw_because="" if task else first.raw_because,
        accuracy=accuracy,
        agreement_low=None if second.agreement_low is None else on_fresh_data(second.agreement_low),
        confirming_samples=second.samples,
    )


def _error_growth(first: Comparison, second: Comparison) -> float:
    """How many times larger the error may be on fresh data than on the second samples."""
    flattery_db = second.sqnr_db - first.sqnr_low_db
    if math.isnan(flattery_db):
        return 1
    return 10 ** (min(max(flattery_db, 0), _MOST_FLATTERY_DB) / 20)


def _lowered(first: OutputError, second: OutputError) -> OutputError:
    """The first error, with the lower of the two bounds for the output and for each part."""
    others = {part.name: part for part in second.parts}
    parts = [_lowered(part, others.get(part.name, part)) for part in first.parts]
    return replace(first, parts=parts, sqnr_low_db=min(first.sqnr_low_db, second.sqnr_low_db))
