"""Where the marks of the report's charts go. The template draws them as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from onnxq.results.details import Distribution

_MOST_TICKS = 7
_BAR_HEIGHT = 100


@dataclass(frozen=True)
class Point:
    """A point to plot, in the units of the axes."""

    x: float
    y: float
    label: str
    stands_out: bool = False


@dataclass(frozen=True)
class Mark:
    """A point or a tick with its label. `x` and `y` are in percent of the plot, from its top left."""

    x: float
    y: float
    label: str
    stands_out: bool = False


@dataclass(frozen=True)
class Chart:
    """A line chart, laid out."""

    x_title: str
    y_title: str
    marks: list[Mark]
    x_ticks: list[Mark]
    y_ticks: list[Mark]


def line_chart(x_title: str, y_title: str, points: Sequence[Point]) -> Chart | None:
    """The chart of the points whose `y` is finite, or None if there are none."""
    points = [point for point in points if math.isfinite(point.y)]
    if not points:
        return None
    x_axis = _ticks([float(point.x) for point in points])
    y_axis = _ticks([float(point.y) for point in points])
    marks = []
    for point in points:
        from_left = _percent_along(x_axis, point.x)
        from_top = round(100 - _percent_along(y_axis, point.y), 2)
        marks.append(Mark(from_left, from_top, point.label, point.stands_out))
    x_ticks = [Mark(x=_percent_along(x_axis, tick), y=100, label=str(tick)) for tick in x_axis]
    y_ticks = [Mark(x=0, y=100 - _percent_along(y_axis, tick), label=str(tick)) for tick in y_axis]
    return Chart(x_title, y_title, marks, x_ticks, y_ticks)


def histogram_path(distribution: Distribution) -> str:
    """The SVG path of a histogram. Heights are logarithmic, or the few values that set the range would not show."""
    tallest = math.log(max(distribution.counts) + 2)
    commands = [f"M0 {_BAR_HEIGHT}"]  # start at the bottom left
    for count in distribution.counts:
        height = round(_BAR_HEIGHT * math.log(count + 2) / tallest) if count else 0
        commands.append(f"V{_BAR_HEIGHT - height}h1")  # to the bar's top, and along it
    commands.append(f"V{_BAR_HEIGHT}z")  # down to the bottom, and back to the start
    return "".join(commands)


def _percent_along(ticks: Sequence[int], value: float) -> float:
    """Where a value lies between the first tick and the last."""
    return round(100 * (value - ticks[0]) / (ticks[-1] - ticks[0]), 2)


def _ticks(values: Sequence[float]) -> list[int]:
    """Two or more round whole numbers, evenly spaced, that enclose the values."""
    low = min(values)
    high = max(values)
    round_steps = (digit * 10**power for power in range(12) for digit in (1, 2, 5))
    step = next(step for step in round_steps if (high - low) / step < _MOST_TICKS)
    first = math.floor(low / step) * step
    last = max(math.ceil(high / step) * step, first + step)
    return list(range(first, last + 1, step))
