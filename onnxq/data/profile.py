"""What the data's inputs look like: their shapes, their ranges, and the values of those that may set a shape."""

import operator
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import combinations_with_replacement, islice

import numpy as np

from onnxq.data.batch import Batch
from onnxq.numerics.arrays import Array

Ends = dict[str, tuple[list[int], list[int]]]
"""For each input, the least and the greatest of some integers: its axes' lengths, or its values."""
RunShapes = tuple[tuple[str, tuple[int, ...]], ...]
_LARGEST_RANK = 8
_MOST_RUN_SHAPES = 256


@dataclass
class DataProfile:
    """How many samples the data has, and the input shapes in it."""

    used: int = 0
    """In the whole data, once that has been read to its end."""
    left_over: int = 0
    """Samples at the end that do not fill the model's fixed batch."""
    lengths: Ends = field(default_factory=dict)
    """Seen along each axis of each input."""
    integers: Ends = field(default_factory=dict)
    """The values of each small integer input. TensorRT needs them where one sets a shape."""
    run_shapes: dict[RunShapes, None] = field(default_factory=dict)
    """The first few different sets of shapes that one run had."""
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The least and the greatest value of each input."""
    checksums: set[int] = field(default_factory=set)
    """Of the first two samples that differ."""

    @staticmethod
    def between(shapes: Ends, integers: Ends | None = None) -> "DataProfile":
        """The profile whose `shapes` an earlier run recorded."""
        runs = (tuple((name, tuple(ends[end])) for name, ends in sorted(shapes.items())) for end in (0, 1))
        return DataProfile(lengths=dict(shapes), integers=dict(integers or {}), run_shapes=dict.fromkeys(runs))

    @property
    def shapes(self) -> Ends:
        """The least and the greatest shapes, each a set that one run could have.

        No run need have had them. A decoder's prompts have the most tokens and its steps the longest past, and its
        mask must then be as long as the two together.
        """
        axes = [(name, axis) for name, (least, _) in self.lengths.items() for axis in range(len(least))]
        whole = [run for run in map(dict, self.run_shapes) if all(len(run.get(x, ())) > axis for x, axis in axes)]
        runs = np.array([[run[name][axis] for name, axis in axes] for run in whole], np.int64)
        ends = np.array([[self.lengths[name][end][axis] for name, axis in axes] for end in (0, 1)], np.int64)
        if len(whole) < 2 or all((runs == end).all(1).any() for end in ends):
            return self.lengths
        least, most = (iter(end) for end in _fitted(runs, ends).tolist())
        return {k: (list(islice(least, len(x))), list(islice(most, len(x)))) for k, (x, _) in self.lengths.items()}

    def note(self, batch: Batch) -> None:
        arrays = {name: values for name, values in batch.feed.items() if isinstance(values, np.ndarray)}
        small = {k: x for k, x in arrays.items() if x.dtype.kind == "i" and x.size <= _LARGEST_RANK}
        seen = DataProfile.between(
            {name: (list(values.shape),) * 2 for name, values in arrays.items()},
            {name: (values.reshape(-1).tolist(),) * 2 for name, values in small.items()},
        )
        numbers = {name: x for name, x in arrays.items() if x.dtype.kind in "biuf" and x.size}
        seen.ranges = {name: (float(values.min()), float(values.max())) for name, values in numbers.items()}
        self.merge(seen)
        for row in range(batch.count if len(self.checksums) < 2 else 0):
            sample = (x[row] if x.shape[:1] == (batch.count,) else x for x in numbers.values())
            self.checksums.add(zlib.crc32(b"".join(values.tobytes() for values in sample)))

    def merge(self, other: "DataProfile") -> None:
        self.used, self.left_over = max(self.used, other.used), max(self.left_over, other.left_over)
        self.lengths, self.integers = _widened(self.lengths, other.lengths), _widened(self.integers, other.integers)
        if len(self.run_shapes) < _MOST_RUN_SHAPES:
            self.run_shapes |= other.run_shapes
        for name, ends in other.ranges.items():
            both = (*ends, *self.ranges.get(name, ()))
            self.ranges[name] = min(both), max(both)
        self.checksums |= other.checksums


def _widened(known: Ends, new: Mapping[str, tuple[list[int], list[int]]]) -> Ends:
    result = dict(known)
    for name, (least, most) in new.items():
        before = known.get(name, (least, most))
        result[name] = list(map(min, before[0], least)), list(map(max, before[1], most))
    return result


def _fitted(runs: Array, ends: Array) -> Array:
    """The ends, where each axis that is the sum or the product of two others in every run is that at the ends too."""
    columns, firsts, kinds = np.unique(runs, axis=1, return_index=True, return_inverse=True)
    varying, fitted = np.flatnonzero(np.ptp(columns, axis=0)), ends.copy()
    for first, second in combinations_with_replacement(varying, 2):
        for combine in (operator.add, operator.mul):
            combined = combine(columns[:, first], columns[:, second])
            for kind in varying[(columns[:, varying] == combined[:, None]).all(0)]:
                if kind not in (first, second):
                    fitted[:, kinds.reshape(-1) == kind] = combine(ends[:, firsts[[first]]], ends[:, firsts[[second]]])
    return fitted
