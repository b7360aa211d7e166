"""Narrowing the bounds from a few samples with more of the data, which has also calibrated.

A model is more accurate on the samples that calibrated it, and misses grow in step with the error. So the misses that
their bounds allow are multiplied by how much larger the error may be on fresh data, as the first samples bound it.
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
    return _combined(first, wider.accumulate(wider.observe(model, wider.runs)).result())


def growing_opinions(first: Comparison, model: Model, wider: Evaluator, step: int) -> Iterator[Comparison]:
    """The same on `step` more of `wider`'s runs each time, from twice that many. No run is made before it is needed."""
    errors = ErrorAccumulator(wider.layout, wider.criteria, wider.task)
    for count, (run, observed) in enumerate(zip(wider.runs, wider.observe(model, wider.runs), strict=True), 1):
        errors.add(run, observed)
        if count > step and not count % step:
            yield _combined(first, errors.result())
    yield _combined(first, errors.result())


def _combined(first: Comparison, second: Comparison) -> Comparison:
    flattery_db = second.sqnr_db - first.sqnr_low_db
    factor = 1 if math.isnan(flattery_db) else 10 ** (min(max(flattery_db, 0), _MOST_FLATTERY_DB) / 20)

    def on_fresh_data(percent: float) -> float:
        return 100 * (percent / 100) ** factor

    task, accuracy = first.task, first.accuracy
    if second.task is not None:
        task = replace(second.task, low=on_fresh_data(second.task.low), origin="calibration")
    if accuracy is not None and second.accuracy is not None:
        drop_high = 100 - on_fresh_data(100 - max(second.accuracy.drop_high, 0))
        accuracy = replace(accuracy, drop_high=max(drop_high, accuracy.drop))
    return replace(
        first,
        outputs=[_lowered(*pair) for pair in zip(first.outputs, second.outputs, strict=True)],
        task=task,
        raw_because="" if task else first.raw_because,
        accuracy=accuracy,
        agreement_low=None if second.agreement_low is None else on_fresh_data(second.agreement_low),
        confirming_samples=second.samples,
    )


def _lowered(first: OutputError, second: OutputError) -> OutputError:
    others = {part.name: part for part in second.parts}
    parts = [_lowered(part, others.get(part.name, part)) for part in first.parts]
    return replace(first, parts=parts, sqnr_low_db=min(first.sqnr_low_db, second.sqnr_low_db))
