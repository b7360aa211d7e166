"""The user's choices for one quantization."""

from collections.abc import Sequence
from dataclasses import InitVar, asdict, dataclass, fields, replace
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typing_extensions import Self

from onnxq.errors import Error, quoted
from onnxq.files import PathLike
from onnxq.options import validation
from onnxq.options.override import METHODS, Override, override_of
from onnxq.options.toml import read_recipe
from onnxq.targets import TARGETS, target_named
from onnxq.targets.formats import BLOCK_SIZES, FORMATS

if TYPE_CHECKING:
    from onnxq.targets.formats.base import LayerFormat

KL_VARIANTS = ("tensorrt", "tvm")
REFINEMENTS = ("best", "full", "fast", "none")
WEIGHT_SCALES = ("max", "mse", "power2")
_NAME_LISTS = ("exclude", "include", "exclude_op", "quantize_tensor", "judge_output")
_SWITCHES = (
    *("per_tensor_weights", "refresh_weight_scales", "all_tensors", "asymmetric", "set_aside"),
    *("static_scales", "full_range_weights"),
)
# Every recipe that onnxq has written lists these. An option added later must stay out, as older files lack it.
_ALWAYS_WRITTEN = frozenset(
    ("target", "method", "percentile", "kl_variant", "global_scale", "weight_scale", "weight_bits", "activation_bits")
) | {"per_tensor_weights", "refresh_weight_scales", "all_tensors", "asymmetric", "set_aside"}
_EVERY_OPTION = "*"


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The options of one quantization, named as their flags are. None takes the default that suits the rest."""

    _given: InitVar[tuple[str, ...]] = ()
    """The options that were passed. It is no field, so `asdict` leaves it out, but `replace` passes it on."""
    target: str = "tensorrt"
    format: str = "int8"
    block_size: int = 64
    """The input channels that share a scale in an INT4 weight."""
    method: str = "auto"
    percentile: float = 99.99
    kl_variant: str = "tensorrt"
    global_scale: float = 8.0
    refine: str | None = None
    static_scales: bool = False
    max_float: float = 5.0
    """The percentage of multiply-adds that refinement may leave in float, where the result is poor without that."""
    remainder: str | None = None
    weights: str | None = None
    weight_scale: str = "max"
    per_tensor_weights: bool = False
    refresh_weight_scales: bool = False
    exclude: Sequence[str] = ()
    include: Sequence[str] = ()
    exclude_op: Sequence[str] = ()
    quantize_tensor: Sequence[str] = ()
    all_tensors: bool = False
    asymmetric: bool = False
    full_range_weights: bool = False
    """For the onnxruntime target, on a CPU whose integer products cannot saturate."""
    max_batch: int | None = None
    """The largest batch in the shapes that TensorRT builds for."""
    weight_bits: int = 8
    activation_bits: int = 8
    output_mask: str | None = None
    judge_output: Sequence[str] = ()
    set_aside: bool = False
    """Keep some samples out of calibration to judge on, even where nothing is searched."""
    overrides: Sequence[Any] = ()
    """Dicts with the keys of a recipe file's `[[override]]`."""

    def __new__(cls, *_: Any, **options: Any) -> Self:
        """Note which options were passed, which `__init__` cannot tell from their defaults."""
        # `replace` passes its changes, and then all else in the order of declaration, where `_given` is first.
        passed = set(takewhile(lambda name: name != "_given", options))
        passed = {_EVERY_OPTION} if passed >= _ALWAYS_WRITTEN else passed
        recipe = super().__new__(cls)
        object.__setattr__(recipe, "_given", tuple(sorted(passed.union(options.get("_given", ())))))
        return recipe

    def __post_init__(self, _given: tuple[str, ...]) -> None:
        validation.make_plain(self)
        target = target_named(self.target)
        validation.require_choice("format", self.format, FORMATS)
        if type(self.block_size) is not int or self.block_size not in BLOCK_SIZES:
            raise Error(f"block_size: got {self.block_size!r}, expected one of {quoted(BLOCK_SIZES)}")
        validation.require_choice("method", self.method, METHODS)
        validation.require_choice("kl_variant", self.kl_variant, KL_VARIANTS)
        validation.require_choice("weight_scale", self.weight_scale, WEIGHT_SCALES)
        for option, value, choices in (
            ("refine", self.refine, REFINEMENTS),
            (f"remainder for the target {self.target!r}", self.remainder, target.remainders),
            (f"weights for the target {self.target!r}", self.weights, target.weight_forms),
        ):
            if value is not None:
                validation.require_choice(option, value, choices)
        if not validation.is_number(self.percentile) or not 50 <= self.percentile <= 100:
            raise Error(f"percentile: got {self.percentile!r}, expected a number from 50 to 100, such as 99.99")
        if not validation.is_number(self.max_float) or not 0 <= self.max_float <= 100:
            raise Error(f"max_float: got {self.max_float!r}, expected a percentage from 0 to 100, such as 5")
        if self.max_batch is not None and (type(self.max_batch) is not int or not 1 <= self.max_batch < 2**31):
            raise Error(f"max_batch: got {self.max_batch!r}, expected a whole number from 1 up, such as 8")
        validation.require_range("global_scale", self.global_scale)
        validation.require_bits("weight_bits", self.weight_bits)
        validation.require_bits("activation_bits", self.activation_bits)
        for option in _SWITCHES:
            validation.require_switch(option, getattr(self, option))
        if not isinstance(self.output_mask, str | None):
            raise Error(f"output_mask: got {self.output_mask!r}, expected the name of an input")
        for option in _NAME_LISTS:
            given = getattr(self, option)
            names = tuple(given) if isinstance(given, list | tuple) else (given,)
            if not all(isinstance(name, str) for name in names):
                raise Error(f"{option}: got {given!r}, expected a list of names")
            object.__setattr__(self, option, names)
        if not isinstance(self.overrides, list | tuple):
            raise Error(f"overrides: got {self.overrides!r}, expected a list. In TOML, write [[override]]")
        object.__setattr__(self, "overrides", tuple(map(override_of, self.overrides)))
        for settings in (self, *self.overrides):
            require_runnable(self.target, settings.format or self.format)
            target.require_integers(self.asymmetric, settings.weight_bits or 8, settings.activation_bits or 8)

    @property
    def formats(self) -> list["LayerFormat"]:
        """The job's format, and then the others that overrides name."""
        return formats_in(self)

    def __eq__(self, other: object) -> bool:
        """Equal recipes give equal models. A default that was given is not one left out: it wins over a table."""
        return _meaning(self) == _meaning(other) if isinstance(other, Recipe) else NotImplemented

    @staticmethod
    def load(path: PathLike, **changes: Any) -> "Recipe":
        """Read a TOML recipe. `changes` win over it, and lists of names add to its own."""
        recipe = read_recipe(Path(path), changes, Recipe, override_of)
        return replace(recipe, **{option: getattr(recipe, option) for option in changes})  # so that they are named


def require_runnable(target: str, layer_format: str) -> None:
    """Refuse a format that a target cannot run."""
    if layer_format not in (own := target_named(target).formats):
        other = next(name for name in TARGETS if layer_format in target_named(name).formats)
        raise Error(
            f"format: got {layer_format!r}, expected one that the target {target!r} runs: {quoted(own)}. "
            f"For {layer_format.upper()}, use --target {other}"
        )


def formats_in(recipe: Recipe) -> list["LayerFormat"]:
    """The recipe's format, and then the others that its overrides name."""
    names = dict.fromkeys(one.format for one in (recipe, *recipe.overrides) if one.format)
    return [target_named(recipe.target).formats[name] for name in names]


def is_given(recipe: Recipe, option: str) -> bool:
    """Whether the user gave an option a value, even its default one: by a flag, in a file or in Python."""
    is_listed = _EVERY_OPTION in vars(recipe)["_given"]
    return is_named(recipe, option) or getattr(recipe, option) != (None if is_listed else getattr(Recipe, option))


def is_named(recipe: Recipe, option: str) -> bool:
    """Whether an option was given on its own, and not just by a recipe that lists them all, as onnxq's own do."""
    return option in vars(recipe)["_given"] and getattr(recipe, option) is not None


def _meaning(recipe: Recipe) -> list[tuple[Any, bool, bool]]:
    """All that a job can tell of each option: its value, whether it was given, and whether as a default by name."""
    meaning = []
    for option in fields(Recipe):
        value = getattr(recipe, option.name)
        is_named_default = is_named(recipe, option.name) and value == option.default
        meaning.append((value, is_given(recipe, option.name), is_named_default))
    return meaning


def with_defaults(recipe: Recipe | None, has_data: bool = True, scales_given: bool = False) -> Recipe:
    """The recipe with every None replaced by what it stands for. Like a file that onnxq writes, it gives all."""
    recipe = checked_recipe(recipe)
    target = target_named(recipe.target)
    formats = formats_in(recipe)
    quantizes = any(one.quantizes_weights for one in formats)
    if recipe.refine not in (None, "none") and quantizes and not has_data:
        raise Error(f"--refine {recipe.refine} needs samples. Give --data, or use --refine none")
    refine = recipe.refine or ("full" if has_data and recipe.method == "auto" else "none")
    stays_wide = scales_given and all(one.quantizes_weights for one in formats)
    has_int8 = any(one.name == "int8" for one in formats)
    filled: dict[str, Any] = {
        "refine": refine if quantizes else "none",
        "remainder": recipe.remainder or ("fp32" if stays_wide else target.remainders[0]),
        "weights": recipe.weights or (target.weight_forms[0] if has_int8 else None),
    }
    return Recipe(**{field.name: getattr(recipe, field.name) for field in fields(Recipe)} | filled)


def checked_recipe(recipe: Recipe | None) -> Recipe:
    """The recipe that the API was given, or the default one."""
    if not isinstance(recipe, Recipe | None):
        raise Error(f"recipe: got {type(recipe).__name__}, expected an onnxq.Recipe")
    return recipe or Recipe()


def recipe_json(recipe: Recipe) -> dict[str, Any]:
    """A recipe as plain data, as the scale table and the TOML file hold it."""
    entries = {key: list(value) if isinstance(value, tuple) else value for key, value in asdict(recipe).items()}
    defaults = {field.name: field.default for field in fields(Override)}
    entries["overrides"] = [{k: v for k, v in entry.items() if v is not defaults[k]} for entry in entries["overrides"]]
    return entries
