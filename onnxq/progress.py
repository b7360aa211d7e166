"""Progress bars: on stderr, only to a terminal, and only once work has taken a second."""

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def bar(title: str, unit: str, items: Iterable[Any] | None = None, total: int | None = None) -> "tqdm[Any]":
    """A progress bar over `items`, or one to update. With no title, nothing is shown."""
    disable = None if title else True  # with None, tqdm shows a bar only on a terminal
    return tqdm(items, desc=title, total=total, unit=f" {unit}", disable=disable, leave=False, delay=1)
