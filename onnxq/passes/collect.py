"""Running samples through the float model, and keeping only summaries of what its tensors hold.

There are two kinds: a histogram of each tensor that is to be quantized, and, for the conversion to FP16, the largest
magnitude of every tensor. Both can be merged, so memory does not grow with the number of samples.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from onnxq.data.batch import Batch
from onnxq.graph.ir import FLOAT32, Graph, Model, Node, Tensor
from onnxq.graph.layers import RESHAPES
from onnxq.graph.taps import can_tap
from onnxq.numerics.arrays import Array
from onnxq.numerics.histogram import FEW, Histogram, Statistics
from onnxq.passes.plan import Plan
from onnxq.passes.probe import Probe
from onnxq.runtime.ort_backends import Runtime

SAME_VALUES = (*RESHAPES, "Transpose")
"""Ops whose output has the same values as their input, in another shape or order."""
_MASK_MAGNITUDE = 1e30
Watched = Mapping[str, Iterable[str]]
"""Tensors, each with the nodes that read it. It is measured where those run, or with no nodes, where it is made."""


def collect(model: Model, watched: Watched, magnitudes: bool, batches: Iterable[Batch], runtime: Runtime) -> Statistics:
    """The histograms of the watched tensors, and with `magnitudes` every tensor's largest magnitude."""
    probe = StatisticsProbe(model, watched, magnitudes)
    statistics = Statistics.empty(watched)
    for of_batch in probe.digests(batches, runtime, "calibrating", probe.statistics):
        statistics.merge(of_batch)
    return statistics


def watched_by(plan: Plan) -> dict[str, list[str]]:
    """The activations that a plan quantizes, each with the nodes that read it through its Q/DQ pair."""
    return {name: [site.node for site in sites] for name, sites in plan.sites.items()}


def every_activation(model: Model) -> list[str]:
    """The names of all float32 activations that can be observed."""
    tensors: list[Tensor] = []
    for graph in filter(can_tap, model.graphs()):
        tensors += graph.inputs
        tensors += [tensor for node in graph.nodes for tensor in node.outputs]
    names = [tensor.name for tensor in tensors if tensor.name and tensor.dtype == FLOAT32]
    return list(dict.fromkeys(names))


def unusable_tensors(statistics: Statistics, centred: bool = False) -> dict[str, str]:
    """The tensors that no scale can be found for, each with the reason for its layer to stay float.

    With `centred`, each tensor's mean was subtracted, so one that is all zeros was a constant before.
    """
    reasons = {}
    for name, histogram in statistics.histograms.items():
        if not histogram.total:
            reasons[name] = "the data never reached it, or its input was empty"
        elif not histogram.amax:
            reasons[name] = f"its input was {'the same' if centred else 'zero'} in every sample"
        elif histogram.amax > _MASK_MAGNITUDE:
            reasons[name] = "its input holds a mask's huge values"
    return reasons


class StatisticsProbe(Probe):
    """A probe on the tensors that calibration measures."""

    def __init__(self, model: Model, watched: Watched, magnitudes: bool) -> None:
        super().__init__(model)
        for name, readers in watched.items():
            self.watch(name, self.tensors[name], self.home(name, readers))
        self._watched = list(watched)
        self._extremes = _watch_extremes(self) if magnitudes else []
        self.has_measuring_nodes = magnitudes

    def statistics(self, batch: Batch, values: Mapping[Any, Array]) -> Statistics:
        """The histograms and largest magnitudes of one batch."""
        statistics = Statistics(batch.samples)
        for name in self._watched:
            if values[name].size <= FEW:
                statistics.uncounted[name] = np.array(values[name])
            else:
                statistics.histograms.setdefault(name, Histogram()).add(values[name], batch.count)
        for name in self._extremes:
            minima = values[name, "ReduceMin"]
            maxima = values[name, "ReduceMax"]
            if maxima.size:  # a branch that was not taken gives none
                statistics.magnitudes[name] = _largest_magnitude(float(minima.min()), float(maxima.max()))
        return statistics


def _largest_magnitude(low: float, high: float) -> float:
    if math.isnan(low) or math.isnan(high):
        return math.inf
    return max(0.0, high, -low)


def _watch_extremes(probe: Probe) -> list[str]:
    """Watch each tensor's minimum and maximum, and return the tensors' names.

    The graph itself computes the two, so that no whole tensor has to leave the session.
    """
    model = probe.model
    original_nodes = set(probe.nodes.values())
    names = []
    for graph in filter(can_tap, model.graphs()):
        for tensor in _tensors_with_own_range(graph, original_nodes):
            if tensor.dtype != FLOAT32 or tensor.name not in probe.tensors:
                continue
            names.append(tensor.name)
            for op in ("ReduceMin", "ReduceMax"):
                end = model.add(graph, op, [tensor], model.variable("end", FLOAT32), keepdims=0)
                probe.watch((tensor.name, op), end, graph)
    return names


def _tensors_with_own_range(graph: Graph, nodes: set[Node]) -> list[Tensor]:
    """A graph's inputs and the outputs of these nodes, without the outputs that only rearrange another tensor."""
    tensors = list(graph.inputs)
    for node in graph.nodes:
        if node in nodes and node.kind not in SAME_VALUES:
            tensors += node.outputs
    return tensors
