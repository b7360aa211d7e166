"""How close the streamed histograms come to a search over all the values."""

from collections.abc import Iterator

import numpy as np

from benchmarks.brute_force import HEAVY_TAILS, brute_force_kl, draw
from benchmarks.lab import Lab, Row
from onnxq.numerics.histogram import Histogram
from onnxq.numerics.integer_format import INT8
from onnxq.numerics.ranges import threshold


def estimates(_: Lab) -> Iterator[Row]:
    """Each range against numpy's percentile and a brute-force KL search, on samples x values of heavy-tailed data."""
    for kind in HEAVY_TAILS:
        row: Row = {"distribution": kind}
        for shape in ((100, 4000), (100, 100_000)):
            values = draw(kind, shape)
            histogram = Histogram()
            histogram.add(values, len(values))
            exact_ranges = {"percentile": np.percentile(np.abs(values), 99.99), "kl": brute_force_kl(values)}
            for method, exact in exact_ranges.items():
                difference = threshold(histogram, method, INT8) / exact - 1
                row[f"{method}, {shape[0]} x {shape[1]:,}"] = f"{difference:+.2%}"
        yield row
