"""Guessing what plain arrays hold. Other sources declare their kind and their mask, but arrays cannot."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_COLOUR_CHANNELS = (1, 3, 4)
_CHANNEL_AXES = (1, -3, -1)


def possible_masks(feeds: Sequence[Mapping[str, Any]]) -> list[str]:
    """The inputs that look like a padding mask in all these feeds: `[batch, tokens]`, with only 0s and 1s.

    Token types look the same, so the caller must confirm that the one it takes serves its purpose.
    """
    if not feeds:
        return []
    return [name for name in feeds[0] if all(_looks_like_mask(feed[name]) for feed in feeds)]


def possible_images(feed: Mapping[str, Any]) -> list[str]:
    """The inputs that look like a batch of images or videos, with the channels first or last."""
    return [name for name, values in feed.items() if _looks_like_images(values)]


def _looks_like_mask(values: Any) -> bool:
    if not isinstance(values, np.ndarray) or values.ndim != 2:
        return False
    return bool(np.isin(values, (0, 1)).all())


def _looks_like_images(values: Any) -> bool:
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "fu" or values.ndim < 4:
        return False
    return any(values.shape[axis] in _COLOUR_CHANNELS for axis in _CHANNEL_AXES)
