"""Letting a result print as the terminal shows it, though `results` imports nothing of `report`."""

from functools import singledispatch
from typing import Any


@singledispatch
def text_of(result: Any) -> str:
    """A result as text. `report.terminal` registers the text of each kind."""
    return repr(result)


class Printed:
    """A result that prints as its command does, in a notebook too."""

    def __str__(self) -> str:
        return text_of(self)

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        printer.text(str(self))
