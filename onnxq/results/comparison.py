"""How far one model's outputs are from another's."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from onnxq.files import finite_document
from onnxq.numerics.metrics import EXACT_DB
from onnxq.results.printed import Printed

VERDICTS = ("bad", "doubtful", "good")


@dataclass(frozen=True)
class OutputError:
    """The error in one output, or in one part of it."""

    name: str
    sqnr_db: float
    cosine: float
    max_abs_error: float
    agreement: float | None
    """The percentage of its top classes, or of its values if they are not floats, that are the same as FP32's."""
    parts: list["OutputError"] = field(default_factory=list)
    """For an output that joins several tensors, such as boxes and scores: the error in each."""
    is_float: bool = True
    shape_mismatches: int = 0
    """Runs in which the two models gave different shapes."""
    sqnr_low_db: float = -math.inf
    """A 95% lower bound on the SQNR of unseen samples."""
    counts: bool = True
    """Whether gates, searches and the verdict go by it. False for state, and for the indices that a choice gives."""

    @property
    def with_parts(self) -> list["OutputError"]:
        """The whole output, and then each of its parts."""
        return [self, *self.parts]


@dataclass(frozen=True)
class ChoiceError:
    """An op that makes a discrete choice, such as NMS: how often it chooses as in FP32, and its inputs' errors."""

    name: str
    op: str
    agreement: float | None
    inputs: list[OutputError]


@dataclass(frozen=True)
class TaskScore:
    """How near a model's answers are to FP32's, in percent, with a 95% interval."""

    name: str
    score: float
    low: float
    high: float
    samples: int
    bad_under: float
    good_from: float
    """With `bad_under`, the task's limits for the verdict."""
    measure: str
    """What the score is, in plain words."""
    remark: str
    """`figures`, in words."""
    figures: dict[str, float]
    """The task's other figures. In JSON they stand beside the score."""
    concern: str = ""
    """A problem that those figures show, even if the score is good."""
    outputs: list[str] = field(default_factory=list)
    """The outputs that the score is made from. Any other is judged by its SQNR."""
    origin: str | None = None
    """Where its samples are from, if they are not the comparison's."""
    differing: list[str] = field(default_factory=list)
    """For a task that gives texts: FP32's and the other model's, for the sample in which they differ most."""

    @property
    def is_vague(self) -> bool:
        """Whether the interval takes in both a bad and a good score, as it does with too few samples."""
        return self.low < self.bad_under and self.high >= self.good_from


@dataclass(frozen=True)
class LayerError:
    """The error that has built up by one layer's output."""

    name: str
    op: str
    sqnr_db: float
    cosine: float
    max_abs_error: float

    @property
    def is_exact(self) -> bool:
        """Whether it differs by no more than float rounding."""
        return self.sqnr_db >= EXACT_DB / 2


@dataclass(frozen=True)
class Accuracy:
    """Top-1 accuracy of both models, in percent."""

    fp32: float
    quantized: float
    drop_high: float = math.inf
    """An upper bound on the drop for unseen samples, with at least 95% confidence."""

    @property
    def drop(self) -> float:
        return round(self.fp32 - self.quantized, 9)


@dataclass(frozen=True)
class Comparison(Printed):
    """How far a model's outputs are from the FP32 model's."""

    samples: int
    outputs: list[OutputError]
    layers: list[LayerError] = field(default_factory=list)
    accuracy: Accuracy | None = None
    metric: float | None = None
    int8_layers: int = 0
    weighted_layers: int = 0
    left_over_samples: int = 0
    failures: list[str] = field(default_factory=list)
    """The gates that it does not pass, `min_verdict` among them."""
    task: TaskScore | None = None
    raw_because: str = ""
    """Why there is no task score. Empty if there is one, or if none was wanted."""
    choices: list[ChoiceError] = field(default_factory=list)
    input_ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    """What looks wrong with the samples or the labels."""
    overflows: list[str] = field(default_factory=list)
    """The FP16 tensors that would be infinite on these samples."""
    verdict: str | None = None
    """"good", "doubtful" or "bad"."""
    verdict_reason: str = ""
    next_step: str = ""
    notes: list[str] = field(default_factory=list)
    """How the samples were made, and what part of the model they reach."""
    layer_formats: dict[str, int] = field(default_factory=dict)
    """The weighted layers in each format."""
    agreement_low: float | None = None
    """A lower bound on the agreement for unseen samples, if a gate asks for it."""
    metric_low: float | None = None
    """The same for the metric."""
    metric_ceiling: float | None = None
    """What a model with no error gets, if the metric counts right answers."""
    confirming_samples: int = 0
    """If the result was judged again on all the data for a second opinion, the number of those samples."""
    output_mask: str | None = None
    """The input that is 0 at padding, which counts in no figure."""
    unjudged_ops: list[str] = field(default_factory=list)
    """The kinds of op that could not be run, so that nothing from them on was judged."""
    unjudged_differs: bool = False
    """Whether the two models differ in the part that was not judged."""
    engine: str | None = None
    """The TensorRT whose engine gave the figures. With none, they are from onnxruntime."""

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def raw(self) -> list[OutputError]:
        """The errors to judge by SQNR alone, because no task score covers them."""
        if self.task is None:
            return self.judged
        floats = [output for output in self.outputs if output.counts and output.is_float]
        return _with_parts(output for output in floats if output.name not in self.task.outputs)

    @property
    def judged(self) -> list[OutputError]:
        """The errors whose SQNR counts: those of outputs, of their parts, and of the inputs of choices.

        Integers such as class indices have no meaningful SQNR, so they count only where no floats do.
        """
        errors = list(self.outputs)
        for choice in self.choices:
            errors += choice.inputs
        counted = [error for error in errors if error.counts]
        floats = [error for error in counted if error.is_float]
        return _with_parts(floats or counted or self.outputs)

    @property
    def worst(self) -> OutputError:
        return min(self.judged, key=lambda error: error.sqnr_db)

    @property
    def sqnr_low_db(self) -> float:
        return min(error.sqnr_low_db for error in self.judged)

    @property
    def sqnr_db(self) -> float:
        return self.worst.sqnr_db

    @property
    def agreement(self) -> float | None:
        """The lowest agreement of any output, part, ArgMax or ArgMin, in percent."""
        outputs = [output for output in self.outputs if output.counts or not output.is_float]
        agreements = [error.agreement for error in _with_parts(outputs)]
        agreements += [choice.agreement for choice in self.choices if choice.op in ("ArgMax", "ArgMin")]
        return min((percent for percent in agreements if percent is not None), default=None)

    def to_json(self) -> dict[str, Any]:
        return as_document(self) | {"passed": self.passed}


def _with_parts(outputs: Iterable[OutputError]) -> list[OutputError]:
    return [error for output in outputs for error in output.with_parts]


def as_document(result: Any) -> dict[str, Any]:
    """A result as its JSON file holds it."""
    return finite_document(asdict(result, dict_factory=_json_object))


def _json_object(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """One dataclass's fields, with the entries of a task's `figures` moved up among them."""
    entries = dict(fields)
    figures = entries.pop("figures", {})
    return entries | figures
