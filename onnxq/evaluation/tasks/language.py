"""Language models: how often the next token is FP32's, with the KL divergence and the rise in perplexity."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import islice, product

import numpy as np
from typing_extensions import Self

from onnxq.evaluation.tasks.base import Evidence, Example, Scorer, Task, is_float
from onnxq.graph.layers import LAYER_OPS
from onnxq.numerics.arrays import Array
from onnxq.numerics.hits import Hits
from onnxq.results.comparison import TaskScore

_BLOCK = 1 << 20  # logits that are worked on at a time
_LEAST_VOCABULARY = 16
_MOST_MILLINATS = 100
_MOST_PERPLEXITY_RISE = 10  # in percent


@dataclass(frozen=True)
class Language(Task):
    """Logits over a vocabulary. In a sequence, a position counts only if its next token is in the input too."""

    name = "language"
    measure = "of the next tokens are the same as FP32's"
    layouts = "logits as [N, tokens, vocabulary] or [N, vocabulary]"
    bad_under = 80.0
    good_from = 95.0

    output: str
    ids: str | None
    """The input that holds the tokens."""

    @classmethod
    def fitted(cls, evidence: Evidence) -> Self | None:
        fitting = [name for name, values in evidence.outputs.items() if _fits(values)]
        if not fitting:
            return None
        widest = max(fitting, key=lambda name: evidence.outputs[name].shape[-1])
        return cls(widest, evidence.ids_input())

    def is_certain(self, evidence: Evidence) -> bool:
        """Whether a layer scores each row of the table in which the tokens are looked up."""
        vocabulary = evidence.outputs[self.output].shape[-1]
        table_rows = evidence.table_sizes().get(self.ids or "")
        looks_up = table_rows == vocabulary and vocabulary >= _LEAST_VOCABULARY
        nodes = islice(evidence.history(self.output), 5)
        return looks_up and any(node.kind in LAYER_OPS for node in nodes)

    @property
    def outputs(self) -> list[str]:
        return [self.output]

    def padding_input(self, evidence: Evidence) -> str | None:
        return evidence.mask_covering(self.output)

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
        self._task = task
        self._hits = Hits()
        self._divergence = 0.0
        self._extra_loss = 0.0
        """The cross-entropy above FP32's, summed over the `_known_tokens` positions whose next token is known."""
        self._known_tokens = 0

    def add(self, example: Example, outputs: Mapping[str, Array]) -> None:
        want = example.outputs[self._task.output]
        got = outputs[self._task.output]
        if got.shape != want.shape:
            got = np.zeros_like(want)
        tokens = want.shape[1] if want.ndim == 3 else 1
        if tokens > 1:
            is_real = example.real_tokens(tokens)
            counted = np.flatnonzero(is_real[:-1] & is_real[1:])
            ids = self._ids_for(example, want)
        else:
            counted = np.zeros(1, int)
            ids = None
        matches: list[bool] = []
        step = max(_BLOCK // want.shape[-1], 1)
        for row, start in product(range(len(want)), range(0, len(counted), step)):
            places = counted[start : start + step]
            wanted = want[row].reshape(tokens, -1)[places]
            given = got[row].reshape(tokens, -1)[places]
            next_ids = None if ids is None else ids[row, places + 1]
            matches += list(self._add_block(wanted, given, next_ids))
        self._hits.add(np.array(matches, bool), example.continues)

    def result(self) -> TaskScore | str:
        if not self._hits.tries:
            return "the mask leaves no token"
        millinats = 1000 * self._divergence / self._hits.tries
        figures = {"kl_millinats": millinats}
        remark = f"KL divergence {millinats:.1f} millinats"
        perplexity_rise = 0.0
        if self._known_tokens:
            perplexity_rise = 100 * math.expm1(min(self._extra_loss / self._known_tokens, 100))
            figures["perplexity_rise"] = perplexity_rise
            remark += f", perplexity {perplexity_rise:+.1f}%"
        score = self._task.score(self._hits.interval(), self._hits.samples, remark, **figures)
        if millinats <= _MOST_MILLINATS and perplexity_rise <= _MOST_PERPLEXITY_RISE:
            return score
        return replace(score, concern=f"its probabilities differ, which changes sampled text: {remark}")

    def _ids_for(self, example: Example, logits: Array) -> Array | None:
        """The sample's tokens, if there is one in the vocabulary for each position of the logits."""
        ids = example.feed.get(self._task.ids or "")
        if ids is None or ids.shape != logits.shape[:2]:
            return None
        return ids if ids.min() >= 0 and ids.max() < logits.shape[-1] else None

    def _add_block(self, want: Array, got: Array, next_ids: Array | None) -> Array:
        """Take in logits as [positions, vocabulary]. Returns whether each position has the same top token."""
        from scipy.special import log_softmax  # slow to import

        with np.errstate(all="ignore"):
            want = log_softmax(want.astype(np.float32), -1)
            got = log_softmax(got.astype(np.float32), -1)
            excess = np.where(want > -np.inf, want - got, 0)  # a token that FP32 rules out adds nothing
            self._divergence += float((np.exp(want) * excess).sum(dtype=np.float64))
        if next_ids is not None:
            self._extra_loss += float(excess[np.arange(len(next_ids)), next_ids].sum())
            self._known_tokens += len(next_ids)
        return want.argmax(-1) == got.argmax(-1)


def _fits(values: Array) -> bool:
    return is_float(values) and values.ndim in (2, 3) and values.shape[-1] > 1
