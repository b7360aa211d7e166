"""Dividing a raw feed into samples: which of its inputs are cut along axis 0, and how many rows go together."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from onnxq.data.fitting import InputValues, axis_name
from onnxq.errors import Error
from onnxq.graph.shapes import shape_text

RowTest = Callable[[dict[str, Any], Sequence[str]], bool]
"""Given a feed and those of its inputs that have a row or two: does the model treat rows as separate samples?"""


@dataclass(frozen=True)
class InputCut:
    """An input that is cut along axis 0."""

    column: InputValues
    rows: int
    """How many of its rows go into each piece."""


@dataclass(frozen=True)
class Division:
    """How one raw feed is cut into pieces. An input with no cut goes whole into every piece."""

    cuts: Sequence[InputCut]
    pieces: int

    def rows_of(self, piece: int) -> dict[str, slice]:
        """The rows that a piece takes of each input that is cut."""
        return {cut.column.name: slice(piece * cut.rows, (piece + 1) * cut.rows) for cut in self.cuts}


_WHOLE = Division(cuts=(), pieces=1)


@dataclass
class SampleLayout:
    """How raw feeds divide into samples for one model. It learns from the feeds that it divides."""

    rows_are_samples: RowTest | bool
    """Whether axis 0 indexes samples. It is a test until first needed, and then that test's answer."""
    fixed_batch: int = 1
    """How many rows the model takes at once."""
    joins: bool = False
    """Whether samples will be joined into batches, which needs the same evidence as cutting them apart."""

    def divide(self, columns: list[InputValues], *, is_stack: bool, first_sample: int) -> Division:
        """Divide one raw feed. `is_stack` says that it is the whole data set, with the samples along axis 0."""
        # Each row of these is a whole input.
        stacked = [column for column in columns if column.extra_axes > 0 and column.rows != 1]
        # The rows of these lie along the input's own axis 0. That may be dynamic, or fixed at some length.
        plain = [column for column in columns if column.extra_axes <= 0 and not _is_scalar(column)]
        dynamic = [column for column in plain if column.tensor.dim(0) is None]
        misfits = [column for column in plain if column.tensor.dim(0) not in (None, column.rows)]
        if stacked or misfits:
            return self._divide_to_fit(stacked, misfits, dynamic)
        if dynamic:
            return self._divide_dynamic(dynamic, columns, is_stack, first_sample)
        return self._divide_fixed(plain)

    def _divide_fixed(self, plain: list[InputValues]) -> Division:
        """Every input has its fixed shape already. If all have the same number of rows, that is one batch."""
        sizes = {column.rows for column in plain}
        if len(sizes) != 1 or sizes == {1} or all(column.tensor.rank == 1 for column in plain):
            return _WHOLE
        self.fixed_batch = plain[0].rows
        return _row_by_row(plain)

    def _divide_dynamic(
        self, dynamic: list[InputValues], columns: list[InputValues], is_stack: bool, first_sample: int
    ) -> Division:
        """The model could take the feed whole, so it is cut only if its rows are known to be samples."""
        if len({column.rows for column in dynamic}) > 1:
            if is_stack or _share_axis_name(dynamic):
                raise _uneven(dynamic)
            return _WHOLE
        if self._is_batch(dynamic, columns, is_stack, first_sample):
            return _row_by_row(dynamic)
        return _WHOLE

    def _divide_to_fit(
        self, stacked: list[InputValues], misfits: list[InputValues], dynamic: list[InputValues]
    ) -> Division:
        """Some inputs must be cut to fit the model. Dynamic inputs with as many rows are cut with them."""
        lengths = {column.rows for column in stacked + misfits}
        by_row = misfits + [column for column in dynamic if column.rows in lengths]
        batch_sizes = {column.tensor.dim(0) or 1 for column in misfits}
        run_counts = {column.rows / (column.tensor.dim(0) or 1) for column in misfits}
        run_counts |= {column.rows for column in stacked}
        if len(run_counts) > 1:
            raise _uneven(stacked + misfits)
        if not stacked and len(batch_sizes) == 1:
            self.fixed_batch = batch_sizes.pop()
            return _row_by_row(by_row)
        run_count = run_counts.pop()
        if run_count % 1:
            raise _uneven(stacked + misfits)
        pieces = int(run_count)
        cuts = [InputCut(column, column.rows // max(pieces, 1)) for column in stacked + by_row]
        return Division(cuts, pieces)

    def _is_batch(
        self, dynamic: list[InputValues], columns: list[InputValues], is_stack: bool, first_sample: int
    ) -> bool:
        """Whether axis 0 runs over samples.

        Axis 0 of one feed may be time, or be tied to a state's other axis. Only running the model can tell.
        """
        rows = dynamic[0].rows
        if rows == 0:  # no samples, unless it is an empty cache beside the first step
            return is_stack or not any(_is_filled_array(column) for column in columns)
        needs_evidence = rows > 1 or self.joins
        if not needs_evidence:
            return True
        if _has_rows_on_another_axis(dynamic, columns, is_stack):
            return False
        if is_stack:
            return True
        if not isinstance(self.rows_are_samples, bool):
            names = [column.name for column in dynamic]
            feed = {}
            for column in columns:
                taken = slice(2) if column.name in names else None
                feed[column.name] = column.take(taken, first_sample)
            self.rows_are_samples = self.rows_are_samples(feed, names)
        return self.rows_are_samples


def _row_by_row(columns: list[InputValues]) -> Division:
    return Division([InputCut(column, rows=1) for column in columns], pieces=columns[0].rows)


def _is_scalar(column: InputValues) -> bool:
    return not column.values.shape and not column.extra_axes


def _is_filled_array(column: InputValues) -> bool:
    """Whether it is neither a scalar nor empty."""
    return bool(column.values.shape) and 0 not in column.values.shape


def _has_rows_on_another_axis(dynamic: list[InputValues], columns: list[InputValues], is_stack: bool) -> bool:
    """Whether a state such as [2, batch, past, 32] may hold a part for each row, which no cut of axis 0 would follow.

    This goes by each feed's shapes. A run cannot show it while the state is empty, or has one row and is broadcast.
    """
    rows = dynamic[0].rows
    cut_inputs = {column.name for column in dynamic}
    batch_names = {axis_name(column.tensor, 0) for column in dynamic} - {None}
    inner_names = {axis_name(column.tensor, axis) for column in dynamic for axis in range(1, column.tensor.rank or 0)}
    inner_names -= {None}
    for column in columns:
        shape = column.fitted_shape
        is_cut = column.name in cut_inputs
        is_empty = 0 in shape
        if is_cut and _share_axis_name(dynamic):
            continue
        if is_empty and not is_cut and not is_stack:
            return True
        for axis in range(1, len(shape)):
            if shape[axis] != rows or column.tensor.dim(axis) is not None:
                continue
            name = axis_name(column.tensor, axis)
            if name in batch_names and name != axis_name(column.tensor, 0):
                return True
            # Names may be missing or made up by the exporter. Then an equal length is reason enough.
            may_be_state = is_empty if is_cut else name not in inner_names
            if may_be_state and rows > 1 and not is_stack:
                return True
    return False


def _share_axis_name(columns: list[InputValues]) -> bool:
    """Whether axis 0 has one and the same name in all these inputs."""
    names = {axis_name(column.tensor, 0) for column in columns}
    return len(names) == 1 and None not in names


def _uneven(columns: list[InputValues]) -> Error:
    got = ", ".join(f"{shape_text(column.values.shape)} for {column.name!r}" for column in columns)
    wanted = ", ".join(shape_text(column.tensor.shape) for column in columns)
    return Error(f"{columns[0].origin}: got {got}, expected the same number of samples along axis 0 of each: {wanted}")
