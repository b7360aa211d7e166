"""Deciding, from all the samples, which parts of the remainder FP16 is too narrow or too coarse for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from onnxq.passes.candidate import Candidate
from onnxq.passes.collect import collect
from onnxq.pipeline.data_split import DataSplit
from onnxq.results.summary import Trial

_SHARE_OF_NOISE = 0.05  # what rounding may add to the quantizers' noise: 0.2 dB
_HARMLESS_NOISE = 1e-6  # 60 dB, which few FP16 models exceed
_PLAIN_FP16_NOISE = 1e-4  # 40 dB. Ordinary networks have 44 to 66 in FP16
MOST_MEASURED_RUNS = 1024


@dataclass(frozen=True)
class Remainder:
    """What the conversion to FP16 goes by."""

    magnitudes: Mapping[str, float] = field(default_factory=dict)
    """Each tensor's largest."""
    too_coarse: Sequence[str] = ()
    """The nodes whose rounding measured too costly."""


def measure_remainder(candidate: Candidate, trials: Sequence[Trial], split: DataSplit, is_small: bool) -> Remainder:
    """Ranges are of every sample. So is rounding if the job `is_small`, and otherwise it is of those that judge."""
    if candidate.settings.remainder != "fp16":
        return Remainder()
    from onnxq.search.half_precision import too_coarse_nodes  # scipy.sparse takes long to import

    magnitudes = dict(candidate.statistics.magnitudes)
    if magnitudes and split.calibration is not None and split.sets_aside:
        unseen = collect(candidate.model, {}, True, split.set_aside(), split.executor.runtime)
        for name, largest in unseen.magnitudes.items():
            magnitudes[name] = max(largest, magnitudes.get(name, 0))
    evaluator = split.for_rounding(MOST_MEASURED_RUNS if is_small else None)
    if evaluator is None:
        return Remainder(magnitudes)
    if candidate.settings.format == "fp16":
        allowed = _PLAIN_FP16_NOISE
    else:
        kept = [trial.sqnr_db for trial in trials if trial.kept]
        noise = 10 ** (-kept[-1] / 10) if kept else float(evaluator.noises(candidate.emit()[0]).sum())
        allowed = max(_SHARE_OF_NOISE * noise, _HARMLESS_NOISE)
    return Remainder(magnitudes, too_coarse_nodes(candidate, magnitudes, evaluator, allowed))
