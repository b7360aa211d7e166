"""The options of one job, with a value for each. The passes read only these, never the user's `Recipe`."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from onnxq.errors import Error, quoted
from onnxq.options.override import Override
from onnxq.options.validation import NAME_LISTS, require_choice
from onnxq.targets import TARGETS, target_named

if TYPE_CHECKING:  # `--help` reads this file, and onnx takes long to import
    from onnxq.graph.ir import Model

if TYPE_CHECKING:
    from onnxq.targets.formats.base import LayerFormat


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Every option.

    The values here are the defaults of a job with no samples. Those that depend on the job, such as `refine` and
    `remainder`, are chosen in `resolve.py`.
    """

    target: str = "tensorrt"
    format: str = "int8"
    block_size: int = 64
    """The input channels that share a scale in an INT4 weight."""
    method: str = "auto"
    percentile: float = 99.99
    kl_variant: str = "tensorrt"
    global_scale: float = 8.0
    refine: str = "none"
    static_scales: bool = False
    max_float: float = 5.0
    """The percentage of multiply-adds that refinement may leave in float to mend a poor result."""
    remainder: str = "fp32"
    weights: str | None = None
    """How INT8 weights are stored. None where no layer is INT8."""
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
    prefer: str = "speed"
    """For the onnxruntime target. "accuracy" gives products per-token scales and unsigned weights of the full range."""
    max_batch: int | None = None
    """The largest batch in the shapes that TensorRT builds for."""
    weight_bits: int = 8
    activation_bits: int = 8
    output_mask: str | None = None
    judge_output: Sequence[str] = ()
    set_aside: bool = False
    """Keep some samples out of calibration to judge on, even where nothing is searched."""
    overrides: Sequence[Override] = ()

    def __post_init__(self) -> None:
        """Refuse what the target cannot run."""
        for option in (*NAME_LISTS, "overrides"):  # so that equal settings compare equal
            object.__setattr__(self, option, tuple(getattr(self, option)))
        target = target_named(self.target)
        require_choice(f"remainder for the target {self.target!r}", self.remainder, target.remainders)
        if self.weights is not None:
            require_choice(f"weights for the target {self.target!r}", self.weights, target.weight_forms)
        require_runnable(self.target, self.format)
        target.require_integers(self.asymmetric, self.weight_bits, self.activation_bits)
        for override in self.overrides:
            require_runnable(self.target, override.format or self.format)
            target.require_integers(self.asymmetric, override.weight_bits or 8, override.activation_bits or 8)

    @property
    def formats(self) -> list["LayerFormat"]:
        """The job's format, and then the others that overrides name."""
        names = [self.format, *(override.format for override in self.overrides if override.format)]
        return [target_named(self.target).formats[name] for name in dict.fromkeys(names)]

    def has_per_token_scales(self, model: "Model") -> bool:
        """Whether the formats and the target allow them in this model."""
        has_format = any(layer_format.has_per_token_scales for layer_format in self.formats)
        is_affordable = self.prefer == "accuracy" or target_named(self.target).affords_per_token_scales(model)
        return has_format and is_affordable

    def to_json(self) -> dict[str, Any]:
        """As plain data, as the scale table and a written recipe hold them."""
        return options_json(self)


def options_json(options: Any) -> dict[str, Any]:
    """The fields of a `Settings` or a `Recipe` as plain data."""
    entries = {}
    for field in fields(options):
        value = getattr(options, field.name)
        entries[field.name] = list(value) if isinstance(value, tuple) else value
    entries["overrides"] = [override.to_json() for override in options.overrides]
    return entries


def default_settings(target: str) -> Settings:
    """The settings of an INT8 job with samples and no options."""
    rules = target_named(target)
    return Settings(target=target, refine="full", remainder=rules.remainders[0], weights=rules.weight_forms[0])


def require_runnable(target: str, layer_format: str) -> None:
    """Refuse a format that a target cannot run."""
    runnable = target_named(target).formats
    if layer_format not in runnable:
        other = next(name for name in TARGETS if layer_format in target_named(name).formats)
        raise Error(
            f"format: got {layer_format!r}, expected one that the target {target!r} runs: {quoted(runnable)}. "
            f"For {layer_format.upper()}, use --target {other}"
        )
