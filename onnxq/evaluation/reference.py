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
from onnxq.graph.choices import Choice, find_choices
from onnxq.graph.feature_axis import ends_in_features
from onnxq.graph.functions import inline_local_functions
from onnxq.graph.ir import Model, Tensor
from onnxq.numerics.arrays import Array, as_array
from onnxq.passes.probe import Probe
from onnxq.runtime.ort_backends import Runtime
from onnxq.runtime.runner import Runner

_EXAMPLES = 8
_MOST_EXAMPLE_BYTES = 1 << 25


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
    """The inputs and the results of one choice, in one run."""

    inputs: list[Array]
    results: list[Array]


@dataclass(frozen=True)
class ChoiceSpec:
    """One of the reference's choices, by name, so that it can be found in another model."""

    node: str
    op: str
    axis: int
    inputs: dict[int, str]
    """The names of the inputs that are judged, by position. One that is also an output is judged as an output."""


@dataclass(frozen=True)
class OutputLayout:
    """Which of the reference's tensors are judged, and how."""

    part_names: Mapping[str, Sequence[str]]
    """The names of the parts of each output that is compared."""
    state: frozenset[str]
    """The outputs that only feed the next step."""
    decided: frozenset[str]
    """The outputs that only say what was chosen."""
    choices: Sequence[ChoiceSpec]
    holds_choices: bool
    """Whether a judged model must be made to follow FP32's choices."""
    features: frozenset[str] = frozenset()
    """The outputs whose last axis surely holds features."""

    def mask_for(self, name: str, values: Array, mask: Array | None) -> Array | None:
        """The mask of padding, unless an output's features would be taken for its tokens."""
        if mask is not None and name in self.features and values.ndim == mask.ndim:
            return None
        return mask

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
        compared = [name for name in outputs if name in (criteria.judged_outputs or outputs)]
        state = _state_outputs(criteria, len(outputs))
        choices = find_choices(self.model, [name for name in compared if name not in state])
        specs = [_spec_of(choice, compared) for choice in choices.found]
        for choice in choices.found:
            for tensor in (*choice.inputs, *choice.results):
                self.watch(tensor.name, tensor)
        self._criteria = criteria
        self._choices = choices.found
        self._kept = list(outputs) if criteria.metric else compared  # the user's metric may read any output
        self._parts = {name: OutputParts(self.model, outputs[name]) for name in compared}
        part_names = {name: [] if name in state else parts.names for name, parts in self._parts.items()}
        features = frozenset(name for name in compared if ends_in_features(outputs[name]))
        self.layout = OutputLayout(part_names, state, choices.decided_outputs, specs, choices.must_be_held, features)
        self.watch_outputs()

    def runs_for(self, batches: Iterable[Batch], runtime: Runtime) -> Iterator[ReferenceRun]:
        """Its results for many batches, which run in parallel."""
        return self.digests(batches, runtime, "running FP32", self.run_of)

    def run_on(self, runner: Runner, batch: Batch) -> ReferenceRun:
        """Its results for one batch, from a runner of `self.model`."""
        return self.run_of(batch, self.picked(runner.run(batch.feed, batch.label)))

    def run_of(self, batch: Batch, watched: Mapping[Any, Any]) -> ReferenceRun:
        """What is kept of one batch's watched tensors."""
        outputs = {name: watched[name] for name in self._kept}
        owners = {name: self._parts[name].owners(watched) for name in self.layout.answers}
        choices = [
            ChoiceValues(
                inputs=[watched[tensor.name] for tensor in choice.inputs],
                results=[watched[tensor.name] for tensor in choice.results],
            )
            for choice in self._choices
        ]
        return ReferenceRun(batch, outputs, owners, choices)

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
            examples += [example for example, _ in examples_of(run, self.layout.answers, self._criteria)]
            size = len(examples) * sum(values.nbytes for values in examples[0].outputs.values())
            if len(examples) >= _EXAMPLES or size > _MOST_EXAMPLE_BYTES:
                break
        return Evidence(self.model, examples[:_EXAMPLES], self._criteria.vocabulary)


def examples_of(run: ReferenceRun, names: Sequence[str], criteria: Criteria) -> Iterator[tuple[Example, Any]]:
    """Each sample of a run, with the index that takes it out of another model's outputs."""
    batch = run.batch
    outputs = {name: as_array(run.outputs[name]) for name in names}
    for rows in sample_rows(outputs.values(), batch.count):
        is_whole_batch = rows is ...
        feed = dict(batch.feed) if is_whole_batch else _feed_of_sample(batch, rows)
        example = Example(
            feed=feed,
            outputs={name: values[rows] for name, values in outputs.items()},
            mask=None if criteria.output_mask is None else feed[criteria.output_mask],
            count=batch.count if is_whole_batch else 1,
            continues=not batch.samples,
        )
        yield example, rows


def sample_rows(arrays: Iterable[Array], count: int) -> list[Any]:
    """An index for each sample of a run. Where an array has no row for each, it is `[...]`: the whole run as one."""
    has_rows = count > 1 and all(values.shape[:1] == (count,) for values in arrays)
    return [slice(row, row + 1) for row in range(count)] if has_rows else [...]


def _feed_of_sample(batch: Batch, rows: slice) -> dict[str, Any]:
    """One sample's inputs. An input with no row for each sample stays whole."""
    feed = {}
    for name, values in batch.feed.items():
        has_rows = np.shape(values)[:1] == (batch.count,)
        feed[name] = values[rows] if has_rows else values
    return feed


def _state_outputs(criteria: Criteria, output_count: int) -> frozenset[str]:
    """The outputs that count only as state. There are none if the user chose the outputs, or if all are state."""
    state = frozenset(criteria.state)
    if criteria.judged_outputs or len(state) >= output_count:
        return frozenset()
    return state


def _spec_of(choice: Choice, compared_outputs: Sequence[str]) -> ChoiceSpec:
    node = choice.node
    inputs = {index: tensor.name for index, tensor in enumerate(choice.inputs) if tensor.name not in compared_outputs}
    return ChoiceSpec(node=node.name, op=node.kind, axis=node.attrs.get("axis", -1), inputs=inputs)


def _require_among(option: str, given: Iterable[str | None], kind: str, known: Iterable[Tensor], model: Model) -> None:
    names = [tensor.name for tensor in known]
    for name in given:
        if name is not None and name not in names:
            raise Error(f"{option} {name!r} is no {kind} of {model.label}. The nearest: {nearest(name, names)}")
