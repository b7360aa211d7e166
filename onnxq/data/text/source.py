"""Texts as samples: encoded as their tokenizer does it, within the length that the model takes."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from onnxq.data.base import ModelAccess, Source, SourceRequest
from onnxq.data.batch import RawFeed
from onnxq.data.disk_cache import DiskCache
from onnxq.data.options import as_tuple
from onnxq.data.state import State, inputs_without, state_for_texts
from onnxq.data.text.files import read_records
from onnxq.data.text.lengths import choose_lengths
from onnxq.data.text.records import Text, TextColumns, records_of
from onnxq.data.text.survey import Survey
from onnxq.data.text.tokenizer import Encoder, TokenizerFile
from onnxq.data.token_inputs import TokenInputs, mask_input, table_rows
from onnxq.errors import Error, quoted


def open_texts(request: SourceRequest) -> Source | None:
    """The source for data that has a tokenizer. All texts are read and checked now, and kept in a temporary file."""
    data = request.data
    if data.tokenizer is None:
        return None
    access = request.access
    assert access is not None, "texts cannot be opened without the whole model"
    tokens = _token_inputs(access)
    state = state_for_texts(tokens, access.model, access.named_state)
    tokenizer = TokenizerFile(Path(data.tokenizer))
    tokens = tokens.with_padding(tokenizer.pad_id)

    named_columns = as_tuple(data.column)
    if isinstance(data.source, str | os.PathLike):
        files = [Path(data.source), tokenizer.path]
        records = read_records(Path(data.source), named_columns)
    else:
        files = [tokenizer.path]
        records = records_of(data.source, "the data")
    columns = TextColumns(records, named_columns, takes_pairs=tokens.named("types") is not None)
    survey = Survey(tokenizer, vocabulary=table_rows(tokens.ids))
    texts = DiskCache(islice(survey.checked(columns), data.max_samples)).filled()
    if not survey.lengths:
        raise Error(f"{records.origin}: got 0 samples, expected at least one text")

    takes_length = partial(_takes_length, access, state, tokens, survey.longest)
    lengths = choose_lengths(tokenizer, tokens, survey, data.max_tokens, takes_length, has_state=bool(state.pairs))
    batch_size = tokens.ids.dim(0) or data.batch_size or 1
    return Source(
        partial(_feeds, texts, tokenizer.encoder(lengths), tokens, batch_size),
        repeats=True,
        kind="text",
        mask=mask_input(request.inputs),
        state=state,
        files=files,
        notes=columns.notes() + survey.notes(),
        cut_texts=survey.count_longer_than(lengths.limit),
        unknown_tokens=survey.unknown_share,
    )


def _token_inputs(access: ModelAccess) -> TokenInputs:
    inputs = inputs_without(access.model, access.named_state)
    tokens = TokenInputs.among(inputs)
    if tokens is None:
        raise Error(
            f"got texts, and the model's inputs are {quoted(tensor.name for tensor in inputs)}, expected one of "
            "integers as [batch, tokens]. Give arrays instead"
        )
    return tokens


def _takes_length(access: ModelAccess, state: State, tokens: TokenInputs, ids: Sequence[int], length: int) -> bool:
    """Whether the model runs on these ids, once they are cut or repeated to a length."""
    feed = RawFeed(tokens.feed(np.resize(ids, length)), f"a text of {length} tokens")
    batch_size = tokens.ids.dim(0) or 1
    return access.accepts([feed] * batch_size, state)


def _feeds(
    texts: Iterable[tuple[str, Text]], encoder: Encoder, tokens: TokenInputs, batch_size: int
) -> Iterator[RawFeed]:
    """A feed for each text. Those that will share a batch are encoded together, and so padded alike."""
    remaining = iter(texts)
    while group := list(islice(remaining, batch_size)):
        origins = [origin for origin, _ in group]
        group_origin = origins[0] if len(group) == 1 else f"the batch from {origins[0]}"
        encodings = encoder.encode([text for _, text in group], group_origin)
        for origin, encoding in zip(origins, encodings, strict=True):
            ids = np.array(encoding.ids)
            feed = tokens.feed(ids, types=np.array(encoding.type_ids), mask=np.array(encoding.attention_mask))
            yield RawFeed(feed, origin)
