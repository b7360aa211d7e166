"""The running error of one output, and of its parts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxq.evaluation.criteria import unmasked
from onnxq.numerics.arrays import Array
from onnxq.numerics.hits import Hits, flip_factors
from onnxq.numerics.signal import SignalAndNoise
from onnxq.numerics.sqnr_bound import StressErrors, sqnr_lower_bound
from onnxq.results.comparison import OutputError


@dataclass
class TensorSums:
    """The running error of one tensor or part, with each sample's share of it."""

    name: str
    parts: list["TensorSums"] = field(default_factory=list)
    counts: bool = True
    """Whether gates, searches and the verdict go by it."""
    bounds_agreement: bool = False
    """Whether near misses are counted too, which takes time."""
    error: SignalAndNoise = field(default_factory=SignalAndNoise)
    agreement: Hits = field(default_factory=Hits)
    is_float: bool = True
    mismatches: int = 0
    """The runs in which the two models gave different shapes."""
    stress: StressErrors | None = None

    @staticmethod
    def of_one_run(want: Array, got: Array) -> "TensorSums":
        """The sums of one run alone, taken as one sample."""
        sums = TensorSums("")
        sums.add(want, got, owners=None, mask=None, samples=[...], continues=False)
        return sums

    @property
    def is_seen(self) -> bool:
        return len(self.error.noises) > 0

    @property
    def with_parts(self) -> list["TensorSums"]:
        return [self, *self.parts]

    @property
    def disagreements(self) -> int:
        """How many values differ, or for a float tensor, how many top classes."""
        return self.agreement.tries - self.agreement.hits

    def add(
        self,
        want: Array,
        got: Array,
        *,
        owners: Array | None,
        mask: Array | None,
        samples: Sequence[Any],
        continues: bool,
    ) -> None:
        """Take in one run.

        `owners` has the part of each element, and `samples` the index of each sample. `continues` is true for a later
        step of the last sample.
        """
        self.is_float = want.dtype.kind == "f"
        has_classes = _has_class_axis(want, mask)
        fits = want.shape == got.shape
        if not fits:  # none of it is right, as if it were all zeros
            self.mismatches += 1
            misses = 1 if has_classes or not self.is_float else 0
            self.agreement.add(np.zeros(misses, bool), continues)
            got = np.zeros_like(want)
        if want.dtype.kind not in "biuf":  # strings count as 1 where they are equal, and 0 where they are not
            got = want == got
            want = np.ones(want.shape)
        if mask is not None and want.shape[: mask.ndim] != mask.shape:
            mask = None
        for rows in samples:
            own_mask = None if mask is None else mask[rows]
            wanted = unmasked(want[rows], own_mask)
            given = unmasked(got[rows], own_mask)
            self.error.add(wanted, given, continues)
            if fits and not self.is_float:
                self.agreement.add(wanted == given, continues)
            elif fits and has_classes:
                self._add_top_classes(wanted, given, continues)
            if owners is not None and self.is_float:
                own_owners = unmasked(owners[rows], own_mask)
                self._add_parts(wanted, given, own_owners, has_classes=fits and has_classes, continues=continues)

    def set_stress(self, tail_exponent: float, peak: "TensorSums", blends: "TensorSums") -> None:
        """Take in the same tensor's sums over the made-up samples."""
        for own, at_peak, blended in zip(self.with_parts, peak.with_parts, blends.with_parts, strict=True):
            values_per_sample = own.error.sums.count / max(len(own.error.noises), 1)
            sums = blended.error.sums
            blend_noise = values_per_sample * sums.noise / sums.count if sums.count else None
            peak_noise = at_peak.error.sums.noise / max(len(at_peak.error.noises), 1)
            own.stress = StressErrors(tail_exponent, blend_noise, peak_noise)

    def result(self) -> OutputError:
        sqnr_db = self.error.sqnr_db
        return OutputError(
            name=self.name,
            sqnr_db=sqnr_db,
            cosine=self.error.sums.cosine,
            max_abs_error=self.error.sums.largest,
            agreement=self.agreement.percent,
            parts=[part.result() for part in self.parts if part.error.sums.count],
            is_float=self.is_float,
            shape_mismatches=self.mismatches,
            sqnr_low_db=min(sqnr_lower_bound(self.error.noises, self.error.signals, self.stress), sqnr_db),
            counts=self.counts,
        )

    def _add_top_classes(self, want: Array, got: Array, continues: bool) -> None:
        factors = flip_factors(want, got) if self.bounds_agreement else None
        self.agreement.add(want.argmax(-1) == got.argmax(-1), continues, factors)

    def _add_parts(self, want: Array, got: Array, owners: Array, *, has_classes: bool, continues: bool) -> None:
        for index, part in enumerate(self.parts):
            inside = owners == index
            shape = _block_shape(inside)
            part.error.add(want[inside].reshape(shape), got[inside].reshape(shape), continues)
            if not has_classes:
                continue
            rows = inside.sum(-1) > 1  # those in which the part has a top class of its own
            if rows.any():
                wanted = np.where(inside, want, -np.inf)[rows]
                given = np.where(inside, got, -np.inf)[rows]
                part._add_top_classes(wanted, given, continues)


def _has_class_axis(values: Array, mask: Array | None) -> bool:
    """Whether the last axis could hold the scores of classes. It cannot if it is the mask's axis of tokens."""
    if values.ndim == 0 or values.shape[-1] <= 1:
        return False
    return mask is None or (values.ndim > 1 and values.shape != mask.shape)


def _block_shape(inside: Array) -> list[int]:
    """A part's shape. It keeps its axes where it fills a block, so that each channel has a mean of its own."""
    shape = []
    for axis in range(inside.ndim):
        other_axes = tuple(other for other in range(inside.ndim) if other != axis)
        shape.append(int(np.count_nonzero(inside.any(other_axes))))
    return shape if np.count_nonzero(inside) == math.prod(shape) else [-1]
