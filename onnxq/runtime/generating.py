"""Greedy generation with an encoder and its decoder, as transformers runs them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxq.data.batch import Batch
from onnxq.data.decoding import is_about_encoder
from onnxq.data.token_inputs import TokenInputs, mask_input, table_rows
from onnxq.errors import Error, quoted
from onnxq.graph.ir import Model, Tensor
from onnxq.graph.state import likely_state
from onnxq.model_folder.generation_settings import MOST_NEW_TOKENS, GenerationSettings
from onnxq.numerics.arrays import Array
from onnxq.runtime.runner import Backend, Feed


@dataclass(frozen=True)
class Step:
    """One run of the decoder, and the token that it chose."""

    feed: dict[str, Array]
    logits: Array
    """Those of the last position."""
    text: list[int]
    """The prompt, and all the tokens up to and with the one that it chose."""


@dataclass(frozen=True)
class Encoded:
    """What the encoder made of one sample."""

    states: Array
    mask: Array
    label: str


class DecoderInputs:
    """What each of a decoder's inputs takes."""

    def __init__(self, decoder: Model) -> None:
        inputs = decoder.graph.inputs
        self.cache = likely_state(decoder, [tensor for tensor in inputs if tensor.rank == 4], ())
        """Each input of the cache, with the output that feeds it."""
        self._empty_cache = {tensor.name: _empty(tensor) for tensor in inputs if tensor.name in self.cache}
        others = [tensor for tensor in inputs if tensor.name not in self.cache]
        tokens = TokenInputs.among(others)
        states = others if tokens is None else tokens.others(others)
        if tokens is None or [tensor.rank for tensor in states] != [3]:
            raise Error(
                f"{decoder.label}: got the inputs {quoted(tensor.name for tensor in states)}, expected only tokens, "
                "masks, a cache and the encoder's output. Give one file as the model, with arrays as the data"
            )
        self.tokens = tokens
        self._states = states[0]
        self._encoder_masks = [tensor for tensor, role in tokens.roles.items() if is_about_encoder(tensor, role)]
        self.logits = next(tensor.name for tensor in decoder.graph.outputs if tensor.name not in self.cache.values())

    def feed(self, encoded: Encoded, text: Sequence[int], cache: Mapping[str, Array] | None = None) -> dict[str, Array]:
        """For all of a text. With the `cache` of the step before, for its last token."""
        past = len(text) - 1 if cache else 0
        feed = self.tokens.feed(np.array(text[past:]), past)
        feed |= {tensor.name: encoded.mask for tensor in self._encoder_masks}
        feed[self._states.name] = encoded.states
        typed = {tensor.name: np.asarray(feed[tensor.name], tensor.dtype) for tensor in self._made_inputs}
        return typed | dict(cache or self._empty_cache)

    @property
    def _made_inputs(self) -> list[Tensor]:
        return [self.tokens.ids, *self.tokens.roles, self._states]


class Generator:
    """An encoder and a decoder that are open on a backend."""

    def __init__(self, encoder: Model, decoder: Model, settings: GenerationSettings, backend: Backend) -> None:
        self.inputs = DecoderInputs(decoder)
        rows = table_rows(self.inputs.tokens.ids)
        if rows is not None and settings.largest_id >= rows:
            raise Error(
                f"{decoder.label}: got the token {settings.largest_id} in the folder's settings, expected one under "
                f"{rows}, the size of its vocabulary. Give the model's own generation_config.json"
            )
        self._settings = settings
        self._encoder_types = {tensor.name: tensor.dtype for tensor in encoder.graph.inputs}
        self._mask = mask_input(encoder.graph.inputs)
        self._encoder = backend.open(encoder)
        self._decoder = backend.open(decoder)

    def encode(self, batch: Batch) -> Encoded:
        feed = {name: np.asarray(batch.feed[name], dtype) for name, dtype in self._encoder_types.items()}
        states = next(iter(self._encoder.run(feed, batch.label).values()))
        mask = feed[self._mask] if self._mask else np.ones(states.shape[:2], np.int64)
        return Encoded(states, mask, batch.label)

    def steps(self, encoded: Encoded, following: Sequence[int] | None = None) -> Iterator[Step]:
        """Each step up to the end of the text. With `following`, it takes that text's tokens in place of its own."""
        settings = self._settings
        text = self._prompt(encoded)
        most_steps = MOST_NEW_TOKENS if following is None else len(following) - len(text)
        cache: dict[str, Array] = {}
        for index in range(most_steps):
            feed = self.inputs.feed(encoded, text, cache)
            outputs = self._decoder.run(feed, encoded.label)
            logits = outputs[self.inputs.logits][0, -1]
            banned = settings.suppressed if index else settings.suppressed + settings.suppressed_at_start
            token = _best(logits, banned) if following is None else following[len(text)]
            text = [*text, token]
            yield Step(feed, logits, text)
            if token in settings.ends:
                return
            # A merged decoder gives the keys and values of the encoder's output only in its first step.
            cache |= {name: outputs[output] for name, output in self.inputs.cache.items() if outputs[output].size}

    def _prompt(self, encoded: Encoded) -> list[int]:
        prompt: list[int] = []
        for token in self._settings.prompt:
            if token is None:
                languages = self._settings.languages
                outputs = self._decoder.run(self.inputs.feed(encoded, prompt), encoded.label)
                token = languages[outputs[self.inputs.logits][0, -1, languages].argmax()]
            prompt.append(token)
        return prompt


class FollowingRunner:
    """A generator as a `Runner`, for timing. It follows given texts, so that every model takes the same steps."""

    TEXT = "text to follow"

    def __init__(self, generator: Generator) -> None:
        self._generator = generator

    def with_own_text(self, batch: Batch) -> Batch:
        """The batch, with the text that this generator gives for it."""
        text: list[int] = []
        for step in self._generator.steps(self._generator.encode(batch)):
            text = step.text
        return replace(batch, feed=batch.feed | {self.TEXT: text})

    def run(self, feed: Feed, origin: str = "a sample") -> dict[str, Any]:
        encoded = self._generator.encode(Batch(dict(feed), 1, 0, origin))
        return {"steps": sum(1 for _ in self._generator.steps(encoded, feed[self.TEXT]))}


def _empty(tensor: Tensor) -> Array:
    """A cache for one sample and no tokens."""
    return np.zeros([1, *(tensor.dim(axis) or 0 for axis in range(1, 4))], tensor.dtype)


def _best(logits: Array, banned: Sequence[int]) -> int:
    allowed = logits.astype(np.float32)
    allowed[[token for token in banned if token < len(logits)]] = -np.inf
    return int(allowed.argmax())
