"""Judging an encoder and a decoder together, by the texts that they generate."""

from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest

import numpy as np

from onnxq.data.batch import Batch
from onnxq.evaluation.output_sums import TensorSums
from onnxq.evaluation.tasks.base import Example
from onnxq.evaluation.tasks.generate import TEXT, Generate
from onnxq.numerics.arrays import Array
from onnxq.progress import bar
from onnxq.results.comparison import Comparison, TaskScore
from onnxq.runtime.generating import Generator

Decode = Callable[[Sequence[int]], str]


def compare_generation(fp32: Generator, other: Generator, batches: Iterable[Batch], decode: Decode) -> Comparison:
    """The texts' score, and the error of the logits for as long as both models have chosen the same tokens."""
    task = Generate(fp32.inputs.logits)
    scorer = task.scorer()
    errors = TensorSums(task.logits)
    samples = 0
    for batch in bar("generating", "samples", batches):
        wanted: list[int] = []
        given: list[int] = []
        logits: list[tuple[Array, Array]] = []
        for want, got in zip_longest(fp32.steps(fp32.encode(batch)), other.steps(other.encode(batch))):
            if want and got and wanted == given:
                logits.append((want.logits, got.logits))
            wanted = want.text if want else wanted
            given = got.text if got else given

        wanted_logits, given_logits = (_centred(np.stack(rows)) for rows in zip(*logits, strict=True))
        errors.add(wanted_logits, given_logits, owners=None, mask=None, samples=[...], continues=False)
        scorer.add(Example(batch.feed, {TEXT: np.array([decode(wanted)])}, None), {TEXT: np.array([decode(given)])})
        samples += 1

    score = scorer.result()
    if isinstance(score, TaskScore):
        return Comparison(samples, [errors.result()], task=score)
    return Comparison(samples, [errors.result()], raw_because=score)


def _centred(logits: Array) -> Array:
    """As [1, steps, vocabulary], without each step's offset, which changes no choice."""
    logits = logits.astype(np.float32)
    return (logits - logits.mean(-1, keepdims=True))[None]
