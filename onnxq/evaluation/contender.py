"""A model under judgement, rewired so that it can follow FP32's discrete choices.

Each choice gets a switch. A *held* run takes FP32's choices, so that its outputs can be compared value by value. A
*free* run makes its own, and gives the answers that a user would get.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from onnxq.data.batch import Batch
from onnxq.evaluation.criteria import Criteria, Outputs
from onnxq.evaluation.reference import ChoiceSpec, ChoiceValues, OutputLayout, ReferenceRun
from onnxq.evaluation.tasks.base import Task
from onnxq.graph.choices import Choice, find_choices
from onnxq.graph.functions import inline_local_functions
from onnxq.graph.ir import Graph, Model, Node, Tensor
from onnxq.graph.layers import RANDOM_OPS
from onnxq.graph.shapes import inferred_types
from onnxq.graph.taps import tap


@dataclass(frozen=True)
class Observed:
    """What a model gave for one batch."""

    held: Outputs
    free: Outputs
    """The same as `held`, where no free run was needed."""
    choices: Mapping[int, ChoiceValues] = field(default_factory=dict)
    """By their index among the reference's."""


def run_as_observed(run: ReferenceRun) -> Observed:
    """What a model with no error would give."""
    return Observed(run.outputs, run.outputs, dict(enumerate(run.choices)))


class Contender:
    """A model with a switch at each of the reference's choices."""

    def __init__(
        self, model: Model, layout: OutputLayout, runs_free: bool, twins: Mapping[str, str] | None = None
    ) -> None:
        """`twins` gives the model's name for each of the reference's outputs, where they differ."""
        self._names = twins or {tensor.name: tensor.name for tensor in model.graph.outputs}
        self.model = inline_local_functions(model.copy()) if layout.choices else model
        self._taps: dict[int, tuple[list[str], list[str]]] = {}
        self._fed: dict[tuple[int, int], Tensor] = {}
        self._switch: Tensor | None = None
        if layout.choices:
            self._rewire(layout)
        self._modes = (True, False) if runs_free and self._switch is not None else (True,)

    def batches(self, runs: Iterable[ReferenceRun]) -> Iterator[Batch]:
        """What to run the model on: each run's batch held, and then free if that is needed."""
        for run in runs:
            fed = {x.name: np.asarray(run.choices[i].results[j], x.dtype) for (i, j), x in self._fed.items()}
            for is_held in self._modes:
                switch = {} if self._switch is None else {self._switch.name: np.array(is_held)}
                yield replace(run.batch, feed=run.batch.feed | fed | switch)

    def observed(self, results: Iterable[Mapping[str, Any]]) -> Iterator[Observed]:
        """One for each run, from the model's outputs for `batches`."""
        for both in zip(*[iter(results)] * len(self._modes), strict=True):
            held, free = ({name: one[twin] for name, twin in self._names.items()} for one in (both[0], both[-1]))
            taps = {i: ChoiceValues(*([both[0][x] for x in side] for side in sides)) for i, sides in self._taps.items()}
            yield Observed(held, free, taps)

    def _rewire(self, layout: OutputLayout) -> None:
        model = self.model
        types = inferred_types(model)  # this also sorts the nodes
        own = find_choices(model, [self._names[name] for name in layout.answers]).found
        for index, choice in _paired(layout.choices, own):
            results = list(choice.results)
            for position, result in enumerate(choice.results if layout.holds_choices else ()):
                dtype = types.get(result, (None,))[0] or result.dtype or _likely_type(choice.node)
                self._fed[index, position] = fed = model.variable("held", dtype)
                model.graph.inputs.append(fed)
                results[position] = self._switched(choice.node, result, fed)
            self._taps[index] = (
                [tap(model, x, model.graph) for x in choice.inputs],
                [tap(model, x, model.graph) for x in results],
            )

    def _switched(self, node: Node, result: Tensor, fed: Tensor) -> Tensor:
        """Have `result` come from the node or from `fed`. Returns the node's own result."""
        model, graph = self.model, self.model.graph
        own = node.outputs[node.outputs.index(result)] = model.variable("chosen", fed.dtype)
        if node.kind in RANDOM_OPS:  # FP32's noise is taken whenever it fits, as other noise is no error
            condition = model.add(graph, "Equal", [model.add(graph, "Size", [x], "size") for x in (own, fed)], "fits")
        else:
            if self._switch is None:
                self._switch = model.variable("is_held", np.dtype(bool), ())
                graph.inputs.append(self._switch)
            condition = self._switch
        branches = {}
        for name, source in (("then_branch", fed), ("else_branch", own)):
            branches[name] = branch = Graph(nodes=[], inputs=[], outputs=[], name=model.names.fresh(name))
            reshaped = source is fed and node.kind in RANDOM_OPS
            operands = [source, model.add(graph, "Shape", [own], "shape")] if reshaped else [source]
            branch.outputs.append(
                model.add(branch, "Reshape" if reshaped else "Identity", operands, model.variable("branch", fed.dtype))
            )
        model.add(graph, "If", [condition], result, **branches)
        for branch in branches.values():
            branch.owner = result.producer
        if node.kind == "TopK" and (values := node.outputs[0]).name:
            node.outputs[0] = model.variable("unused")
            model.add(graph, "GatherElements", [node.inputs[0], result], values, axis=node.attrs.get("axis", -1))
        return own


def _paired(specs: Sequence[ChoiceSpec], own: Sequence[Choice]) -> Iterable[tuple[int, Choice]]:
    """Each of the reference's choices that the model has too: by name, or else by order among those of its op."""
    for op in dict.fromkeys(spec.op for spec in specs):
        wanted = {spec.node: index for index, spec in enumerate(specs) if spec.op == op}
        found = {choice.node.name: choice for choice in own if choice.node.kind == op}
        if wanted.keys() != found.keys() and len(wanted) == len(found):
            yield from zip(wanted.values(), found.values(), strict=True)
        else:
            yield from ((index, found[name]) for name, index in wanted.items() if name in found)


def _likely_type(node: Node) -> np.dtype[Any]:
    """The type of a choice's result, where inference gave up before it."""
    is_float = node.kind in (*RANDOM_OPS, "Ceil", "Floor", "Round")
    return np.dtype(np.float32 if is_float else bool if node.kind.startswith(("Greater", "Less")) else np.int64)


def needs_free_run(criteria: Criteria, task: Task | str, decided_outputs: Collection[str]) -> bool:
    """Whether anything reads the answers that a model gives when it makes its own choices."""
    return isinstance(task, Task) or criteria.metric is not None or criteria.labels is not None or bool(decided_outputs)
