"""Choosing how texts are truncated and padded. The tokenizer's own settings stand, unless the model forces others."""

import math
from bisect import bisect_left
from collections.abc import Callable

from onnxq.data.text.survey import Survey
from onnxq.data.text.tokenizer import Lengths, TokenizerFile
from onnxq.data.token_inputs import TokenInputs
from onnxq.errors import Error

_DEFAULT_LIMIT = 512


def choose_lengths(
    tokenizer: TokenizerFile,
    tokens: TokenInputs,
    survey: Survey,
    max_tokens: int | None,
    model_takes: Callable[[int], bool],
    *,
    has_state: bool,
) -> Lengths:
    """The lengths to truncate and pad to. `model_takes` tells whether the model runs on a text of some length."""
    keeps_padding = tokenizer.pads and not tokens.width and not has_state
    if keeps_padding:
        padded = tokenizer.fixed_length
        multiple = tokenizer.multiple
        if padded and max_tokens:
            padded = min(padded, max_tokens)
    else:
        padded = tokens.width
        multiple = 1
    limit = max_tokens or tokenizer.limit or tokens.width or max(_DEFAULT_LIMIT, padded or 0)

    longest_text = min(len(survey.longest), limit)
    capacity = _capacity(tokens, max(longest_text, padded or 0), multiple, model_takes)
    if capacity:
        limit = max_tokens or min(limit, capacity)
        if padded:
            padded = min(padded, capacity)
    if limit <= survey.most_special or (capacity and limit > capacity):
        upper = f"to {capacity}" if capacity else "up"
        raise Error(f"max_tokens: got {limit}, expected from {survey.most_special + 1} {upper} for this model")

    has_mask = tokens.named("mask") is not None
    has_fixed_shape = bool(tokens.width) or (tokens.ids.dim(0) or 1) > 1
    all_fit_exactly = set(survey.lengths) == {tokens.width}
    if has_fixed_shape and not has_mask and tokenizer.pad_id is None and not all_fit_exactly:
        raise Error(
            f"{tokenizer.path}: got no pad token, expected one, as the model has a fixed shape and no mask. "
            "Call enable_padding on the tokenizer, and save it again"
        )
    # Without a mask, padding that the tokenizer does not ask for would change the outputs.
    pads = keeps_padding or has_fixed_shape or has_mask
    return Lengths(limit, pads=pads, padded=padded, multiple=multiple)


def _capacity(tokens: TokenInputs, needed: int, multiple: int, model_takes: Callable[[int], bool]) -> int | None:
    """The most tokens that the model takes, or None if it shows no limit up to the `needed` length."""
    declared = [count for count in (tokens.width, tokens.position_count) if count]
    capacity = min(declared, default=None)
    if not tokens.width:
        needed_when_padded = math.ceil(needed / multiple) * multiple
        lengths = range(multiple, needed_when_padded + 1, multiple)
        capacity = _measured_capacity(lengths, model_takes) or capacity
    if capacity and capacity >= multiple:
        capacity -= capacity % multiple
    return capacity


def _measured_capacity(lengths: range, model_takes: Callable[[int], bool]) -> int | None:
    """The longest of these lengths that the model runs on, or None if it runs on all or on none.

    A graph may slice a table of positions, index it from an offset, or hold a mask of fixed size. A run shows them all.
    """
    if model_takes(lengths[-1]):
        return None
    first_refused = bisect_left(lengths[:-1], True, key=lambda length: not model_takes(length))
    return lengths[first_refused - 1] if first_refused else None
