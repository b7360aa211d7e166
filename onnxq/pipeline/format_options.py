"""Settling a job's format, and refusing the options that do not apply to it."""

from collections.abc import Iterator, Sequence
from dataclasses import fields, replace

from onnxq.errors import Error, quoted
from onnxq.graph.ir import Model
from onnxq.graph.quantizers import quantizer_formats
from onnxq.options.recipe import Recipe, formats_in, is_named, require_runnable, with_defaults
from onnxq.storage.metadata import read_metadata
from onnxq.targets import target_named
from onnxq.targets.formats import spelled
from onnxq.targets.formats.base import LayerFormat

_OF_EVERY_FORMAT = ("target", "format", "exclude", "exclude_op", "max_batch", "output_mask", "judge_output")
_WITHOUT_FLAG = ("set_aside", "overrides", "amax")
_OVERRIDE_SETTINGS = ("method", "amax", "weight_bits", "activation_bits")


def with_format_of(source: Model, recipe: Recipe) -> Recipe:
    """The recipe with the format of the source's own quantizers, if it has any."""
    own = quantizer_formats(source)
    for name in own:
        require_runnable(recipe.target, name)
    if not own or recipe.format in own:
        return recipe
    if is_named(recipe, "format") or recipe.format != Recipe.format:
        raise Error(
            f"got --format {recipe.format}, and {source.label} is already quantized in {spelled(own)}. "
            "Drop --format, or run `onnxq strip` first"
        )
    return replace(recipe, format=recorded if (recorded := read_metadata(source).get("format")) in own else own[0])


def require_applicable(asked: Recipe, settled: Recipe) -> None:
    """Refuse what the user asked for and none of the job's formats has a use for."""
    formats = formats_in(settled)
    for option, value in _wishes(asked):
        _require_among(formats, option, value, flag_for(option))
    for override in asked.overrides:
        own = [target_named(settled.target).formats[override.format]] if override.format else formats
        for option in _OVERRIDE_SETTINGS:
            if (value := getattr(override, option)) is not None:
                _require_among(own, option, value, f"{option} in {override.label}")
    if asked.remainder == "fp32" and not all(one.quantizes_weights for one in formats):
        raise Error(
            "got --remainder fp32, and layers whose format is fp16 are part of the remainder. Drop one of the two"
        )


def _wishes(asked: Recipe) -> Iterator[tuple[str, object]]:
    """The options that were given. A default that a written recipe only lists is no wish."""
    listed = with_defaults(Recipe(target=asked.target))
    for option in (x.name for x in fields(Recipe) if x.name not in (*_OF_EVERY_FORMAT, *_WITHOUT_FLAG)):
        value = getattr(asked, option)
        if value and (is_named(asked, option) or value != getattr(listed, option)):
            yield option, value


def _require_among(formats: Sequence[LayerFormat], option: str, value: object, label: str) -> None:
    allowed = [one.options[option] for one in formats if option in one.options]
    if any(choices is None or value in choices for choices in allowed):
        return
    names = spelled(one.name for one in formats)
    if allowed:
        raise Error(f"{label}: got {value!r}, expected one that applies to {names}: {quoted(allowed[0] or ())}")
    options = [x for one in formats for x in one.options if x not in _WITHOUT_FLAG] + list(_OF_EVERY_FORMAT[2:])
    flags = ", ".join(map(flag_for, dict.fromkeys(options)))
    raise Error(f"{label} does not apply to {names}. Drop it, or choose another --format. These apply: {flags}")


def flag_for(option: str) -> str:
    """An option as it is typed."""
    return f"--{option.replace('_', '-')}"
