"""Checks of single options. Each refusal starts with the option's name, which `toml` finds its line by."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from onnxq.errors import Error, nearest, quoted

_LARGEST_RANGE = 1e30


def require_known_keys(entries: Mapping[str, Any], kind: type) -> None:
    """Refuse a key that is no field of the dataclass `kind`."""
    known = [field.name for field in fields(kind)]
    for key in entries:
        if key not in known:
            raise Error(f"got the unknown key {key!r}. The nearest: {nearest(str(key), known)}")


def plain(value: Any) -> Any:
    """The value with numpy's scalars and arrays as Python's own types, which JSON and TOML can hold."""
    if isinstance(value, np.floating):
        return float(value)  # `tolist` leaves a long double as it is
    if isinstance(value, np.generic | np.ndarray):
        return plain(value.tolist())
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def make_plain(settings: Any) -> None:
    """Apply `plain` to each field of a frozen dataclass that is being made."""
    for field in fields(settings):
        object.__setattr__(settings, field.name, plain(getattr(settings, field.name)))


def is_number(value: Any) -> bool:
    """Whether a value is a finite number, and no bool."""
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def require_choice(option: str, value: str, choices: Sequence[str]) -> None:
    """Refuse a value that is not among the choices."""
    if value not in choices:
        raise Error(f"{option}: got {value!r}, expected one of {quoted(choices)}")


def require_switch(option: str, value: Any) -> None:
    """Refuse a value that is no bool."""
    if not isinstance(value, bool):
        raise Error(f"{option}: got {value!r}, expected true or false")


def require_range(option: str, value: Any) -> None:
    """Refuse a value that cannot be a tensor's range."""
    if not is_number(value) or not 0 < value <= _LARGEST_RANGE:
        raise Error(f"{option}: got {value!r}, expected a positive number up to {_LARGEST_RANGE:g}")


def require_bits(option: str, value: Any) -> None:
    """Refuse a width outside 2 to 8 bits."""
    if not isinstance(value, int) or not 2 <= value <= 8:
        raise Error(f"{option}: got {value!r}, expected a whole number from 2 to 8")
