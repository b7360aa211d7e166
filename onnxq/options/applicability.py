"""Where each option applies.

An option that would do nothing gets a warning with the reason and the fix, and takes the value that is really in
effect, so that no file records it. One that a format has no use for is refused instead: see `format_options.py`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnxq.options.job import Job, OpenScales
from onnxq.options.recorded import weight_rows
from onnxq.options.settings import Settings
from onnxq.storage.build_profile import batch_axes
from onnxq.targets import target_named

OWN_SCALES = "the model's own Q/DQ nodes are kept as they are. Run `onnxq strip` first to quantize it anew"
FROZEN_WEIGHTS = "the table's weight scales are frozen. Add --refresh-weight-scales to choose them again"
FROZEN_RANGES = "the table's activation scales are frozen. Calibrate with --data and no --scales to choose them again"
UNREAD_BY_SENSITIVITY = ("refresh_weight_scales", "all_tensors", "remainder", "max_float")
"""These get a warning from `sensitivity` in any format."""
_SAVED_RANGES = "saved scales or statistics leave refinement only the weights and biases"
_RANGE_OPTIONS = ("method", "percentile", "kl_variant", "global_scale")
_WEIGHT_OPTIONS = ("weight_bits", "per_tensor_weights", "weight_scale", "full_range_weights", "prefer", "block_size")


@dataclass(frozen=True)
class Rule:
    """A case in which some options have nothing to decide."""

    options: Sequence[str]
    holds: Callable[..., object]
    """A function of the job and its settings. After planning, it also gets the `OpenScales`."""
    reason: str
    """For the warning. `{target}` stands for the target's name."""
    instead: object = None
    """The value that they take. By default it is the table's, or else the option's default."""
    effect: str = "does nothing"
    keeps_value: bool = False
    """True where the option may yet matter, and so stays recorded."""


def _is_tensorrt(settings: Settings) -> bool:
    return target_named(settings.target).is_tensorrt


def _has_saved_ranges(job: Job) -> bool:
    return job.table is not None or job.has_stats


def _table_has_every_weight(job: Job) -> bool:
    """A table that lists the float layers is of a whole model."""
    return job.table is not None and job.table.float_layers is not None and bool(weight_rows(job.table))


def _refines_weights_only(settings: Settings) -> bool:
    return settings.refine != "none" and not any(one.quantizes_activations for one in settings.formats)


BEFORE_PLANNING = (
    # By command
    Rule(["refresh_weight_scales"], lambda job, _: job.command == "plan", "`plan` applies no table"),
    Rule(
        ["refresh_weight_scales", "all_tensors"],
        lambda job, _: job.command == "sensitivity",
        "`sensitivity` uses no table",
    ),
    Rule(["max_batch"], lambda job, _: job.command == "sensitivity", "`sensitivity` builds nothing"),
    Rule(
        ["remainder"],
        lambda job, settings: job.command == "sensitivity" and settings.remainder != "fp32",
        "`sensitivity` measures with an FP32 remainder",
    ),
    Rule(
        ["max_float"],
        lambda job, _: job.command == "sensitivity",
        "`sensitivity` ranks every layer quantized",
        instead=0.0,
    ),
    # By what the job is given
    Rule(["set_aside"], lambda job, _: not job.has_data, "there is no --data to set samples aside from"),
    Rule(
        ["output_mask", "judge_output"],
        lambda job, _: not job.has_data and not job.has_eval_data and job.table is None,
        "there are no samples to judge on",
        keeps_value=True,
    ),
    # This cannot wait for the plan: these options change the prepared model, which the table must fit.
    Rule(
        _WEIGHT_OPTIONS,
        lambda job, settings: _table_has_every_weight(job) and not settings.refresh_weight_scales,
        FROZEN_WEIGHTS,
    ),
    # By refinement
    Rule(
        ["static_scales", "max_float"],
        lambda _, settings: settings.refine == "none",
        "it is about refinement, and there is none",
    ),
    Rule(["static_scales", "max_float"], lambda job, _: _has_saved_ranges(job), _SAVED_RANGES),
    Rule(
        ["refine"],
        lambda job, settings: _has_saved_ranges(job) and settings.refine == "best",
        _SAVED_RANGES,
        instead="full",
    ),
    Rule(
        ["weight_scale"],
        lambda _, settings: _refines_weights_only(settings),
        "refinement searches for the blocks' ranges, and uses it only if that fails. Add --refine none",
        effect="most likely does nothing",
        keeps_value=True,
    ),
    # By target
    Rule(
        ["static_scales"],
        lambda job, settings: not settings.has_per_token_scales(job.source),
        "this model and format get no per-token scales on the target {target}",
    ),
    Rule(
        ["full_range_weights"],
        lambda _, settings: _is_tensorrt(settings),
        "the target {target} always gets the full range",
        instead=False,
    ),
    Rule(
        ["prefer"],
        lambda _, settings: _is_tensorrt(settings),
        "the target {target} always gets per-token scales and weights of the full range",
        instead="speed",
    ),
    Rule(
        ["max_batch"],
        lambda _, settings: not _is_tensorrt(settings),
        "it is for TensorRT's build, and the target is {target}",
    ),
    Rule(
        ["max_batch"],
        lambda job, _: not batch_axes(job.source),
        "no input has a dynamic axis 0. Export the model with a dynamic batch",
    ),
)


def _when_frozen(options: Sequence[str], is_open: Callable[[OpenScales], object], by_table: str) -> list[Rule]:
    """The rules for options whose scales are all frozen: by a table, or else by the model's own Q/DQ nodes."""
    return [
        Rule(options, lambda job, _, scales: job.table is not None and not is_open(scales), by_table),
        Rule(options, lambda job, _, scales: job.source_is_quantized and not is_open(scales), OWN_SCALES),
    ]


def _when_no_range_uses(option: str, *methods: str) -> Rule:
    return Rule(
        [option],
        lambda job, _, scales: not any(method in scales.methods for method in methods),
        f"no activation's range comes from that method. Add --method {methods[0]}",
    )


def _overrides_choose_every_range(job: Job, settings: Settings, scales: OpenScales) -> bool:
    is_plain_job = job.table is None and not job.source_is_quantized
    return is_plain_job and scales.has_activations and settings.method not in scales.methods


def _searches_every_range(job: Job, settings: Settings, scales: OpenScales) -> bool:
    return job.table is None and settings.refine != "none" and "percentile" not in scales.methods


AFTER_PLANNING = (
    *_when_frozen(_RANGE_OPTIONS, lambda scales: scales.methods, FROZEN_RANGES),
    *_when_frozen(["activation_bits"], lambda scales: scales.has_activations, FROZEN_RANGES),
    *_when_frozen(["asymmetric"], lambda scales: scales.has_activations or scales.has_weights, FROZEN_RANGES),
    *_when_frozen(_WEIGHT_OPTIONS, lambda scales: scales.has_weights, FROZEN_WEIGHTS),
    Rule(
        ["refine"],
        lambda job, settings, scales: job.source_is_quantized and settings.refine != "none" and not scales.has_work,
        OWN_SCALES,
    ),
    Rule(
        ["remainder", "weights"],
        lambda job, _, scales: job.source_is_quantized and scales.is_finished,
        "onnxq has already finished this model for that target. Quantize its source again",
    ),
    Rule(["method"], _overrides_choose_every_range, "overrides choose every activation's range"),
    Rule(
        ["method"],
        lambda job, settings, _: job.table is not None and settings.all_tensors,
        FROZEN_RANGES,
        effect="applies only to the rows that --all-tensors adds",
        keeps_value=True,
    ),
    _when_no_range_uses("kl_variant", "kl"),
    _when_no_range_uses("global_scale", "global"),
    _when_no_range_uses("percentile", "percentile", "auto"),  # auto falls back on the percentile
    Rule(
        ["percentile"],
        _searches_every_range,
        "refinement searches for the ranges, and uses it only if that fails. Add --method percentile",
        effect="most likely does nothing",
        keeps_value=True,
    ),
)
