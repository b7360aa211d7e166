"""Embeddings: how many of each sample's ten nearest neighbours, among 2,000 samples, are FP32's."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from typing_extensions import Self

from onnxq.evaluation.tasks.base import Evidence, Example, Scorer, Task, is_float
from onnxq.graph.ir import Tensor, upstream_of
from onnxq.graph.layers import LAYER_OPS, is_constant
from onnxq.numerics.arrays import Array
from onnxq.numerics.neighbours import LEAST_SAMPLES, Neighbours
from onnxq.results.comparison import TaskScore

_LEAST_COSINE = 0.95
_NORMALIZING = ("LayerNormalization", "LpNormalization", "RMSNormalization")
_NORMS = ("Sqrt", "ReduceL2")


@dataclass(frozen=True)
class Embed(Task):
    """One vector for each sample. Vectors for each token are averaged over the tokens that are no padding."""

    name = "embed"
    measure = "of the ten nearest neighbours among 2,000 are the same as FP32's"
    layouts = "vectors as [N, width] or [N, tokens, width]"
    bad_under = 75.0
    good_from = 90.0

    output: str

    @classmethod
    def fitted(cls, evidence: Evidence) -> Self | None:
        fitting = [name for name, values in evidence.outputs.items() if _fits(values)]
        fitting.sort(key=lambda name: (not _is_normalized(evidence, name), evidence.outputs[name].ndim))
        return cls(fitting[0]) if fitting else None

    def is_certain(self, evidence: Evidence) -> bool:
        width = evidence.outputs[self.output].shape[-1]
        is_alone = all(is_float(values) and values.shape[-1:] == (width,) for values in evidence.outputs.values())
        return is_alone and _is_normalized(evidence, self.output)

    @property
    def outputs(self) -> list[str]:
        return [self.output]

    def padding_input(self, evidence: Evidence) -> str | None:
        return evidence.mask_covering(self.output)

    def scorer(self) -> Scorer:
        return _Neighbours(self)


class _Neighbours(Scorer):
    def __init__(self, task: Embed) -> None:
        self._task = task
        self._cosines = 0.0
        self._neighbours = Neighbours()

    def add(self, example: Example, outputs: Mapping[str, Array]) -> None:
        want = example.outputs[self._task.output]
        got = outputs[self._task.output]
        if got.shape != want.shape:
            got = 0 * want
        vectors = np.nan_to_num(np.stack([want, got], 1), posinf=0, neginf=0)  # axis 1 runs over the two models
        if want.ndim == 3 and want.shape[-1] > 1:
            vectors = vectors[:, :, example.real_tokens(want.shape[1])].sum(2, np.float64)
        vectors = vectors.reshape(len(want), 2, -1).astype(np.float64)
        vectors /= np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-30)
        self._cosines += float(vectors.prod(1).sum())
        for pair in vectors:
            self._neighbours.add(pair)

    def result(self) -> TaskScore | str:
        samples = self._neighbours.samples
        if samples < LEAST_SAMPLES:
            return f"nearest neighbours need {LEAST_SAMPLES} judged samples, and there are {samples}"
        cosine = self._cosines / samples
        score = self._task.score(self._neighbours.kept(), samples, f"mean cosine {cosine:.5f}", cosine=cosine)
        if cosine >= _LEAST_COSINE:
            return score
        concern = f"its vectors point another way, at a cosine of {cosine:.2f}, so they do not mix with FP32's"
        return replace(score, concern=concern)


def _fits(values: Array) -> bool:
    is_vector = values.ndim in (2, 3) or (values.ndim == 4 and values.shape[2:] == (1, 1))
    return is_float(values) and is_vector and values.size > len(values)


def _is_normalized(evidence: Evidence, name: str) -> bool:
    """Whether a normalization comes after the last layer, as in an encoder. A head for a task ends in a layer."""
    for node in evidence.history(name):
        if node.kind in (*LAYER_OPS, "Softmax", "Sigmoid"):
            return False
        if node.kind in _NORMALIZING or (node.kind == "Div" and _is_norm(node.inputs[1])):
            return True
    return False


def _is_norm(tensor: Tensor) -> bool:
    tensor = upstream_of(tensor, ("Expand", "Clip", "Max", "Add", "Cast"))
    return tensor.producer is not None and tensor.producer.kind in _NORMS and not is_constant(tensor)
