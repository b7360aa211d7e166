"""Refusing the options that a job's formats have no use for. Each format lists its own, as `LayerFormat.options`."""

from collections.abc import Sequence

from onnxq.errors import Error, quoted
from onnxq.options.recipe import Recipe, requested_options
from onnxq.options.settings import Settings
from onnxq.targets import target_named
from onnxq.targets.formats import spelled
from onnxq.targets.formats.base import LayerFormat

_OF_EVERY_FORMAT = ("exclude", "exclude_op", "max_batch", "output_mask", "judge_output")
_WITHOUT_FLAG = ("set_aside", "overrides", "amax")
_UNCHECKED = ("target", "format", *_OF_EVERY_FORMAT, *_WITHOUT_FLAG)


def require_applicable(recipe: Recipe, settings: Settings, unread: Sequence[str]) -> None:
    """Refuse an option that none of the job's formats has a use for. The command itself drops those in `unread`."""
    for option, value in requested_options(recipe).items():
        if value and option not in (*_UNCHECKED, *unread):
            _require_use(settings.formats, option, value, flag_for(option))
    for override in recipe.overrides:
        formats = [target_named(settings.target).formats[override.format]] if override.format else settings.formats
        for option, value in override.given.items():
            if option not in ("quantize", "format"):
                _require_use(formats, option, value, f"{option} in {override.label}")
    if recipe.remainder == "fp32" and "remainder" not in unread and has_fp16_layers(settings):
        raise Error(
            "got --remainder fp32, and layers whose format is fp16 are part of the remainder. Drop one of the two"
        )


def has_fp16_layers(settings: Settings) -> bool:
    """Whether one of the job's formats quantizes nothing, and leaves its layers to the remainder."""
    return not all(layer_format.quantizes_weights for layer_format in settings.formats)


def flag_for(option: str) -> str:
    """An option as it is typed."""
    return f"--{option.replace('_', '-')}"


def _require_use(formats: Sequence[LayerFormat], option: str, value: object, label: str) -> None:
    allowed = [layer_format.options[option] for layer_format in formats if option in layer_format.options]
    if any(choices is None or value in choices for choices in allowed):
        return
    names = spelled(layer_format.name for layer_format in formats)
    if allowed:
        raise Error(f"{label}: got {value!r}, expected one that applies to {names}: {quoted(allowed[0] or ())}")
    usable = [name for layer_format in formats for name in layer_format.options if name not in _WITHOUT_FLAG]
    flags = ", ".join(map(flag_for, dict.fromkeys([*usable, *_OF_EVERY_FORMAT])))
    raise Error(f"{label} does not apply to {names}. Drop it, or choose another --format. These apply: {flags}")
