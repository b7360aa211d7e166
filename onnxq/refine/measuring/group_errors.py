"""A candidate's rounding errors, sorted by the layer groups that cause them, for a `HarmMeter` to measure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnxq.numerics.float8_format import E4M3
from onnxq.passes.candidate import Candidate
from onnxq.passes.layer_groups import LayerGroup
from onnxq.passes.perturb import ErrorSource, InputError, WeightError
from onnxq.targets import target_named


@dataclass(frozen=True)
class GroupErrors:
    """The errors that leaving all of these layer groups in float removes."""

    errors: ErrorSource
    groups: frozenset[int]
    """Indices into the list of groups."""


def group_errors(candidate: Candidate, groups: Sequence[LayerGroup]) -> list[GroupErrors]:
    """One entry for each group, in order, and between them one for each set of groups that shares an error.

    Where a kernel quantizes its output, that error stays until the kernel's group and all its readers are float.
    """
    solution = candidate.solution
    group_of_layer = {name: index for index, group in enumerate(groups) for name in group.names}
    producing_group = _producing_groups(candidate, group_of_layer)
    errors: dict[frozenset[int], list[InputError | WeightError]] = {}
    for index, group in enumerate(groups):
        own_errors = errors.setdefault(frozenset([index]), [])
        for tensor, sites in group.sites.items():
            causes = {index}
            if tensor in producing_group:
                readers = [site.node for site in candidate.plan.sites[tensor] if site.node in group_of_layer]
                causes = {producing_group[tensor], *(group_of_layer[reader] for reader in readers)}
            scale = solution.activations[tensor]
            error = InputError(sites, scale.step, scale.ends, is_float8=scale.format == E4M3)
            errors.setdefault(frozenset(causes), []).append(error)
        for name in group.names:
            if name in solution.weights:
                own_errors.append(WeightError(name, solution.weights[name], solution.bias_shifts.get(name)))
    return [GroupErrors(found, indices) for indices, found in errors.items()]


def _producing_groups(candidate: Candidate, group_of_layer: Mapping[str, int]) -> dict[str, int]:
    """For each tensor that a layer's kernel quantizes as its output, that layer's group."""
    target = target_named(candidate.settings.target)
    formats = {layer.name: target.formats[layer.format] for layer in candidate.plan.layers}
    producers = {}
    for layer in candidate.plan.quantized_layers(candidate.model):
        name = layer.node.name
        output = formats[name].quantized_output(layer) if name in group_of_layer else None
        if output:
            producers[output.name] = group_of_layer[name]
    return producers
