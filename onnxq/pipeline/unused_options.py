"""Finding what a plan leaves for options to decide, and dropping the options, names and overrides that do nothing.

The rules for whole options are in `options/applicability.py`. Those here are about single nodes and tensors.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from onnxq.errors import quoted
from onnxq.graph.ir import Node
from onnxq.graph.layers import QUANTIZER_OPS
from onnxq.options.applicability import FROZEN_RANGES, FROZEN_WEIGHTS, OWN_SCALES
from onnxq.options.format_options import flag_for
from onnxq.options.job import Job, OpenScales
from onnxq.options.override import Override
from onnxq.options.recipe import lists_every_option
from onnxq.options.resolve import Resolved
from onnxq.options.settings import Settings
from onnxq.passes.candidate import PlannedModel
from onnxq.passes.plan.selection import user_choices
from onnxq.storage.metadata import read_metadata

_AS_OVERRIDE: dict[str, Callable[[str], Override]] = {
    "include": lambda name: Override(nodes=name, quantize=True),
    "exclude": lambda name: Override(nodes=name, quantize=False),
    "exclude_op": lambda name: Override(op=name, quantize=False),
    "quantize_tensor": lambda name: Override(tensor=name, quantize=True),
}
_REWRITTEN = (
    "the table smooths or centres that tensor, or divides its rows, which changes its range. "
    "Use a table made with --refine none"
)


def without_unused(options: Resolved, planned: PlannedModel) -> Resolved:
    """The options without all that has nothing to decide under this plan, each with a warning."""
    review = _Review(planned, options.job)
    options = options.after_planning(review.open_scales())
    options = _without_unused_names(options, review)
    return _without_unused_overrides(options, review)


@dataclass(frozen=True)
class _Reach:
    """What an override is about."""

    nodes: set[str]
    tensors: list[str]
    """The activations that get a quantizer."""


class _Review:
    """A plan, as far as it decides whether an option has an effect."""

    def __init__(self, planned: PlannedModel, job: Job) -> None:
        plan = planned.plan
        frozen = planned.frozen
        self._planned = planned
        self._job = job
        self._open_groups = [group for group in plan.groups if frozen.activations.keys().isdisjoint(group.tensors)]
        self._open_tensors = {name for group in self._open_groups for name in group.tensors}
        self._open_weights = plan.weights.keys() - frozen.weights.keys()
        self._quantized = {layer.name for layer in plan.layers if layer.is_quantized}
        self._adds_quantizers = bool(plan.sites or plan.weights)

    def open_scales(self) -> OpenScales:
        settings = self._planned.settings
        table = self._job.table
        methods = {group.method for group in self._open_groups if group.amax is None}
        adds_rows = settings.all_tensors and not (table is not None and table.recipe.get("all_tensors"))
        if adds_rows:
            methods.add(settings.method)
        is_for_target = read_metadata(self._planned.model).get("target") == settings.target
        return OpenScales(
            methods=methods,
            has_activations=bool(self._open_tensors) or adds_rows,
            has_weights=bool(self._open_weights),
            has_work=bool(self._planned.plan.weights or self._open_tensors),
            is_finished=is_for_target and not self._adds_quantizers,
        )

    def unused_settings(self, override: Override) -> dict[str, str]:
        """Each setting of an override that has nothing to decide, with the reason."""
        has_given_scales = self._job.table is not None or self._job.source_is_quantized
        if override.given.keys() == {"quantize"} and not has_given_scales:
            return {}  # the summary gives the reason for each float layer, and a tensor with no pair is an error
        reach = self._reach(override)
        checks: dict[str, Callable[[], str | None]] = {
            "quantize": lambda: self._why_not_placed(override, reach),
            "format": lambda: self._why_no_format(reach),
            "weight_bits": lambda: self._why_no_weight(reach),
            "method": lambda: self._why_no_range(reach),
            "amax": lambda: self._why_no_amax(override, reach),
            "activation_bits": lambda: self._why_no_range(reach),
        }
        reasons = {key: check() for key, check in checks.items() if key in override.given}
        return {key: reason for key, reason in reasons.items() if reason is not None}

    def frozen_tensors(self, override: Override) -> list[str]:
        """The source's tensors that an override is about, but whose scales stay frozen."""
        tensors = self._planned.model.tensors()
        frozen = [name for name in self._reach(override).tensors if name not in self._open_tensors]
        return [tensors[name].origin or name for name in frozen]

    def _reach(self, override: Override) -> _Reach:
        subject = Override(nodes=override.nodes, op=override.op, tensor=override.tensor, quantize=True)
        choices = user_choices(self._planned.model, Settings(overrides=(subject,)))
        named, _ = choices.ranges[0]
        readers = {node.name for node in named if isinstance(node, Node)}
        tensors = [
            name
            for name, sites in self._planned.plan.sites.items()
            if name == override.tensor or any(site.node in readers for site in sites)
        ]
        return _Reach({node.name for node in choices.nodes}, tensors)

    def _why_not_placed(self, override: Override, reach: _Reach) -> str | None:
        quantized = reach.nodes & self._quantized
        if override.quantize:
            if self._job.table is not None and not reach.tensors and not quantized:
                return "the table has no scale for it, or leaves it in float. Calibrate with --data and no --scales"
            return None
        if not self._job.source_is_quantized:
            return None
        tensor = self._planned.model.tensors().get(override.tensor or "")
        if tensor is not None and not reach.nodes:
            stays_quantized = all(node.op in QUANTIZER_OPS for node in tensor.readers)
        else:
            stays_quantized = bool(quantized) and (quantized == reach.nodes or not self._adds_quantizers)
        return OWN_SCALES if stays_quantized else None

    def _why_no_format(self, reach: _Reach) -> str | None:
        if any(layer.name in reach.nodes and not layer.given for layer in self._planned.plan.layers):
            return None
        return OWN_SCALES if self._quantized & reach.nodes else "it matches no layer"

    def _why_no_weight(self, reach: _Reach) -> str | None:
        if self._open_weights & reach.nodes:
            return None
        if self._planned.plan.weights.keys() & reach.nodes:
            return FROZEN_WEIGHTS
        if self._job.source_is_quantized and self._quantized & reach.nodes:
            return OWN_SCALES
        return "it matches no quantized layer with a weight"

    def _why_no_range(self, reach: _Reach) -> str | None:
        if self._open_tensors.intersection(reach.tensors):
            return None
        if reach.tensors and self._job.table is not None:
            return FROZEN_RANGES
        if self._job.source_is_quantized and (reach.tensors or self._quantized & reach.nodes):
            return OWN_SCALES
        return "it matches no activation that gets a quantizer. `onnxq plan` lists those that do"

    def _why_no_amax(self, override: Override, reach: _Reach) -> str | None:
        reason = self._why_no_range(reach)
        if reason is None:
            return None
        tensors = self._planned.model.tensors()
        rewritten = {tensor.origin for tensor in tensors.values() if tensor.origin}
        if override.tensor in rewritten or any(tensors[name].origin for name in reach.tensors):
            return _REWRITTEN
        return reason


def _without_unused_names(options: Resolved, review: _Review) -> Resolved:
    """Without the patterns and names of --include and its like that change nothing."""
    warnings = list(options.warnings)
    kept: dict[str, Any] = {}
    for option, as_override in _AS_OVERRIDE.items():
        kept[option] = ()
        for name in getattr(options.settings, option):
            is_inherited = name in options.job.recorded.get(option, ())
            unused = {} if is_inherited else review.unused_settings(as_override(name))
            if unused:
                warnings.append(f"{flag_for(option)} {name!r} does nothing: {unused['quantize']}")
            else:
                kept[option] += (name,)
    return replace(options, settings=replace(options.settings, **kept), warnings=tuple(warnings))


def _without_unused_overrides(options: Resolved, review: _Review) -> Resolved:
    """Without the overrides' settings that change nothing. An override with none left goes too."""
    warnings = list(options.warnings)
    inherited = set(options.job.recorded.get("overrides", ()))
    kept = []
    for override in options.settings.overrides:
        if override.after_calibration or override in inherited:
            kept.append(override)
            continue
        unused = review.unused_settings(override)
        warnings += [f"{key} in {override.label} does nothing: {reason}" for key, reason in unused.items()]
        sets_range = override.amax and "amax" not in unused and not lists_every_option(options.recipe)
        if sets_range and (frozen := review.frozen_tensors(override)):
            warnings.append(f"amax in {override.label} does nothing for {quoted(frozen, 3)}, whose scales are frozen")
        if override.given.keys() - unused.keys():
            cleared: dict[str, Any] = dict.fromkeys(unused)
            kept.append(replace(override, **cleared))
    return replace(options, settings=replace(options.settings, overrides=tuple(kept)), warnings=tuple(warnings))
