"""Where refinement cuts a model into sections."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import accumulate

from onnxq.graph.ir import Node, Tensor
from onnxq.graph.layers import Layer
from onnxq.graph.per_token import row_scaling
from onnxq.graph.sections import Places, Sections
from onnxq.passes.candidate import PlannedModel
from onnxq.refine.measuring.layer_inputs import tunable_layers
from onnxq.refine.measuring.statistics import covariance_bytes

SECTION_BYTES = 1 << 27
"""About how much one section's weights and covariances take."""


def sections_that_fit(planned: PlannedModel) -> Sections | None:
    """Sections that can each be fitted alone, or None if the whole model is small enough."""
    layers = tunable_layers(planned.model, planned.plan)
    sizes = {layer.node.name: layer.weight.nbytes + covariance_bytes(layer) for layer in layers}
    if sum(sizes.values()) <= 2 * SECTION_BYTES:
        return None
    return Sections(planned.model, partial(_cuts_by_size, planned, sizes))


def sections_by_depth(planned: PlannedModel, layers: list[Layer]) -> Sections:
    """Sections in which each of these layers reads one of the section's inputs, as far as the graph can be cut."""

    def cuts(places: Places) -> list[int]:
        allowed = set(places.allowed)
        starts = [0]
        for layer in sorted(layers, key=lambda layer: places.position_of[layer.node.name]):
            producer = layer.data.producer
            position = places.position_of[layer.node.name]
            if producer is not None and places.position_of[producer.name] >= starts[-1] and position in allowed:
                starts.append(position)
        return starts[1:]

    return Sections(planned.model, cuts)


def _cuts_by_size(planned: PlannedModel, sizes: dict[str, int], places: Places) -> list[int]:
    """A cut at the first place that separates nothing which belongs together, whenever a section is full."""
    open_spans = [0] * (places.count + 1)
    for names in _fitted_together(planned):
        positions = [places.position_of[name] for name in names]
        open_spans[min(positions) + 1] += 1
        open_spans[max(positions) + 1] -= 1
    separates = list(accumulate(open_spans))

    size_at = [0] * places.count
    for name, size in sizes.items():
        size_at[places.position_of[name]] += size
    size_before = [0, *accumulate(size_at)]

    starts = [0]
    for position in places.allowed:
        is_full = size_before[position] - size_before[starts[-1]] >= SECTION_BYTES
        has_more = size_before[position] < size_before[-1]
        if is_full and has_more and not separates[position]:
            starts.append(position)
    return starts[1:]


def _fitted_together(planned: PlannedModel) -> Iterator[list[str]]:
    """Sets of nodes that share a scale, an input or a weight, or that form one layer's per-token scales."""
    plan = planned.plan
    for group in plan.groups:
        yield [site.node for name in group.tensors for site in plan.sites[name]]
    for sites in plan.inputs.values():
        yield [site.node for site in sites]

    nodes = planned.model.nodes_by_name()
    readers: dict[Tensor, list[Node]] = defaultdict(list)
    for lookup in plan.embeddings:
        readers[nodes[lookup].inputs[0]].append(nodes[lookup])
    for layer in plan.quantized_layers(planned.model):
        if layer.has_float_weight:
            readers[layer.weight_tensor].append(layer.node)
        scaling = row_scaling(layer.node)
        if scaling is not None:
            yield [scaling.div.name, scaling.mul.name]
    for sharing in readers.values():
        yield [node.name for node in sharing]
