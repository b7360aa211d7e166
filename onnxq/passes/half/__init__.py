"""Converting what is not quantized to FP16, wherever the measured ranges show that to be safe.

- `gemm_factors.py` first rewrites the Gemms that TensorRT cannot build in FP16.
- `safety.py` finds the nodes that FP16 computes well, with the help of `magnitudes.py` and `delicate.py`.
- `partition.py` chooses those among them that gain more than their Casts cost.
- `casts.py` changes their types, and adds the Casts.
- `round_trips.py` removes the Casts that cancel.
"""

from collections.abc import Container, Mapping

from onnxq.graph.ir import Model
from onnxq.passes.barriers import add_barrier
from onnxq.passes.half.casts import retype_to_half
from onnxq.passes.half.delicate import lookups_before_norms
from onnxq.passes.half.gemm_factors import remove_gemm_factors
from onnxq.passes.half.partition import fewest_casts
from onnxq.passes.half.round_trips import remove_round_trips
from onnxq.passes.half.safety import safe_nodes


def convert_to_half(model: Model, magnitudes: Mapping[str, float], kept_wide: Container[str] = ()) -> None:
    """Make the safe nodes FP16, in place, except those in `kept_wide`.

    `magnitudes` has the largest magnitude that was measured in each tensor. The inputs and outputs of the model and of
    its bodies keep their types.
    """
    magnitudes = remove_gemm_factors(model, magnitudes)
    _separate_lookups_from_norms(model, magnitudes)
    safe = {node for node in safe_nodes(model, magnitudes) if node.name not in kept_wide}
    retype_to_half(model, fewest_casts(model.nodes(), safe))
    remove_round_trips(model)


def _separate_lookups_from_norms(model: Model, magnitudes: dict[str, float]) -> None:
    """The node before a normalization stays FP32. Where that is a Gather, add a barrier, so the table can be FP16."""
    for lookup in lookups_before_norms(model):
        rows = lookup.outputs[0]
        if rows.name in magnitudes:
            before_barrier = add_barrier(model, rows)
            magnitudes[before_barrier.name] = magnitudes[rows.name]
    model.tidy()
