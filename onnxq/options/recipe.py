"""The options that the user gave for one quantization."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxq.errors import Error
from onnxq.files import PathLike
from onnxq.options import validation
from onnxq.options.override import override_of
from onnxq.options.settings import Settings, default_settings
from onnxq.options.toml import read_recipe

# Every recipe that onnxq has written lists these. An option added later must stay out, as older files lack it.
_ALWAYS_WRITTEN = frozenset(
    {
        "target",
        "method",
        "percentile",
        "kl_variant",
        "global_scale",
        "weight_scale",
        "weight_bits",
        "activation_bits",
        "per_tensor_weights",
        "refresh_weight_scales",
        "all_tensors",
        "asymmetric",
        "set_aside",
    }
)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The options of one quantization, named as their flags are.

    None, or an empty list, means that an option is not given. It then takes a saved table's value, or its default.
    A recipe is only its values, so equal recipes give equal models.
    """

    target: str | None = None
    format: str | None = None
    block_size: int | None = None
    method: str | None = None
    percentile: float | None = None
    kl_variant: str | None = None
    global_scale: float | None = None
    refine: str | None = None
    static_scales: bool | None = None
    max_float: float | None = None
    remainder: str | None = None
    weights: str | None = None
    weight_scale: str | None = None
    per_tensor_weights: bool | None = None
    refresh_weight_scales: bool | None = None
    exclude: Sequence[str] = ()
    include: Sequence[str] = ()
    exclude_op: Sequence[str] = ()
    quantize_tensor: Sequence[str] = ()
    all_tensors: bool | None = None
    asymmetric: bool | None = None
    full_range_weights: bool | None = None
    prefer: str | None = None
    max_batch: int | None = None
    weight_bits: int | None = None
    activation_bits: int | None = None
    output_mask: str | None = None
    judge_output: Sequence[str] = ()
    set_aside: bool | None = None
    overrides: Sequence[Any] = ()
    """Dicts with the keys of a recipe file's `[[override]]`."""

    def __post_init__(self) -> None:
        validation.make_plain(self)
        for option in validation.NAME_LISTS:
            object.__setattr__(self, option, validation.names_of(option, getattr(self, option)))
        if not isinstance(self.overrides, list | None):
            raise Error(f"overrides: got {self.overrides!r}, expected a list. In TOML, write [[override]]")
        object.__setattr__(self, "overrides", tuple(map(override_of, self.overrides or ())))
        given = given_options(self)
        validation.require_valid(given)
        Settings(**given)  # it refuses what the target cannot run

    @staticmethod
    def load(path: PathLike, **changes: Any) -> "Recipe":
        """Read a TOML recipe. `changes` win over it, and lists of names add to its own."""
        return read_recipe(Path(path), changes, Recipe, override_of)


def given_options(recipe: Recipe) -> dict[str, Any]:
    """The options that have a value."""
    return {option: value for option, value in vars(recipe).items() if value is not None and value != ()}


def lists_every_option(recipe: Recipe) -> bool:
    """Whether it is like the recipes that onnxq writes, which list the defaults too."""
    return given_options(recipe).keys() >= _ALWAYS_WRITTEN


def requested_options(recipe: Recipe) -> dict[str, Any]:
    """The options that the user chose. A recipe that onnxq wrote lists them all, so there a default is no choice."""
    given = given_options(recipe)
    if not lists_every_option(recipe):
        return given
    defaults = default_settings(given["target"])
    return {option: value for option, value in given.items() if value != getattr(defaults, option)}
