"""What it costs to leave a group of layers in float."""

from collections.abc import Mapping, Sequence

import numpy as np

from onnxq.numerics.arrays import Array
from onnxq.passes.candidate import Candidate
from onnxq.passes.layer_groups import LayerGroup
from onnxq.passes.plan.selection import user_choices


def float_costs(candidate: Candidate, groups: Sequence[LayerGroup], multiply_adds: Mapping[str, float]) -> Array:
    """Each group's percentage of the multiply-adds, or infinity if the user asked to quantize one of its layers."""
    total = sum(multiply_adds.values()) or 1
    asked_for = {node.name for node in user_choices(candidate.model, candidate.settings).nodes}

    def cost(group: LayerGroup) -> float:
        if not asked_for.isdisjoint(group.names):
            return np.inf
        return sum(100 * multiply_adds.get(name, 0.0) / total for name in group.names)

    return np.array([cost(group) for group in groups])
