"""Recording a decoder's real inputs, by generating with FP32.

The keys of the encoder's output make each cached step large, so only a few of those are kept. The whole text, run as a
first step, gives every layer the rows of all the other steps, and twins share their statistics.
"""

import zlib
from collections.abc import Iterable, Iterator

import numpy as np

from onnxq.data.batch import Batch
from onnxq.numerics.arrays import Array
from onnxq.progress import bar
from onnxq.runtime.generating import Generator

_CACHED_BYTES = 1 << 22  # for the steps that are kept of one sample
_MOST_CACHED_STEPS = 4


def decoder_feeds(generator: Generator, batches: Iterable[Batch]) -> Iterator[dict[str, Array]]:
    """For each sample: its whole text with no cache, and then some of its steps with one."""
    for batch in bar("generating with FP32", "samples", batches):
        encoded = generator.encode(batch)
        random = np.random.default_rng(zlib.crc32(encoded.states.tobytes()))  # the same in any order of the samples
        kept: list[tuple[float, dict[str, Array]]] = []
        text: list[int] = []
        for index, step in enumerate(generator.steps(encoded)):
            text = step.text
            if index and generator.inputs.cache:
                kept = sorted([*kept, (random.random(), step.feed)], key=lambda entry: entry[0])
                del kept[_affordable_steps(step.feed) :]
        yield generator.inputs.feed(encoded, text[:-1])
        yield from (feed for _, feed in kept)


def _affordable_steps(feed: dict[str, Array]) -> int:
    size = sum(values.nbytes for values in feed.values())
    return min(max(_CACHED_BYTES // size, 1), _MOST_CACHED_STEPS)
