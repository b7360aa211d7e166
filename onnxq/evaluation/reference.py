"""The FP32 model that others are judged against."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxq.data.batch import Batch
from onnxq.errors import Error, nearest
from onnxq.evaluation.criteria import Criteria, Outputs
from onnxq.evaluation.parts import OutputParts
from onnxq.evaluation.tasks import choose_task
from onnxq.evaluation.tasks.base import Evidence, Example, Task
from onnxq.evaluation.tasks.classify import Classify
from onnxq.evaluation.tasks.language import Language
from onnxq.graph.choices import find_choices
from onnxq.graph.functions import inline_local_functions
from onnxq.graph.ir import Model, Tensor
from onnxq.numerics.arrays import Array, as_array
from onnxq.passes.probe import Probe

_EXAMPLES, _MOST_EXAMPLE_BYTES = 8, 1 << 25


@dataclass(frozen=True)
class ReferenceRun:
    """What the reference gave for one batch."""

    batch: Batch
    outputs: Outputs
    owners: Mapping[str, Array | None]
    """For each output, the part that each element belongs to."""
    choices: Sequence["ChoiceValues"] = ()


@dataclass(frozen=True)
class ChoiceValues:
    """What one choice was made by in one run, and what it gave."""

    inputs: list[Array]
    results: list[Array]


@dataclass(frozen=True)
class ChoiceSpec:
    """One of the reference's choices, by name, so that it can be found in another model."""

    node: str
    op: str
    axis: int
    inputs: dict[int, str]
    """Those that are judged, by position. One that is also an output is judged there."""


@dataclass(frozen=True)
class OutputLayout:
    """Which of the reference's tensors are judged, and how."""

    part_names: Mapping[str, Sequence[str]]
    """For each output that is compared."""
    state: frozenset[str]
    decided: frozenset[str]
    """The outputs that only say what was chosen."""
    choices: Sequence[ChoiceSpec]
    holds_choices: bool

    @property
    def answers(self) -> list[str]:
        """The outputs that a user reads: all but the state."""
        return [name for name in self.part_names if name not in self.state]


class Reference(Probe):
    """The FP32 model, with taps for its choices and for the parts of its outputs."""

    def __init__(self, model: Model, criteria: Criteria) -> None:
        super().__init__(inline_local_functions(model.copy()) if model.header.functions else model)
        outputs = {tensor.name: tensor for tensor in self.model.graph.outputs}
        _require_among("--output-mask", [criteria.output_mask], "input", model.graph.inputs, model)
        _require_among("--judge-output", criteria.judged_outputs, "output", outputs.values(), model)
        self._criteria, names = criteria, [x for x in outputs if x in (criteria.judged_outputs or outputs)]
        self._kept = list(outputs) if criteria.metric else names
        state = frozenset(() if criteria.judged_outputs else criteria.state)
        state = state if len(state) < len(outputs) else frozenset()
        choices = find_choices(self.model, [name for name in names if name not in state])
        self._choices, specs = choices.found, []
        for choice in choices.found:
            judged = {index: x.name for index, x in enumerate(choice.inputs) if x.name not in names}
            specs.append(ChoiceSpec(choice.node.name, choice.node.kind, choice.node.attrs.get("axis", -1), judged))
            for tensor in (*choice.inputs, *choice.results):
                self.watch(tensor.name, tensor)
        self._parts = {name: OutputParts(self.model, outputs[name]) for name in names}
        part_names = {name: [] if name in state else parts.names for name, parts in self._parts.items()}
        self.layout = OutputLayout(part_names, state, choices.decided_outputs, specs, choices.must_be_held)
        self.watch_outputs()

    def run_of(self, batch: Batch, values: Mapping[Any, Any]) -> ReferenceRun:
        owners = {name: self._parts[name].owners(values) for name in self.layout.answers}
        choices = [
            ChoiceValues(*([values[x.name] for x in side] for side in (one.inputs, one.results)))
            for one in self._choices
        ]
        return ReferenceRun(batch, {name: values[name] for name in self._kept}, owners, choices)

    def task_for(self, runs: Iterable[ReferenceRun]) -> tuple[Task | str, Criteria]:
        """The task that the first few runs fit, or why the raw outputs are judged.

        With it come the criteria, which get the task's mask of padding if they have none.
        """
        criteria = self._criteria
        if criteria.task == "raw":
            return "", criteria
        evidence = self._evidence(runs)
        task = choose_task(criteria.task, evidence, criteria.labels is not None)
        if isinstance(task, Task) and criteria.output_mask is None:
            criteria = replace(criteria, output_mask=task.padding_input(evidence))
        return task, criteria

    def logits_task(self, runs: Iterable[ReferenceRun]) -> Language | Classify | None:
        """The task of a model that surely gives the logits of tokens or of classes, whichever task the user named."""
        evidence = self._evidence(runs)
        tasks = (kind.fitted(evidence) for kind in (Language, Classify))
        return next((task for task in tasks if task is not None and task.is_certain(evidence)), None)

    def _evidence(self, runs: Iterable[ReferenceRun]) -> Evidence:
        examples: list[Example] = []
        for run in runs:
            examples += [one for one, _ in examples_of(run, self.layout.answers, self._criteria)]
            size = len(examples) * sum(values.nbytes for values in examples[0].outputs.values())
            if len(examples) >= _EXAMPLES or size > _MOST_EXAMPLE_BYTES:
                break
        return Evidence(self.model, examples[:_EXAMPLES])


def examples_of(run: ReferenceRun, names: Sequence[str], criteria: Criteria) -> Iterator[tuple[Example, Any]]:
    """Each sample of a run, with the index that takes it out of another model's outputs."""
    outputs, count = {name: as_array(run.outputs[name]) for name in names}, run.batch.count
    for rows in sample_rows(outputs.values(), count):
        feed = {
            name: x[rows] if np.shape(x)[:1] == (count,) and rows is not ... else x
            for name, x in run.batch.feed.items()
        }
        mask = None if criteria.output_mask is None else feed[criteria.output_mask]
        yield (
            Example(
                feed,
                {name: values[rows] for name, values in outputs.items()},
                mask,
                count if rows is ... else 1,
                not run.batch.samples,
            ),
            rows,
        )


def sample_rows(arrays: Iterable[Array], count: int) -> list[Any]:
    """An index for each sample of a run, or one for the whole run where an array has no row for each."""
    has_rows = count > 1 and all(values.shape[:1] == (count,) for values in arrays)
    return [slice(row, row + 1) for row in range(count)] if has_rows else [...]


def _require_among(option: str, given: Iterable[str | None], kind: str, known: Iterable[Tensor], model: Model) -> None:
    names = [tensor.name for tensor in known]
    for name in given:
        if name is not None and name not in names:
            raise Error(f"{option} {name!r} is no {kind} of {model.label}. The nearest: {nearest(name, names)}")
