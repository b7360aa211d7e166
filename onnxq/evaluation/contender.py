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


@dataclass(frozen=True)
class _Taps:
    """The names of the outputs that show one choice's inputs and its own results."""

    inputs: list[str]
    results: list[str]

    def values(self, outputs: Mapping[str, Any]) -> ChoiceValues:
        return ChoiceValues([outputs[name] for name in self.inputs], [outputs[name] for name in self.results])


class Contender:
    """A model with a switch at each of the reference's choices."""

    def __init__(
        self, model: Model, layout: OutputLayout, runs_free: bool, twins: Mapping[str, str] | None = None
    ) -> None:
        """`twins` gives the model's name for each of the reference's outputs, where they differ."""
        self._names = twins or {tensor.name: tensor.name for tensor in model.graph.outputs}
        self.model = inline_local_functions(model.copy()) if layout.choices else model
        self._taps: dict[int, _Taps] = {}
        self._held_inputs: dict[tuple[int, int], Tensor] = {}
        """The inputs that take FP32's results, by the index of the choice and the position of the result."""
        self._switch: Tensor | None = None
        """The input that is true in a held run."""
        if layout.choices:
            self._rewire(layout)
        self._runs_free = runs_free and self._switch is not None

    def batches(self, runs: Iterable[ReferenceRun]) -> Iterator[Batch]:
        """What to run the model on: each run's batch held, and then free if that is needed."""
        for run in runs:
            yield self._batch(run, is_held=True)
            if self._runs_free:
                yield self._batch(run, is_held=False)

    def observed(self, results: Iterable[Mapping[str, Any]]) -> Iterator[Observed]:
        """One for each run, from the model's outputs for `batches`."""
        results = iter(results)
        for held in results:
            free = next(results) if self._runs_free else held
            choices = {index: taps.values(held) for index, taps in self._taps.items()}
            yield Observed(self._renamed(held), self._renamed(free), choices)

    def _batch(self, run: ReferenceRun, *, is_held: bool) -> Batch:
        feed = dict(run.batch.feed)
        for (index, position), tensor in self._held_inputs.items():
            feed[tensor.name] = np.asarray(run.choices[index].results[position], tensor.dtype)
        if self._switch is not None:
            feed[self._switch.name] = np.array(is_held)
        return replace(run.batch, feed=feed)

    def _renamed(self, outputs: Mapping[str, Any]) -> Outputs:
        """The outputs under the reference's names."""
        return {name: outputs[twin] for name, twin in self._names.items()}

    def _rewire(self, layout: OutputLayout) -> None:
        model = self.model
        types = inferred_types(model)  # this also sorts the nodes
        own_choices = find_choices(model, [self._names[name] for name in layout.answers]).found
        for index, choice in _paired(layout.choices, own_choices):
            own_results = list(choice.results)
            if layout.holds_choices:
                for position, result in enumerate(choice.results):
                    inferred = types[result][0] if result in types else None
                    held = model.variable("held", inferred or result.dtype or _likely_type(choice.node))
                    model.graph.inputs.append(held)
                    self._held_inputs[index, position] = held
                    own_results[position] = self._add_switch(choice.node, result, held)
            self._taps[index] = _Taps(
                inputs=[tap(model, tensor, model.graph) for tensor in choice.inputs],
                results=[tap(model, tensor, model.graph) for tensor in own_results],
            )

    def _add_switch(self, node: Node, result: Tensor, held: Tensor) -> Tensor:
        """Have `result` come from the node or from the input `held`. Returns the node's own result."""
        model = self.model
        graph = model.graph
        own = model.variable("chosen", held.dtype)
        node.outputs[node.outputs.index(result)] = own
        if node.kind in RANDOM_OPS:  # FP32's noise is taken whenever it fits, as other noise is no error
            sizes = [model.add(graph, "Size", [tensor], "size") for tensor in (own, held)]
            condition = model.add(graph, "Equal", sizes, "fits")
            if_held = self._branch("then_branch", held, shaped_like=own)
        else:
            condition = self._switch_input()
            if_held = self._branch("then_branch", held)
        if_free = self._branch("else_branch", own)
        model.add(graph, "If", [condition], result, then_branch=if_held, else_branch=if_free)
        if_held.owner = if_free.owner = result.producer
        if node.kind == "TopK" and node.outputs[0].name:  # its values must follow the switched indices
            top_values = node.outputs[0]
            node.outputs[0] = model.variable("unused")
            model.add(graph, "GatherElements", [node.inputs[0], result], top_values, axis=node.attrs.get("axis", -1))
        return own

    def _switch_input(self) -> Tensor:
        if self._switch is None:
            self._switch = self.model.variable("is_held", np.dtype(bool), ())
            self.model.graph.inputs.append(self._switch)
        return self._switch

    def _branch(self, name: str, source: Tensor, shaped_like: Tensor | None = None) -> Graph:
        """A branch of an If that returns `source`."""
        model = self.model
        branch = Graph(nodes=[], inputs=[], outputs=[], name=model.names.fresh(name))
        op = "Identity"
        operands = [source]
        if shaped_like is not None:
            op = "Reshape"
            operands.append(model.add(model.graph, "Shape", [shaped_like], "shape"))
        branch.outputs.append(model.add(branch, op, operands, model.variable("branch", source.dtype)))
        return branch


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
    if node.kind in (*RANDOM_OPS, "Ceil", "Floor", "Round"):
        return np.dtype(np.float32)
    if node.kind.startswith(("Greater", "Less")):
        return np.dtype(bool)
    return np.dtype(np.int64)


def needs_free_run(criteria: Criteria, task: Task | str, decided_outputs: Collection[str]) -> bool:
    """Whether anything reads the answers that a model gives when it makes its own choices."""
    scores_answers = isinstance(task, Task) or criteria.metric is not None or criteria.labels is not None
    return scores_answers or bool(decided_outputs)
