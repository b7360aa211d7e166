"""Texts as samples: encoded as their tokenizer does it, within the length that the model takes."""

import math
import os
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from onnxq.data.batch import RawFeed
from onnxq.data.disk_cache import DiskCache
from onnxq.data.options import Data, as_tuple
from onnxq.data.sources import Source
from onnxq.data.text_files import read_records
from onnxq.data.text_records import Text, TextColumns, records_of
from onnxq.data.token_inputs import TokenInputs, table_rows
from onnxq.data.tokenizer import Encoder, TokenizerFile
from onnxq.errors import Error
from onnxq.graph.ir import Model

RunTest = Callable[[Sequence[RawFeed]], bool]
"""Whether the model runs on these feeds."""
_DEFAULT_TOKENS = 512


def open_texts(data: Data, tokens: TokenInputs, runs: RunTest, is_stepped: bool) -> Source:
    """The user's texts as a source. They are all read and checked now, and kept in a temporary file."""
    tokenizer = TokenizerFile(Path(data.tokenizer or ""))
    tokens = tokens.with_padding(tokenizer.pad_id)
    files = [Path(one) for one in (data.source, data.tokenizer) if isinstance(one, str | os.PathLike)]
    named = as_tuple(data.column)
    records = read_records(files[0], named) if len(files) == 2 else records_of(data.source, "the data")
    columns = TextColumns(records, named, takes_pairs=tokens.named("types") is not None)
    survey = _Survey(tokenizer, table_rows(tokens.ids))
    texts = DiskCache(islice(survey.checked(columns), data.max_samples)).filled()
    if not survey.lengths:
        raise Error(f"{records.origin}: got 0 samples, expected at least one text")
    rows = tokens.ids.dim(0) or data.batch_size or 1
    limit, encoder = _fitted_encoder(data, tokenizer, tokens, survey, runs, is_stepped)
    notes = columns.notes()
    if survey.tokenless:
        notes.append(f"Skipped {survey.tokenless} text(s) that gave no tokens")
    return Source(
        partial(_feeds, texts, encoder, tokens, rows),
        repeats=True,
        files=files,
        notes=notes,
        cut_texts=sum(count for length, count in survey.lengths.items() if length > limit),
        unknown_tokens=survey.unknown / max(survey.total, 1),
    )


def text_mask(model: Model, *sources: Any) -> str | None:
    """The input that is 0 at padding, if any of these sources is text."""
    is_text = any(isinstance(source, Data) and source.tokenizer is not None for source in sources)
    tokens = TokenInputs.among(model.graph.inputs) if is_text else None
    return tokens.named("mask") if tokens is not None else None


class _Survey:
    """What the texts are like before they are cut or padded."""

    def __init__(self, tokenizer: TokenizerFile, vocabulary: int | None) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._frames = [one.ids for one in tokenizer.whole.encode(["", ("", "")], str(tokenizer.path))]
        """The special tokens round one text, and round a pair."""
        self.lengths: Counter[int] = Counter()
        self.longest: list[int] = []
        self.special = 0
        """The most special tokens that a text got."""
        self.total = 0
        self.unknown = 0
        self.tokenless = 0

    def checked(self, texts: Iterable[tuple[str, Text]]) -> Iterator[tuple[str, Text]]:
        """The texts that give tokens, each counted as it goes by."""
        for origin, text in texts:
            ids = self._tokenizer.whole.encode([text], origin)[0].ids
            if not ids:
                self.tokenless += 1
                continue
            if self._vocabulary is not None and max(ids) >= self._vocabulary:
                raise Error(
                    f"{origin}: got the token id {max(ids)}, expected one under {self._vocabulary}, the size of "
                    f"the model's vocabulary. Give the model's own tokenizer, not {self._tokenizer.path}"
                )
            frame = self._frames[isinstance(text, tuple)]
            self.lengths[len(ids)] += 1
            self.longest = max(self.longest, ids, key=len)
            self.special = max(self.special, len(frame))
            self.total += len(ids) - len(frame)
            self.unknown += ids.count(self._tokenizer.unknown_id) - frame.count(self._tokenizer.unknown_id)
            yield origin, text


def _fitted_encoder(
    data: Data, tokenizer: TokenizerFile, tokens: TokenInputs, survey: _Survey, runs: RunTest, is_stepped: bool
) -> tuple[int, Encoder]:
    """The length at which texts are cut, and the tokenizer with only those settings changed that the model forces."""
    width = tokens.width
    keeps_padding = tokenizer.pads and not width and not is_stepped
    length = tokenizer.fixed_length if keeps_padding else width
    multiple = tokenizer.multiple if keeps_padding else 1
    if keeps_padding and length and data.max_tokens:
        length = min(length, data.max_tokens)
    limit = data.max_tokens or tokenizer.limit or width or max(_DEFAULT_TOKENS, length or 0)

    room = min(filter(None, (width, tokens.position_count)), default=None)
    if not width:
        longest = max(min(len(survey.longest), limit), length or 0)
        lengths = range(multiple, math.ceil(longest / multiple) * multiple + 1, multiple)
        room = _measured_room(lengths, partial(_takes, runs, tokens, survey.longest)) or room
    if room:
        room = room - room % multiple or room
        limit = data.max_tokens or min(limit, room)
        length = length and min(length, room)
    if not survey.special < limit <= (room or limit):
        upper = f"to {room}" if room else "up"
        raise Error(f"max_tokens: got {limit}, expected from {survey.special + 1} {upper} for this model")

    has_mask = tokens.named("mask") is not None
    must_pad = bool(width) or (tokens.ids.dim(0) or 1) > 1
    if must_pad and not has_mask and tokenizer.pad_id is None and set(survey.lengths) != {width}:
        raise Error(
            f"{tokenizer.path}: got no pad token, expected one, as the model has a fixed shape and no mask. "
            "Call enable_padding on the tokenizer, and save it again"
        )
    # Without a mask, padding that the tokenizer does not ask for would change the outputs.
    return limit, tokenizer.encoder(limit, keeps_padding or must_pad or has_mask, length, multiple)


def _measured_room(lengths: range, takes: Callable[[int], bool]) -> int | None:
    """The longest that the model takes, if that is not the last.

    A graph may slice a table of positions, index it from an offset, or hold a mask of fixed size. A run shows them all.
    """
    if takes(lengths[-1]):
        return None
    fitting = bisect_left(lengths[:-1], True, key=lambda length: not takes(length))
    return lengths[fitting - 1] if fitting else None


def _takes(runs: RunTest, tokens: TokenInputs, example: Sequence[int], length: int) -> bool:
    feed = RawFeed(tokens.feed(np.resize(example, length)), f"a text of {length} tokens")
    return runs([feed] * (tokens.ids.dim(0) or 1))


def _feeds(texts: Iterable[tuple[str, Text]], encoder: Encoder, tokens: TokenInputs, rows: int) -> Iterator[RawFeed]:
    """A feed for each text. Those that will share a batch are encoded together."""
    remaining = iter(texts)
    while group := list(islice(remaining, rows)):
        first = group[0][0] if len(group) == 1 else f"the batch from {group[0][0]}"
        for (origin, _), one in zip(group, encoder.encode([text for _, text in group], first), strict=True):
            feed = tokens.feed(np.array(one.ids), types=np.array(one.type_ids), mask=np.array(one.attention_mask))
            yield RawFeed(feed, origin)
