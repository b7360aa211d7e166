"""Finding the nodes that must stay FP32, by measuring what FP16's rounding in them costs at the outputs.

It is measured on the float model. In the quantized one, the least change makes later values round to other levels,
which would hide it.
"""

import math
from collections import deque
from collections.abc import Mapping, Sequence

from onnxq.evaluation.evaluator import Evaluator
from onnxq.graph.ir import Model
from onnxq.passes.half import make_half
from onnxq.passes.half.safety import safe_nodes
from onnxq.progress import bar

_MOST_TRIALS = 200
_LEAST_SHARE = 1 / 8  # of the allowed noise. Less than that is no one node's fault, and FP32 would gain little


def too_coarse_nodes(model: Model, magnitudes: Mapping[str, float], evaluator: Evaluator, allowed: float) -> list[str]:
    """The nodes to keep in FP32, if rounding causes more than the `allowed` share of noise at the outputs.

    A group of neighbouring nodes is halved for as long as its rounding alone causes much of that.
    """
    safe = safe_nodes(model, magnitudes)
    names = [node.name for node in model.nodes() if node in safe]

    def noise_of(some: Sequence[str]) -> float:
        trial = model.copy()
        nodes = trial.nodes_by_name()
        make_half(trial, {nodes[name] for name in some})
        noise = float(evaluator.noises(trial).sum())
        return math.inf if math.isnan(noise) else noise

    if not names or (whole := noise_of(names)) <= allowed:
        return []
    # Some noise is there with no FP16 at all: float32's own, or that of quantizers which the source has.
    harmless = max(_LEAST_SHARE * allowed, 2 * noise_of([]))
    suspects = deque([names] if whole > harmless else [])
    kept: set[str] = set()
    trials = 0
    with bar("measuring FP16's rounding", "trials") as progress:
        while suspects:
            group = suspects.popleft()
            middle = len(group) // 2
            if middle and trials < _MOST_TRIALS:
                suspects += [half for half in (group[:middle], group[middle:]) if noise_of(half) > harmless]
                trials += 2
                progress.update(2)
            else:
                kept.update(group)
    return [name for name in names if name in kept]
