"""How far one model's outputs are from another's."""

import math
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
    """In percent."""
    parts: list["OutputError"] = field(default_factory=list)
    is_float: bool = True
    shape_mismatches: int = 0
    """Runs in which the two models gave different shapes."""
    sqnr_low_db: float = -math.inf
    """What unseen samples exceed 19 times in 20."""
    counts: bool = True
    """Whether gates, searches and the verdict go by it. State does not count, nor what only says what was chosen."""


@dataclass(frozen=True)
class ChoiceError:
    """A discrete choice, such as NMS: how often it is FP32's, and the error in what it chooses by."""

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
    measure: str
    """What the score is, in plain words."""
    remark: str
    """`figures`, in words."""
    figures: dict[str, float]
    """The task's other figures. In JSON they stand beside the score."""
    concern: str = ""
    """What those figures have against the model, even if the score is good."""
    outputs: list[str] = field(default_factory=list)
    """Those that it reads. Any other is judged as plain numbers."""
    origin: str | None = None
    """Where its samples are from, if they are not the comparison's."""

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
    """What the drop stays under on unseen samples, 19 times in 20 or more."""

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
    """Why there is no task's score, unless none was wanted."""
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
    """The lower bound for unseen samples, as is `metric_low`. Each is there only if a gate asks for it."""
    metric_low: float | None = None
    metric_ceiling: float | None = None
    """What a model with no error gets, if the metric counts right answers."""
    confirming_samples: int = 0
    """Of all the data, where those gave a second opinion."""
    output_mask: str | None = None
    """The input that is 0 at padding, which counts in no figure."""
    unjudged_ops: list[str] = field(default_factory=list)
    """The kinds of op that could not be run, so that nothing from them on was judged."""
    unjudged_differs: bool = False
    """Whether the two models differ there."""

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def raw(self) -> list[OutputError]:
        """Those of `judged` that no task's score speaks for."""
        if self.task is None:
            return self.judged
        others = [x for x in self.outputs if x.counts and x.is_float and x.name not in self.task.outputs]
        return [one for x in others for one in (x, *x.parts)]

    @property
    def judged(self) -> list[OutputError]:
        """The outputs, parts and inputs of choices whose SQNR counts. Class indices have none to speak of."""
        counted = [x for x in (*self.outputs, *(y for choice in self.choices for y in choice.inputs)) if x.counts]
        return [one for x in [x for x in counted if x.is_float] or counted or self.outputs for one in (x, *x.parts)]

    @property
    def worst(self) -> OutputError:
        return min(self.judged, key=lambda one: one.sqnr_db)

    @property
    def sqnr_low_db(self) -> float:
        return min(one.sqnr_low_db for one in self.judged)

    @property
    def sqnr_db(self) -> float:
        return self.worst.sqnr_db

    @property
    def agreement(self) -> float | None:
        every = (one.agreement for x in self.outputs if x.counts or not x.is_float for one in (x, *x.parts))
        chosen = (choice.agreement for choice in self.choices if choice.op in ("ArgMax", "ArgMin"))
        return min((percent for percent in (*every, *chosen) if percent is not None), default=None)

    def to_json(self) -> dict[str, Any]:
        return as_document(self) | {"passed": self.passed}


def as_document(result: Any) -> dict[str, Any]:
    """A result as its JSON file holds it."""

    def entries(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {key: value for key, value in pairs if key != "figures"} | dict(pairs).get("figures", {})

    return finite_document(asdict(result, dict_factory=entries))
