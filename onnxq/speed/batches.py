"""Choosing the batches that are timed."""

from collections.abc import Iterable
from itertools import islice

from onnxq.data.batch import Batch
from onnxq.data.samples import FEW, Samples, Selection, spread
from onnxq.graph.ir import Model
from onnxq.graph.state import cache_inputs


def timing_batches(samples: Samples, model: Model) -> list[Batch]:
    """A few batches from all over the data, each of the size that the user asked for where the data allows it."""
    size = samples.data.batch_size or 1
    batch_count = max(samples.run_count() // size, 1)
    runs: list[int] = []
    for index in spread(batch_count, FEW):
        runs += range(index * size, (index + 1) * size)
    batches = samples.batched(samples.selected(Selection(runs)))
    return decoding_steps_among(batches, model)


def decoding_steps_among(batches: Iterable[Batch], model: Model) -> list[Batch]:
    """The first few batches. Of a decoder, those with a cache, as generation spends its time in such steps."""
    head = list(islice(batches, 2 * FEW))
    cache = cache_inputs(model)
    sizes = [sum(batch.feed[tensor.name].size for tensor in cache) for batch in head]
    # A first step has an empty cache, or a stand-in of one token.
    later_steps = [batch for batch, size in zip(head, sizes, strict=True) if size > min(sizes)]
    return (later_steps or head)[:FEW]
