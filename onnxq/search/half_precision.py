"""Finding the nodes that must stay FP32, by measuring what FP16's rounding in them costs at the outputs.

It is measured on the float model. In the quantized one, the least change makes later values round to other levels,
which would hide it.
"""

import math
from collections import deque
from collections.abc import Mapping, Sequence

from onnxq.evaluation.evaluator import Evaluator
from onnxq.graph.ir import FLOAT32, Model
from onnxq.passes.half.safety import float_inputs, safe_nodes
from onnxq.passes.half_rounding import EXACT_OPS, round_input, round_output
from onnxq.progress import bar
from onnxq.search.candidate import Candidate

_MOST_HALVINGS = 100
_LEAST_SHARE = 1 / 8  # of the allowed noise. Less than that is no one node's fault, and FP32 would gain little


def too_coarse_nodes(
    candidate: Candidate, magnitudes: Mapping[str, float], evaluator: Evaluator, allowed: float
) -> list[str]:
    """The nodes to keep in FP32, if rounding causes more than the `allowed` share of noise at the outputs.

    A group of neighbouring nodes is halved for as long as its rounding alone causes much of that.
    """
    model = candidate.model
    safe = safe_nodes(model, magnitudes)
    names = [node.name for node in model.nodes() if node in safe]

    def noise_of(some: Sequence[str]) -> float:
        noise = float(evaluator.noises(_rounding_in(candidate, some)).sum())
        return math.inf if math.isnan(noise) else noise

    if not names or (whole := noise_of(names)) <= allowed:
        return []
    # Some noise is there with no FP16 at all: float32's own, or that of quantizers which the source has.
    harmless = max(_LEAST_SHARE * allowed, 2 * noise_of([]))
    suspects = deque([(names, whole)] if whole > harmless else [])
    kept: set[str] = set()
    halvings = 0
    with bar("measuring FP16's rounding", "trials") as progress:
        while suspects:
            group, noise = suspects.popleft()
            middle = len(group) // 2
            if middle and halvings < _MOST_HALVINGS:
                front, back = group[:middle], group[middle:]
                front_noise = noise_of(front)
                # Noise adds up, so a harmless half leaves the rest to the other. A single node is always measured.
                is_implied = front_noise <= harmless and len(back) > 1
                back_noise = noise - front_noise if is_implied else noise_of(back)
                suspects += [pair for pair in ((front, front_noise), (back, back_noise)) if pair[1] > harmless]
                halvings += 1
                progress.update()
            else:
                kept.update(group)
    return [name for name in names if name in kept]


def _rounding_in(candidate: Candidate, names: Sequence[str]) -> Model:
    """The float model, in which these nodes round what they read and write. A quantized weight is never FP16."""
    model = candidate.model.copy()
    weights = {(layer.node.name, layer.weight_index) for layer in candidate.plan.quantized_layers(candidate.model)}
    by_name = model.nodes_by_name()
    nodes = [by_name[name] for name in names]
    rounded = {tensor for node in nodes for tensor in node.outputs}
    for node in nodes:
        for index in float_inputs(node):
            if node.inputs[index] not in rounded and (node.name, index) not in weights:
                round_input(model, node, index)
        for index, tensor in enumerate(node.outputs):
            if tensor.dtype == FLOAT32 and node.kind not in EXACT_OPS:
                round_output(model, node, index)
    model.tidy()
    return model
