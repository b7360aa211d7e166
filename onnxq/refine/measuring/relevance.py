"""Which positions of a tensor reach the outputs. The others should not decide its range."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from onnxq.data.batch import Batch
from onnxq.numerics.arrays import Array


@dataclass(frozen=True)
class Relevance:
    """The positions that reach the outputs: not padding, and not the tokens that nothing reads."""

    mask: str | None = None
    """An input that is 0 at padding."""
    tokens: Mapping[str, int] = field(default_factory=dict)
    """Tensors of which only one index along axis 1 is ever read, as a classifier reads its first token."""

    def __bool__(self) -> bool:
        return bool(self.mask or self.tokens)

    def select(self, name: str, values: Array, batch: Batch) -> Array:
        """A tensor's values at the positions that count, or all its values if those cannot be told."""
        if name in self.tokens and values.ndim == 3:
            return values[:, self.tokens[name]]
        mask = batch.feed[self.mask] if self.mask else None
        if mask is None or mask.ndim != 2 or not mask.any():
            return values
        # A square tensor may be attention's scores, or have its tokens on the other axis.
        if values.ndim == 3 and values.shape[:2] == mask.shape and values.shape[1] != values.shape[2]:
            return values[mask != 0]
        if values.ndim == 2 and mask.size > 1 and len(values) == mask.size:
            return values[mask.reshape(-1) != 0]
        return values
