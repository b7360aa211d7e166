"""Finding the nodes that must stay FP32, by measuring what FP16's rounding in them costs at the outputs.

It is measured on the float model. In the quantized one, the least change makes later values round to other levels,
which would hide it.
"""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from onnxq.data.disk_cache import DiskCache
from onnxq.evaluation.evaluator import Evaluator
from onnxq.graph.ir import FLOAT32, Model
from onnxq.numerics.arrays import Array
from onnxq.passes.candidate import Candidate
from onnxq.passes.half.safety import float_inputs, safe_nodes
from onnxq.passes.half_rounding import EXACT_OPS, round_input, round_output
from onnxq.progress import bar

_MOST_HALVINGS = 100  # after these, every node that is still a suspect stays FP32
_LEAST_SHARE = 1 / 8  # of the allowed noise. Less than that is no one node's fault, and FP32 would gain little
_NOISIEST_ONE_IN = 8  # the search uses only the noisiest of the runs
_LEAST_RUNS = 3


def too_coarse_nodes(
    candidate: Candidate, magnitudes: Mapping[str, float], evaluator: Evaluator, allowed: float
) -> list[str]:
    """The nodes to keep in FP32, if rounding causes more than the `allowed` share of noise at the outputs.

    They are sought on the noisiest samples. The other nodes are then measured on all samples again.
    """
    convertible = _convertible_nodes(candidate, magnitudes)
    in_fp16 = convertible
    too_coarse: set[str] = set()
    while in_fp16:
        noises = evaluator.noises(_rounding_in(candidate, in_fp16))
        if noises.sum() <= allowed:
            break
        found = _culprits(candidate, in_fp16, _on_noisiest(evaluator, noises), _LEAST_SHARE * allowed)
        if not found:
            break
        too_coarse.update(found)
        in_fp16 = [name for name in in_fp16 if name not in too_coarse]
    return [name for name in convertible if name in too_coarse]


def _convertible_nodes(candidate: Candidate, magnitudes: Mapping[str, float]) -> list[str]:
    """The float model's nodes that FP16's rules would convert. Those rules read the emitted model."""
    emitted, _ = candidate.emit()
    safe = {node.name for node in safe_nodes(emitted, magnitudes)}
    return [node.name for node in candidate.model.nodes() if node.name in safe]


def _on_noisiest(evaluator: Evaluator, noises: Array) -> Evaluator:
    """With only the runs of the noisiest samples. A model with state keeps all, as each step needs the one before."""
    by_run = None if evaluator.criteria.state else evaluator.by_run(noises)
    if by_run is None:
        return evaluator
    count = max(len(by_run) // _NOISIEST_ONE_IN, _LEAST_RUNS)
    worst = set(np.argsort(by_run)[-count:].tolist())
    return replace(evaluator, runs=DiskCache(run for index, run in enumerate(evaluator.runs) if index in worst))


def _culprits(candidate: Candidate, names: Sequence[str], evaluator: Evaluator, harmless: float) -> list[str]:
    """The nodes whose rounding alone causes over `harmless`, by halving each group of neighbours that does."""

    def noise_of(some: Sequence[str]) -> float:
        noise = float(evaluator.noises(_rounding_in(candidate, some)).sum())
        return math.inf if math.isnan(noise) else noise

    # Some noise is there with no FP16 at all: float32's own, or that of quantizers which the source has.
    harmless = max(harmless, 2 * noise_of([]))
    suspects = deque([names])
    found: list[str] = []
    halvings = 0
    with bar("measuring FP16's rounding", "trials") as progress:
        while suspects:
            group = suspects.popleft()
            if len(group) < 2:
                if noise_of(group) > harmless:
                    found += group
                continue
            if halvings == _MOST_HALVINGS:
                found += group
                continue
            middle = len(group) // 2
            front = group[:middle]
            back = group[middle:]
            if noise_of(front) <= harmless:  # noise adds up, so the other half need not be measured
                suspects.append(back)
            else:
                suspects.append(front)
                if noise_of(back) > harmless:
                    suspects.append(back)
            halvings += 1
            progress.update()
    return found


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
