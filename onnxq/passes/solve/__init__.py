"""Turning statistics and weights into scales and integer levels.

- `activations.py` finds the scale of each group of activations, from its histograms.
- `weights.py` finds each weight's scales, and rounds it to the nearest levels.
- `embeddings.py` does the same for embedding tables, and finds those that are also a layer's weight.
- `storage.py` makes a scale fit the type that it is stored in.

The result is a `Solution`, from `types.py`.
"""

from collections.abc import Mapping, Sequence

from onnxq.graph.ir import Model
from onnxq.numerics.histogram import Histogram
from onnxq.options.settings import Settings
from onnxq.passes.plan import Plan
from onnxq.passes.solve.activations import UNREFINED_AUTO, Search, activation_scales, group_scale, input_scale
from onnxq.passes.solve.embeddings import find_ties, quantized_tables
from onnxq.passes.solve.storage import storable
from onnxq.passes.solve.types import FrozenScales, QuantizedWeight, Solution, Tie
from onnxq.passes.solve.weights import integer_bias, nearest_weights

__all__ = [
    "FrozenScales",
    "QuantizedWeight",
    "Search",
    "Solution",
    "Tie",
    "group_scale",
    "input_scale",
    "integer_bias",
    "joined_solution",
    "solve",
    "storable",
]


def solve(
    model: Model,
    plan: Plan,
    histograms: Mapping[str, Histogram],
    settings: Settings,
    frozen: FrozenScales,
    search: Search = None,
    auto: str = UNREFINED_AUTO,
) -> Solution:
    """The scales and levels for a plan.

    The method "auto" stands for `search` if there is one, and else for the method that `auto` names.
    """
    activations = activation_scales(plan, histograms, settings, frozen, search, auto)
    weights = nearest_weights(model, plan, activations, settings, frozen) | quantized_tables(model, plan, frozen)
    return Solution(activations, weights, ties=find_ties(model, plan, weights))


def joined_solution(model: Model, plan: Plan, parts: Sequence[Solution]) -> Solution:
    """The solution of a whole plan, from those of its sections. A table may be tied to a layer in another section."""
    weights = {name: weight for part in parts for name, weight in part.weights.items()}
    return Solution(
        activations={name: scale for part in parts for name, scale in part.activations.items()},
        weights=weights,
        bias_shifts={name: shift for part in parts for name, shift in part.bias_shifts.items()},
        input_shifts={name: shift for part in parts for name, shift in part.input_shifts.items()},
        ties=find_ties(model, plan, weights),
    )
