"""Telling along which inputs the samples of a raw feed run, and how many of them one run takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from onnxq.data.fitting import InputValues
from onnxq.errors import Error
from onnxq.graph.shapes import shape_text

RowTest = Callable[[dict[str, Any], Sequence[str]], bool]
"""Given a feed and those of its inputs that have a row or two: does the model treat rows as separate samples?"""


@dataclass
class SampleLayout:
    """How raw feeds divide into samples for one model."""

    rows_are_samples: RowTest | bool
    """Whether axis 0 indexes samples. A callable until it is first needed."""
    fixed_batch: int = 1
    joins: bool = False
    """Whether samples will be joined into batches, which needs the same evidence as cutting them apart."""

    def cuts(
        self, columns: list[InputValues], is_stack: bool, first: int
    ) -> tuple[dict[str, tuple[InputValues, int]], int]:
        """The inputs that are cut along axis 0, each with the rows that one run takes, and the number of runs."""
        stacked = [column for column in columns if column.extra_axes > 0 and column.rows != 1]
        rowed = [column for column in columns if column.extra_axes <= 0 and (column.values.shape or column.extra_axes)]
        free = [column for column in rowed if column.tensor.dim(0) is None]
        misfits = [column for column in rowed if column.tensor.dim(0) not in (None, column.rows)]
        runs = {column.rows for column in stacked} | {column.rows / (column.tensor.dim(0) or 1) for column in misfits}
        if not runs:
            lengths = {column.rows for column in free}
            if not free:  # every input has its fixed shape already
                sizes = {column.rows for column in rowed}
                if len(sizes) != 1 or sizes == {1} or all(column.tensor.rank == 1 for column in rowed):
                    return {}, 1
                self.fixed_batch = rowed[0].rows
                return {column.tensor.name: (column, 1) for column in rowed}, self.fixed_batch
            if len(lengths) > 1 and (is_stack or _share_axis_name(free)):
                raise _uneven(free)
            if len(lengths) > 1 or not self._is_batch(free, columns, is_stack, first):
                return {}, 1
            return {column.tensor.name: (column, 1) for column in free}, free[0].rows

        by_row = misfits + [column for column in free if any(column.rows == x.rows for x in misfits + stacked)]
        sizes = {column.tensor.dim(0) or 1 for column in misfits}
        if not stacked and len(sizes) == 1 and len(runs) == 1:
            self.fixed_batch = sizes.pop()
            return {column.tensor.name: (column, 1) for column in by_row}, misfits[0].rows
        count = runs.pop()
        if runs or count % 1:
            raise _uneven(stacked + misfits)
        cut = [*stacked, *by_row]
        return {column.tensor.name: (column, column.rows // max(int(count), 1)) for column in cut}, int(count)

    def _is_batch(self, free: list[InputValues], columns: list[InputValues], is_stack: bool, first: int) -> bool:
        """Whether axis 0 runs over samples.

        Axis 0 of one feed may be time, or be tied to a state's other axis. Only running the model can tell.
        """
        rows = free[0].rows
        if rows == 0:  # no samples, unless it is an empty cache beside the first step
            return is_stack or not any(x.values.shape and all(x.values.shape) for x in columns)
        if (rows > 1 or self.joins) and _has_rows_on_another_axis(free, columns, is_stack):
            return False
        if is_stack or (rows == 1 and not self.joins):
            return True
        if not isinstance(self.rows_are_samples, bool):
            names = [column.tensor.name for column in free]
            feed = {x.tensor.name: x.take(slice(2) if x.tensor.name in names else None, first) for x in columns}
            self.rows_are_samples = self.rows_are_samples(feed, names)
        return self.rows_are_samples


def _has_rows_on_another_axis(free: list[InputValues], columns: list[InputValues], is_stack: bool) -> bool:
    """Whether a state such as [2, batch, past, 32] may hold a part for each row, which no cut of axis 0 would follow.

    This goes by each feed's shapes. A run cannot show it while the state is empty, or has one row and is broadcast.
    """
    cut = {column.tensor.name for column in free}
    batch_names = {_axis_name(column, 0) for column in free} - {None}
    inner_names = {_axis_name(x, axis) for x in free for axis in range(1, x.tensor.rank or 0)} - {None}
    for column in columns:
        shape = (1, *column.values.shape) if column.extra_axes < 0 else column.values.shape[column.extra_axes :]
        is_cut = column.tensor.name in cut
        if is_cut and _share_axis_name(free):
            continue
        if not is_cut and not is_stack and 0 in shape:
            return True
        for axis in range(1, len(shape)):
            if shape[axis] != free[0].rows or column.tensor.dim(axis) is not None:
                continue
            name = _axis_name(column, axis)
            if name in batch_names and name != _axis_name(column, 0):
                return True
            # Names may be missing or made up by the exporter. Then an equal length is reason enough.
            if not is_stack and shape[axis] > 1 and (0 in shape if is_cut else name not in inner_names):
                return True
    return False


def _axis_name(column: InputValues, axis: int) -> str | None:
    """Paddle names every dynamic axis "?", which says nothing."""
    name = column.tensor.shape[axis] if column.tensor.shape else None
    return name if isinstance(name, str) and name != "?" else None


def _share_axis_name(columns: list[InputValues]) -> bool:
    names = {_axis_name(column, 0) for column in columns}
    return len(names) == 1 and None not in names


def _uneven(columns: list[InputValues]) -> Error:
    got = ", ".join(f"{shape_text(column.values.shape)} for {column.tensor.name!r}" for column in columns)
    wanted = ", ".join(shape_text(column.tensor.shape) for column in columns)
    return Error(f"{columns[0].origin}: got {got}, expected the same number of samples along axis 0 of each: {wanted}")
