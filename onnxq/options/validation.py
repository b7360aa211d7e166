"""The values that each option takes. Each refusal starts with the option's name, which `toml` finds its line by."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import partial
from typing import Any

import numpy as np

from onnxq.errors import Error, nearest, quoted
from onnxq.targets import TARGETS
from onnxq.targets.formats import BLOCK_SIZES, FORMATS

METHODS = ("auto", "kl", "percentile", "mse", "max", "global")
KL_VARIANTS = ("tensorrt", "tvm")
REFINEMENTS = ("best", "full", "fast", "none")
WEIGHT_SCALES = ("max", "mse", "power2")
PREFERENCES = ("speed", "accuracy")
NAME_LISTS = ("exclude", "include", "exclude_op", "quantize_tensor", "judge_output")
_LARGEST_RANGE = 1e30
# `Recipe` checks the lists as it reads them, and `Settings` the two that depend on the target.
_CHECKED_ELSEWHERE = (*NAME_LISTS, "overrides", "remainder", "weights")


def require_valid(options: Mapping[str, Any]) -> None:
    """Refuse a value that its option does not take."""
    for option, value in options.items():
        if option not in _CHECKED_ELSEWHERE:
            _CHECKS[option](option, value)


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
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value


def make_plain(options: Any) -> None:
    """Apply `plain` to each field of a frozen dataclass that is being made."""
    for field in fields(options):
        object.__setattr__(options, field.name, plain(getattr(options, field.name)))


def names_of(option: str, given: Any) -> tuple[str, ...]:
    """The names in an option that takes one name, a list of them, or None."""
    given = plain(given)
    if given is None:
        return ()
    names = tuple(given) if isinstance(given, list) else (given,)
    if not all(isinstance(name, str) for name in names):
        raise Error(f"{option}: got {given!r}, expected a list of names")
    return names


def is_number(value: Any) -> bool:
    """Whether a value is a finite number, and no bool."""
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def require_choice(option: str, value: str, choices: Sequence[str]) -> None:
    """Refuse a value that is not among the choices."""
    if value not in choices:
        raise Error(f"{option}: got {value!r}, expected one of {quoted(choices)}")


def _check(is_valid: Callable[[Any], bool], expected: str) -> Callable[[str, Any], None]:
    def require(option: str, value: Any) -> None:
        if not is_valid(value):
            raise Error(f"{option}: got {value!r}, expected {expected}")

    return require


_SWITCH = _check(lambda value: isinstance(value, bool), "true or false")
_BITS = _check(lambda value: isinstance(value, int) and 2 <= value <= 8, "a whole number from 2 to 8")
_RANGE = _check(
    lambda value: is_number(value) and 0 < value <= _LARGEST_RANGE, f"a positive number up to {_LARGEST_RANGE:g}"
)
_CHECKS: dict[str, Callable[[str, Any], None]] = {
    "target": partial(require_choice, choices=TARGETS),
    "format": partial(require_choice, choices=FORMATS),
    "method": partial(require_choice, choices=METHODS),
    "kl_variant": partial(require_choice, choices=KL_VARIANTS),
    "refine": partial(require_choice, choices=REFINEMENTS),
    "weight_scale": partial(require_choice, choices=WEIGHT_SCALES),
    "prefer": partial(require_choice, choices=PREFERENCES),
    "block_size": _check(lambda value: type(value) is int and value in BLOCK_SIZES, f"one of {quoted(BLOCK_SIZES)}"),
    "percentile": _check(
        lambda value: is_number(value) and 50 <= value <= 100, "a number from 50 to 100, such as 99.99"
    ),
    "max_float": _check(lambda value: is_number(value) and 0 <= value <= 100, "a percentage from 0 to 100, such as 5"),
    "max_batch": _check(lambda value: type(value) is int and 1 <= value < 2**31, "a whole number from 1 up, such as 8"),
    "output_mask": _check(lambda value: isinstance(value, str), "the name of an input"),
    "global_scale": _RANGE,
    "amax": _RANGE,
    "weight_bits": _BITS,
    "activation_bits": _BITS,
    "static_scales": _SWITCH,
    "per_tensor_weights": _SWITCH,
    "refresh_weight_scales": _SWITCH,
    "all_tensors": _SWITCH,
    "asymmetric": _SWITCH,
    "full_range_weights": _SWITCH,
    "set_aside": _SWITCH,
    "quantize": _SWITCH,
    "after_calibration": _SWITCH,
}
