"""Language models: how often the next token is FP32's, with the KL divergence and the rise in perplexity."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import islice, product

import numpy as np
from typing_extensions import Self

from onnxq.evaluation.tasks.base import Evidence, Example, Scorer, Task, is_float
from onnxq.graph.ir import Model, upstream_of
from onnxq.graph.layers import LAYER_OPS, RESHAPES
from onnxq.numerics.arrays import Array
from onnxq.numerics.hits import Hits
from onnxq.results.comparison import TaskScore

_BLOCK = 1 << 20  # logits that are worked on at a time
_LEAST_VOCABULARY = 16
_MOST_MILLINATS, _MOST_PERPLEXITY_RISE = 100, 10


@dataclass(frozen=True)
class Language(Task):
    """Logits over a vocabulary. Of several positions, those count whose next token is in the input."""

    name = "language"
    measure = "of the next tokens are the same as FP32's"
    layouts = "logits as [N, tokens, vocabulary] or [N, vocabulary]"
    limits = (80.0, 95.0)

    output: str
    ids: str | None
    """The input that holds the tokens."""

    @classmethod
    def fitted(cls, evidence: Evidence) -> Self | None:
        fitting = [name for name, x in evidence.outputs.items() if is_float(x) and x.ndim in (2, 3) and x.shape[-1] > 1]
        if not fitting:
            return None
        output = max(fitting, key=lambda name: evidence.outputs[name].shape[-1])
        feed, tables = evidence.examples[0].feed, _table_sizes(evidence.model)
        integers = [
            name for name, x in feed.items() if isinstance(x, np.ndarray) and x.dtype.kind == "i" and x.ndim == 2
        ]
        return cls(
            output, max(integers, key=lambda name: (tables.get(name, 0), feed[name].max(initial=0)), default=None)
        )

    def is_certain(self, evidence: Evidence) -> bool:
        """Whether a layer scores each row of the table in which the tokens are looked up."""
        vocabulary = evidence.outputs[self.output].shape[-1]
        looks_up = _table_sizes(evidence.model).get(self.ids or "") == vocabulary >= _LEAST_VOCABULARY
        nodes = islice(evidence.history(self.output), 5)
        return looks_up and any(node.kind in LAYER_OPS for node in nodes)

    @property
    def outputs(self) -> list[str]:
        return [self.output]

    def padding_input(self, evidence: Evidence) -> str | None:
        return evidence.padding_input(self.output)

    def scorer(self) -> Scorer:
        return _NextTokens(self)


def probability_weighted(logits: Array, reference: Array) -> Array:
    """Logits in a form whose squared error is about twice the KL divergence from the reference's.

    Their raw error is mostly an offset, which changes nothing, and that of tokens which are never chosen.
    """
    with np.errstate(all="ignore"):
        weights = np.exp(reference - reference.max(-1, keepdims=True), dtype=np.float32)
        weights /= weights.sum(-1, keepdims=True)
        logits = np.where(weights > 0, logits, np.float32(0))
        return np.sqrt(weights) * (logits - np.einsum("...v,...v->...", weights, logits)[..., None])


class _NextTokens(Scorer):
    def __init__(self, task: Language) -> None:
        self._task, self._divergence, self._loss, self._known = task, 0.0, 0.0, 0
        self._hits = Hits()

    def add(self, example: Example, outputs: Mapping[str, Array]) -> None:
        from scipy.special import log_softmax  # slow to import

        want, got = example.outputs[self._task.output], outputs[self._task.output]
        got = got if got.shape == want.shape else np.zeros_like(want)
        vocabulary, tokens = want.shape[-1], want.shape[1] if want.ndim == 3 else 1
        real, ids = example.real_tokens(tokens), example.feed.get(self._task.ids or "")
        counted = np.flatnonzero(real[:-1] & real[1:]) if tokens > 1 else np.zeros(1, int)
        has_next = (
            tokens > 1 and ids is not None and ids.shape == want.shape[:2] and 0 <= ids.min() <= ids.max() < vocabulary
        )
        matches: list[bool] = []
        step = max(_BLOCK // vocabulary, 1)
        for row, start in product(range(len(want)), range(0, len(counted), step)):
            places = counted[start : start + step]
            with np.errstate(all="ignore"):
                true, found = (
                    log_softmax(x[row].reshape(tokens, -1)[places].astype(np.float32), -1) for x in (want, got)
                )
                excess = np.where(true > -np.inf, true - found, 0)  # a token that FP32 rules out adds nothing
                self._divergence += float((np.exp(true) * excess).sum(dtype=np.float64))
            matches += list(true.argmax(-1) == found.argmax(-1))
            if has_next and ids is not None:
                self._loss += float(excess[np.arange(len(places)), ids[row, places + 1]].sum())
                self._known += len(places)
        self._hits.add(np.array(matches, bool), example.continues)

    def result(self) -> TaskScore | str:
        if not self._hits.tries:
            return "the mask leaves no token"
        figures = {"kl_millinats": 1000 * self._divergence / self._hits.tries}
        remark = f"KL divergence {figures['kl_millinats']:.1f} millinats"
        if self._known:
            figures["perplexity_rise"] = 100 * math.expm1(min(self._loss / self._known, 100))
            remark += f", perplexity {figures['perplexity_rise']:+.1f}%"
        score = self._task.score(self._hits.interval(), self._hits.samples, remark, **figures)
        is_near = (
            figures["kl_millinats"] <= _MOST_MILLINATS and figures.get("perplexity_rise", 0) <= _MOST_PERPLEXITY_RISE
        )
        return (
            score
            if is_near
            else replace(score, concern=f"its probabilities differ, which changes sampled text: {remark}")
        )


def _table_sizes(model: Model) -> dict[str, int]:
    """For each input that indexes a constant table, the rows of that table."""
    sizes = {}
    for node in model.nodes():
        if node.kind == "Gather" and (table := node.constant(0)) is not None and table.ndim == 2:
            ids = upstream_of(node.inputs[1], (*RESHAPES, "Cast"))
            sizes[ids.name] = len(table)
    return sizes
