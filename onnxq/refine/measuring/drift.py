"""Running FP32 and the quantized model side by side, a section at a time, to see how far their tensors drift apart."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from onnxq.graph.ir import Model
from onnxq.graph.patches import chosen_rows
from onnxq.numerics.arrays import Array
from onnxq.refine.measuring.relevance import Relevance
from onnxq.refine.measuring.rows import rounded_at_random, row_weights
from onnxq.runtime.crossing import CrossingTensors
from onnxq.runtime.executor import CalibrationData

_ROWS = 8192  # about the most that are taken of a tensor, which bounds the memory


@dataclass(frozen=True)
class DriftedRows:
    """A sample of a tensor's rows in the quantized model."""

    rows: Array
    drift: Array
    """FP32's rows less these. The few huge ones, as at a decoder's first token, are shortened, or only they count."""
    positions: list[tuple[int, ...]]
    """For each batch, the shape that its rows were drawn from. Equal shapes give the same positions."""


class SideBySide:
    """The calibration samples, as far as they have come through both models."""

    def __init__(self, data: CalibrationData, relevance: Relevance) -> None:
        self._exact = CrossingTensors(data.batches())
        self._quantized = self._exact.copy()
        self._runtime = data.executor.runtime
        self._relevance = relevance
        self._mask = [relevance.mask] if relevance.mask else []
        self._rows_per_run = _ROWS / data.batch_count()

    def advance(self, exact: Model, quantized: Model, read_later: Collection[str]) -> None:
        """Run the next section of each model."""
        kept = {*read_later, *self._mask}
        self._exact.advance(exact, self._runtime, kept)
        self._quantized.advance(quantized, self._runtime, kept)

    def rows(self, name: str, channels: int) -> DriftedRows | None:
        """Of a tensor that the next section reads. None if the two models' values cannot be paired."""
        wanted = [name, *self._mask]
        rows = []
        drifts = []
        positions = []
        for exact, batch in zip(self._exact.batches(wanted), self._quantized.batches(wanted), strict=True):
            # The shapes differ where a choice, such as that of an expert's tokens, went another way.
            if batch.feed[name].shape != exact.feed[name].shape or batch.feed[name].shape[-1:] != (channels,):
                return None
            values = self._relevance.select(name, batch.feed[name], batch)
            exact_values = self._relevance.select(name, exact.feed[name], batch)
            random = np.random.default_rng(batch.position)
            count = rounded_at_random(self._rows_per_run * batch.run_count, random)
            chosen = chosen_rows(values.size // channels, count, random)
            rows.append(values.reshape(-1, channels)[chosen])
            drifts.append(exact_values.reshape(-1, channels)[chosen] - rows[-1])
            positions.append(values.shape[:-1])
        drift = np.concatenate(drifts)
        if len(drift) < 2 or not np.isfinite(drift).all():
            return None
        drift *= row_weights(drift)[:, None]
        return DriftedRows(np.concatenate(rows), drift, positions)
