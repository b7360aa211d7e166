"""The hook by which a result prints as its command does, without `results` importing `report`."""

from functools import singledispatch
from typing import Any


@singledispatch
def text_of(result: Any) -> str:
    """A result as text. `report` registers a function for each kind of result."""
    return repr(result)


class Printed:
    """A result that prints as its command does, in a notebook too."""

    def __str__(self) -> str:
        return text_of(self)

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        """IPython's hook for showing a value."""
        printer.text(str(self))
