"""Progress bars: on stderr, only to a terminal, and only once work has taken a second."""

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def bar(title: str, unit: str, items: Iterable[Any] | None = None, total: int | None = None) -> "tqdm[Any]":
    """A progress bar over `items`, or one to update. With no title, nothing is shown."""
    return tqdm(items, desc=title, total=total, unit=f" {unit}", disable=None if title else True, leave=False, delay=1)
