"""What a model is judged by, and the masking of padding."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxq.data.batch import Batch
from onnxq.data.samples import Samples
from onnxq.errors import Error
from onnxq.evaluation.gates import Gates
from onnxq.numerics.arrays import Array

Outputs = dict[str, Any]
Metric = Callable[..., float]
"""Given the FP32 model's outputs and the other's, one dict for each run: a score, where higher is better.

It may also take `inputs` and `indices`, each with one entry for each run."""


@dataclass(frozen=True)
class Criteria:
    """What outputs are judged by: the task, labels, the outputs and positions that count, and the user's metric."""

    labels: Array | None = None
    output_mask: str | None = None
    """The input that is 0 at padding."""
    metric: Metric | None = None
    label_files: Sequence[Path] = ()
    """Where the labels and the metric came from. They may lie in a folder of samples, and are no sample."""
    task: str = "raw"
    judged_outputs: Sequence[str] = ()
    state: Sequence[str] = ()
    """The outputs that are known to feed the next step."""
    vocabulary: Mapping[int, str] = field(default_factory=dict)
    """The tokens that the outputs stand for, by their ids, where the samples' settings name them."""
    gates: Gates = field(default_factory=Gates)
    """The limits in force. Some figures get a bound only where one asks for it."""

    def mask_of(self, batch: Batch) -> Array | None:
        return None if self.output_mask is None else batch.feed[self.output_mask]

    def for_samples(self, samples: Samples) -> "Criteria":
        """With the state and the vocabulary that the samples know of."""
        state = (*self.state, *samples.state.values())
        return replace(self, state=state, vocabulary=samples.vocabulary or self.vocabulary)

    def only_mask(self) -> "Criteria":
        """Without the task, the labels, the user's metric and the gates."""
        return Criteria(output_mask=self.output_mask, judged_outputs=self.judged_outputs, state=self.state)

    def require_label_count(self, samples: Samples) -> None:
        """Refuse labels that are not one for each sample. Call it once the data has been read."""
        count = samples.profile.used + samples.profile.left_over
        if self.labels is not None and count and samples.data.max_samples is None and len(self.labels) != count:
            raise Error(f"labels: got {len(self.labels)}, expected {count}, one for each sample")


def unmasked(values: Array, mask: Array | None) -> Array:
    """The positions where the mask is not 0, of values whose leading axes are the mask's. Others stay whole."""
    if mask is None or values.shape[: mask.ndim] != mask.shape:
        return values
    return values[mask != 0]


def at_real_tokens(values: Array, mask: Array | None) -> Array:
    """A layer's output without padding. In attention, heads come before tokens, and scores have tokens twice."""
    if mask is None or values.ndim != 4 or (len(values), values.shape[2]) != mask.shape:
        return unmasked(values, mask)
    is_real = mask != 0
    kept = is_real[:, None, :, None]
    has_key_axis = values.shape[3] == is_real.shape[1]
    if has_key_axis:
        kept = kept & is_real[:, None, None, :]
    return values[np.broadcast_to(kept, values.shape)]
