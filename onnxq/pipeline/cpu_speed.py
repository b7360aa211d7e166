"""Timing a model for the onnxruntime target on this machine's CPU."""

from collections.abc import Callable
from functools import partial
from itertools import islice

from onnxq.data.samples import FEW
from onnxq.errors import BudgetNotMet
from onnxq.graph.ir import Model
from onnxq.pipeline.data_split import DataSplit, timing_batches
from onnxq.results.speed import Speed
from onnxq.runtime.session import Runtime
from onnxq.search.tuning import LEAST_SPEEDUP
from onnxq.speed.stopwatch import Stopwatch

_SECONDS, _SECONDS_AFTER_TUNING = 1.0, 3.0


def stopwatches(split: DataSplit) -> Callable[[Model], Stopwatch]:
    """What makes a stopwatch for a baseline, with a few of the user's samples."""
    assert split.evaluator is not None
    samples = split.sources[0]
    batches = timing_batches(samples) if samples.can_repeat else list(islice(split.evaluator.batches(), FEW))
    return partial(Stopwatch, batches=batches, runtime=Runtime(op_libraries=split.executor.runtime.op_libraries))


def measured_speed(model: Model, split: DataSplit, is_tuned: bool, layer_format: str) -> Speed:
    """A finished model's speed beside its source's. A tuned one must be faster."""
    speed = stopwatches(split)(split.source).speed(model, _SECONDS_AFTER_TUNING if is_tuned else _SECONDS)
    if is_tuned and speed.speedup_low <= LEAST_SPEEDUP:
        raise BudgetNotMet(
            f"--tune found nothing that is faster in {layer_format.upper()} on this machine. The best runs at "
            f"{speed.speedup:.2f}x FP32's speed, very likely {speed.speedup_low:.2f} to {speed.speedup_high:.2f}. "
            "No model was written: keep the FP32 model, or drop --tune for a smaller file"
        )
    return speed
