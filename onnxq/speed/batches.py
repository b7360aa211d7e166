"""Choosing the batches that are timed."""

from itertools import islice

from onnxq.data.batch import Batch
from onnxq.data.samples import FEW, Samples, Selection, spread


def timing_batches(samples: Samples) -> list[Batch]:
    """A few batches from all over the data, each of the size that the user asked for where the data allows it."""
    size = samples.data.batch_size or 1
    batch_count = max(samples.run_count() // size, 1)
    runs: list[int] = []
    for index in spread(batch_count, FEW):
        runs += range(index * size, (index + 1) * size)
    batches = samples.batched(samples.selected(Selection(runs)))
    return list(islice(batches, FEW))
