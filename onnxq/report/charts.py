"""Where the marks of the report's charts go. The template draws them as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from onnxq.results.details import Distribution

_MOST_TICKS = 7
_BAR_HEIGHT = 100


@dataclass(frozen=True)
class Mark:
    """A point or a tick with its label. `x` and `y` are in percent of the plot, from its top left."""

    x: float
    y: float
    label: str


@dataclass(frozen=True)
class Chart:
    """A line chart, laid out."""

    x_title: str
    y_title: str
    marks: list[Mark]
    x_ticks: list[Mark]
    y_ticks: list[Mark]


def line_chart(x_title: str, y_title: str, points: Sequence[tuple[float, float, str]]) -> Chart | None:
    """The chart of points given as x, y and a label. Those that are not finite are left out."""
    points = [point for point in points if math.isfinite(point[1])]
    if not points:
        return None
    xs, ys = (_ticks([float(point[axis]) for point in points]) for axis in (0, 1))

    def place(value: float, ticks: list[int]) -> float:
        return round(100 * (value - ticks[0]) / (ticks[-1] - ticks[0]), 2)

    marks = [Mark(place(x, xs), round(100 - place(y, ys), 2), label) for x, y, label in points]
    x_ticks = [Mark(place(x, xs), 100, str(x)) for x in xs]
    return Chart(x_title, y_title, marks, x_ticks, [Mark(0, 100 - place(y, ys), str(y)) for y in ys])


def histogram_path(distribution: Distribution) -> str:
    """The SVG path of a histogram. Heights are logarithmic, or the few values that set the range would not show."""
    tallest = math.log(max(distribution.counts) + 2)
    heights = (round(_BAR_HEIGHT * math.log(count + 2) / tallest) if count else 0 for count in distribution.counts)
    return f"M0 {_BAR_HEIGHT}" + "".join(f"V{_BAR_HEIGHT - height}h1" for height in heights) + f"V{_BAR_HEIGHT}z"


def _ticks(values: Sequence[float]) -> list[int]:
    """Round whole numbers that enclose the values."""
    low, high = min(values), max(values)
    steps = (digit * 10**power for power in range(12) for digit in (1, 2, 5))
    step = next(step for step in steps if (high - low) / step < _MOST_TICKS)
    first = math.floor(low / step) * step
    return list(range(first, max(math.ceil(high / step) * step, first + step) + 1, step))
