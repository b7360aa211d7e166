"""Deciding, from the samples, which parts of the remainder FP16 is too narrow or too coarse for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from onnxq.data.samples import FEW
from onnxq.evaluation.evaluator import Evaluator
from onnxq.passes.candidate import Candidate
from onnxq.passes.collect import collect
from onnxq.pipeline.data_split import DataSplit
from onnxq.pipeline.judging import MOST_MEASURED_RUNS, Judges
from onnxq.results.summary import Trial

_SHARE_OF_NOISE = 0.05  # what rounding may add to the quantizers' noise: 0.2 dB
_HARMLESS_NOISE = 1e-6  # 60 dB, which few FP16 models exceed
_PLAIN_FP16_NOISE = 1e-4  # 40 dB. Ordinary networks have 44 to 66 in FP16


@dataclass(frozen=True)
class Remainder:
    """The measurements that decide which nodes stay FP32."""

    magnitudes: Mapping[str, float] = field(default_factory=dict)
    """The largest magnitude of each tensor, over all samples."""
    too_coarse: Sequence[str] = ()
    """The nodes in which FP16's rounding costs too much accuracy."""


def measure_remainder(
    candidate: Candidate, trials: Sequence[Trial], split: DataSplit, judges: Judges | None
) -> Remainder:
    """The ranges and the cost of rounding in the nodes that are not quantized. An FP32 remainder needs neither."""
    if candidate.settings.remainder != "fp16":
        return Remainder()
    magnitudes = _magnitudes(candidate, split)
    if judges is None:
        return Remainder(magnitudes)
    from onnxq.search.half_precision import too_coarse_nodes  # scipy.sparse takes long to import

    evaluator = _evaluator_for_rounding(judges)
    allowed_noise = _allowed_noise(candidate, trials, evaluator)
    return Remainder(magnitudes, too_coarse_nodes(candidate, magnitudes, evaluator, allowed_noise))


def _magnitudes(candidate: Candidate, split: DataSplit) -> dict[str, float]:
    """Each tensor's largest magnitude, over the calibration samples and those set aside."""
    magnitudes = dict(candidate.statistics.magnitudes)
    if magnitudes and split.sets_aside:
        unseen = collect(candidate.model, {}, True, split.set_aside(), split.executor.runtime)
        for name, largest in unseen.magnitudes.items():
            magnitudes[name] = max(largest, magnitudes.get(name, 0))
    return magnitudes


def _evaluator_for_rounding(judges: Judges) -> Evaluator:
    """All the data in a small job, and a few samples in a large one.

    Evaluation samples serve only where there are no others, so that they stay a fair test.
    """
    split = judges.split
    evaluator = split.spread_evaluator(MOST_MEASURED_RUNS) if judges.is_small_job else split.own_data
    if evaluator is None and split.evaluation is not None:
        evaluator = split.spread_evaluator(FEW)
    return evaluator or judges.evaluator.only_sqnr()


def _allowed_noise(candidate: Candidate, trials: Sequence[Trial], evaluator: Evaluator) -> float:
    """The noise that FP16's rounding may add at the outputs, as a share of their signal."""
    if candidate.settings.format == "fp16":
        return _PLAIN_FP16_NOISE
    kept = [trial for trial in trials if trial.kept]
    if kept:
        quantization_noise = 10 ** (-kept[-1].sqnr_db / 10)
    else:
        quantization_noise = float(evaluator.noises(candidate.emit()[0]).sum())
    return max(_SHARE_OF_NOISE * quantization_noise, _HARMLESS_NOISE)
