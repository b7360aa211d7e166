"""Streaming samples through the float model, and keeping only summaries of what its tensors hold."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from onnxq.data.batch import Batch
from onnxq.graph.ir import FLOAT32, Model
from onnxq.graph.layers import RESHAPES
from onnxq.graph.taps import can_tap
from onnxq.numerics.arrays import Array
from onnxq.numerics.histogram import FEW, Histogram, Statistics
from onnxq.passes.plan import Plan
from onnxq.passes.probe import Probe
from onnxq.runtime.session import Runtime

SAME_VALUES = (*RESHAPES, "Transpose")
"""Ops whose output has the range of their input."""
_MASK_MAGNITUDE = 1e30
Watched = Mapping[str, Iterable[str]]
"""Tensors, each with the nodes whose reading of it counts. With none, it counts wherever it is made."""


def unusable_tensors(statistics: Statistics, centred: bool = False) -> dict[str, str]:
    """The tensors that no scale can be found for, each with the reason. A constant is zero once it is `centred`."""
    reasons = {}
    for name, histogram in statistics.histograms.items():
        if not histogram.total:
            reasons[name] = "the data never reached it, or its input was empty"
        elif not histogram.amax:
            reasons[name] = f"its input was {'the same' if centred else 'zero'} in every sample"
        elif histogram.amax > _MASK_MAGNITUDE:
            reasons[name] = "its input holds a mask's huge values"
    return reasons


def watched_by(plan: Plan) -> dict[str, list[str]]:
    """The activations that a plan quantizes, each with the nodes that read it through its pair."""
    return {name: [site.node for site in sites] for name, sites in plan.sites.items()}


def every_activation(model: Model) -> list[str]:
    """The names of all float32 activations that can be observed."""
    graphs = filter(can_tap, model.graphs())
    made = (x for graph in graphs for x in (*graph.inputs, *(y for node in graph.nodes for y in node.outputs)))
    return list(dict.fromkeys(tensor.name for tensor in made if tensor.name and tensor.dtype == FLOAT32))


def collect(model: Model, watched: Watched, magnitudes: bool, batches: Iterable[Batch], runtime: Runtime) -> Statistics:
    """The histograms of the watched tensors, and with `magnitudes` every tensor's largest magnitude."""
    probe, statistics = StatisticsProbe(model, watched, magnitudes), Statistics.empty(watched)
    for one in probe.digests(batches, runtime, "calibrating", probe.statistics):
        statistics.merge(one)
    return statistics


class StatisticsProbe(Probe):
    """A probe on the tensors that calibration measures."""

    def __init__(self, model: Model, watched: Watched, magnitudes: bool) -> None:
        super().__init__(model)
        for name, readers in watched.items():
            self.watch(name, self.tensors[name], self.home(name, readers))
        self._watched, self._extremes = list(watched), _watch_extremes(self) if magnitudes else []

    def statistics(self, batch: Batch, values: Mapping[Any, Array]) -> Statistics:
        """The histograms and largest magnitudes of one batch."""
        statistics = Statistics(batch.samples)
        for name in self._watched:
            if values[name].size <= FEW:
                statistics.uncounted[name] = np.array(values[name])
            else:
                statistics.histograms.setdefault(name, Histogram()).add(values[name], batch.count)
        for name in self._extremes:
            low, high = values[name, "ReduceMin"], values[name, "ReduceMax"]
            if high.size:
                ends = (0.0, float(high.max()), -float(low.min()))
                statistics.magnitudes[name] = math.inf if any(map(math.isnan, ends)) else max(ends)
        return statistics


def _watch_extremes(probe: Probe) -> list[str]:
    """Watch each tensor's minimum and maximum. The graph finds them, so only two numbers come out."""
    names, model = [], probe.model
    original = set(probe.nodes.values())
    for graph in filter(can_tap, model.graphs()):
        made = [x for node in graph.nodes if node in original and node.kind not in SAME_VALUES for x in node.outputs]
        for tensor in (*graph.inputs, *made):
            if tensor.dtype == FLOAT32 and tensor.name in probe.tensors:
                names.append(tensor.name)
                for op in ("ReduceMin", "ReduceMax"):
                    end = model.add(graph, op, [tensor], model.variable("end", FLOAT32), keepdims=0)
                    probe.watch((tensor.name, op), end, graph)
    return names
