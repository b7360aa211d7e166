"""What the data's inputs look like: their shapes, their ranges, and the values of those that may set a shape."""

import operator
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import combinations_with_replacement

import numpy as np

from onnxq.data.batch import Batch
from onnxq.data.dims import AxisRanges, Ends, with_ranges
from onnxq.numerics.arrays import Array

RunShapes = tuple[tuple[str, tuple[int, ...]], ...]
"""The name and the shape of each input in one run."""
_LARGEST_RANK = 8  # an input that sets a shape has no more values than this
_MOST_RUN_SHAPES = 256


@dataclass
class DataProfile:
    """How many samples the data has, and the input shapes in it."""

    used: int = 0
    """The number of samples in the whole data, once that has been read to its end."""
    left_over: int = 0
    """Samples at the end that do not fill the model's fixed batch."""
    lengths: Ends = field(default_factory=dict)
    """The least and the greatest length along each axis of each input."""
    integers: Ends = field(default_factory=dict)
    """The values of each small integer input. TensorRT needs them where one sets a shape."""
    run_shapes: dict[RunShapes, None] = field(default_factory=dict)
    """The first few different sets of shapes that one run had."""
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The least and the greatest value of each input."""
    checksums: set[int] = field(default_factory=set)
    """Of the first samples, until two differ. Only one means that all samples are alike."""
    declared: AxisRanges = field(default_factory=dict)
    """The ranges that `--dim` gives. In `shapes`, they replace those of the data."""

    @staticmethod
    def between(shapes: Ends, integers: Ends | None = None) -> "DataProfile":
        """The profile whose `shapes` an earlier run recorded."""
        least = tuple((name, tuple(shape)) for name, (shape, _) in sorted(shapes.items()))
        most = tuple((name, tuple(shape)) for name, (_, shape) in sorted(shapes.items()))
        return DataProfile(lengths=dict(shapes), integers=dict(integers or {}), run_shapes=dict.fromkeys([least, most]))

    @property
    def shapes(self) -> Ends:
        """The range of shapes that a model is for."""
        return with_ranges(self._seen_shapes(), self.declared)

    def _seen_shapes(self) -> Ends:
        """The least and the greatest shapes, each a set that one run could have.

        No run need have had them. A decoder's prompts have the most tokens and its steps the longest past, and its
        mask must then be as long as the two together.
        """
        runs = self._lengths_by_run()
        least = [length for shape, _ in self.lengths.values() for length in shape]
        most = [length for _, shape in self.lengths.values() for length in shape]
        if len(runs) < 2 or (least in runs and most in runs):
            return self.lengths
        least, most = _consistent_ends(np.array(runs, np.int64), np.array([least, most], np.int64)).tolist()
        shapes = {}
        start = 0
        for name, (shape, _) in self.lengths.items():
            end = start + len(shape)
            shapes[name] = (least[start:end], most[start:end])
            start = end
        return shapes

    def note(self, batch: Batch) -> None:
        """Take in one batch."""
        arrays = {name: values for name, values in batch.feed.items() if isinstance(values, np.ndarray)}
        numbers = {name: values for name, values in arrays.items() if values.dtype.kind in "biuf" and values.size}
        shapes = {}
        integers = {}
        for name, values in arrays.items():
            shapes[name] = (list(values.shape), list(values.shape))
            if values.dtype.kind == "i" and values.size <= _LARGEST_RANK:
                flat = values.reshape(-1).tolist()
                integers[name] = (flat, flat)
        seen = DataProfile.between(shapes, integers)
        seen.ranges = {name: (float(values.min()), float(values.max())) for name, values in numbers.items()}
        self.merge(seen)
        if len(self.checksums) < 2:
            self.checksums.update(_checksum(numbers.values(), row, batch.count) for row in range(batch.count))

    def merge(self, other: "DataProfile") -> None:
        """Take in the profile of another share of the same data."""
        self.used = max(self.used, other.used)
        self.left_over = max(self.left_over, other.left_over)
        self.lengths = _widened(self.lengths, other.lengths)
        self.integers = _widened(self.integers, other.integers)
        if len(self.run_shapes) < _MOST_RUN_SHAPES:
            self.run_shapes |= other.run_shapes
        for name, ends in other.ranges.items():
            both = (*ends, *self.ranges.get(name, ()))
            self.ranges[name] = (min(both), max(both))
        self.checksums |= other.checksums

    def _lengths_by_run(self) -> list[list[int]]:
        """For each recorded run that has them all, the lengths of all the inputs' axes in one list."""
        axes = [(name, axis) for name, (least, _) in self.lengths.items() for axis in range(len(least))]
        runs = []
        for run_shapes in self.run_shapes:
            shapes = dict(run_shapes)
            if all(axis < len(shapes.get(name, ())) for name, axis in axes):
                runs.append([shapes[name][axis] for name, axis in axes])
        return runs


def _checksum(inputs: Iterable[Array], row: int, row_count: int) -> int:
    """The checksum of one sample of a batch. An input with no row for each sample counts whole."""
    content = []
    for values in inputs:
        has_rows = values.ndim > 0 and len(values) == row_count
        own = values[row] if has_rows else values
        content.append(own.tobytes())
    return zlib.crc32(b"".join(content))


def _widened(known: Ends, new: Mapping[str, tuple[list[int], list[int]]]) -> Ends:
    result = dict(known)
    for name, (least, most) in new.items():
        known_least, known_most = known.get(name, (least, most))
        result[name] = (list(map(min, known_least, least)), list(map(max, known_most, most)))
    return result


def _consistent_ends(runs: Array, ends: Array) -> Array:
    """The ends, changed so that an axis that is the sum or the product of two others in every run is so there too.

    Both arrays have a column for each axis. `runs` has a row for each run, and `ends` the least and the greatest.
    """
    # Axes that are equal in every run form one group.
    lengths, first_axis, group_of_axis = np.unique(runs, axis=1, return_index=True, return_inverse=True)
    group_of_axis = group_of_axis.reshape(-1)
    group_ends = ends[:, first_axis]
    varying = np.flatnonzero(np.ptp(lengths, axis=0))
    consistent = ends.copy()
    for first, second in combinations_with_replacement(varying, 2):
        for combine in (operator.add, operator.mul):
            combined = combine(lengths[:, first], lengths[:, second])
            always_equal = (lengths[:, varying] == combined[:, None]).all(axis=0)
            for group in varying[always_equal]:
                if group not in (first, second):
                    combined_ends = combine(group_ends[:, first], group_ends[:, second])
                    consistent[:, group_of_axis == group] = combined_ends[:, None]
    return consistent
