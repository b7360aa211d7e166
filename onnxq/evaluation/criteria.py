"""What a model is judged by beside its raw error, and the limits that it must keep."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxq.data.batch import Batch
from onnxq.data.samples import Samples
from onnxq.errors import Error
from onnxq.numerics.arrays import Array
from onnxq.results.comparison import Comparison

Outputs = dict[str, Any]
Metric = Callable[[list[Outputs], list[Outputs]], float]
"""Given the FP32 model's outputs and the other's, one dict for each run: a score, where higher is better."""


@dataclass(frozen=True)
class Criteria:
    """What outputs are judged by: labels, a mask of the positions that count, and the user's metric."""

    labels: Array | None = None
    output_mask: str | None = None
    metric: Metric | None = None
    label_files: Sequence[Path] = ()
    """Where the labels came from. They may lie in a folder of samples, and are no sample."""

    def mask_of(self, batch: Batch) -> Array | None:
        return None if self.output_mask is None else batch.feed[self.output_mask]

    def only_mask(self) -> "Criteria":
        """Without the labels and the user's metric."""
        return Criteria(output_mask=self.output_mask)

    def require_label_count(self, samples: Samples) -> None:
        """Refuse labels that are not one for each sample. Call it once the data has been read."""
        count = samples.profile.used + samples.profile.left_over
        if self.labels is not None and count and samples.data.max_samples is None and len(self.labels) != count:
            raise Error(f"labels: got {len(self.labels)}, expected {count}, one for each sample")


def unmasked(values: Array, mask: Array | None) -> Array:
    """The positions where the mask is not 0, of values whose leading axes are the mask's. Others stay whole."""
    return values[mask != 0] if mask is not None and values.shape[: mask.ndim] == mask.shape else values


def at_real_tokens(values: Array, mask: Array | None) -> Array:
    """A layer's output without padding. In attention, heads come before tokens, and scores have tokens twice."""
    if mask is None or values.ndim != 4 or (len(values), values.shape[2]) != mask.shape:
        return unmasked(values, mask)
    real = mask != 0
    keys = real[:, None, None, :] if values.shape[3] == real.shape[1] else True
    return values[np.broadcast_to(real[:, None, :, None] & keys, values.shape)]


@dataclass(frozen=True)
class Gates:
    """Limits on a comparison: gates for `compare`, and a budget for `quantize`."""

    min_sqnr: float | None = None
    min_agreement: float | None = None
    max_drop: float | None = None
    min_metric: float | None = None

    def __post_init__(self) -> None:
        for name, limit in asdict(self).items():
            if limit is not None and not (isinstance(limit, int | float) and math.isfinite(limit)):
                raise Error(f"{name}: got {limit!r}, expected a finite number")
        if self.min_agreement is not None and not 0 <= self.min_agreement <= 100:
            raise Error(f"min_agreement: got {self.min_agreement}, expected a percentage from 0 to 100")

    def __bool__(self) -> bool:
        return any(limit is not None for limit in asdict(self).values())

    def require_inputs(self, has_labels: bool, has_metric: bool) -> None:
        if self.max_drop is not None and not has_labels:
            raise Error("--max-drop is about top-1 accuracy, which needs labels. Give --labels")
        if self.min_metric is not None and not has_metric:
            raise Error("min_metric needs a function to measure with. Give metric=")

    def failures(self, result: Comparison) -> list[str]:
        found = []
        if self.min_sqnr is not None and not result.sqnr_db >= self.min_sqnr:
            found.append(f"SQNR of {result.worst.name!r} is {result.sqnr_db:.2f} dB, under {self.min_sqnr:g}")
        if self.min_agreement is not None:
            if result.agreement is None:
                raise Error(
                    "--min-agreement needs an output whose last axis is over 1, and there is none. Use --min-sqnr"
                )
            if result.agreement < self.min_agreement:
                found.append(f"agreement is {result.agreement:.2f}%, under {self.min_agreement:g}")
        if self.max_drop is not None and result.accuracy is not None and result.accuracy.drop > self.max_drop:
            found.append(f"top-1 drops by {result.accuracy.drop:.2f} points, over {self.max_drop:g}")
        if self.min_metric is not None and result.metric is not None and not result.metric >= self.min_metric:
            found.append(f"the metric is {result.metric:.6g}, under {self.min_metric:g}")
        return found
