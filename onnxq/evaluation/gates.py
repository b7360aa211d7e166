"""The limits that a model must keep: gates for `compare`, and a budget for `quantize`."""

import math
from dataclasses import asdict, dataclass, replace
from numbers import Real

from onnxq.errors import Error, quoted
from onnxq.results.comparison import Comparison


@dataclass(frozen=True)
class Gates:
    """Limits on a comparison. It is false if it holds none."""

    min_sqnr: float | None = None
    min_agreement: float | None = None
    max_drop: float | None = None
    min_metric: float | None = None
    min_score: float | None = None

    def __post_init__(self) -> None:
        for name, limit in asdict(self).items():
            if limit is not None and not (isinstance(limit, Real) and math.isfinite(limit)):
                raise Error(f"{name}: got {limit!r}, expected a finite number")
            if name in ("min_agreement", "min_score") and limit is not None and not 0 <= float(limit) <= 100:
                raise Error(f"{name}: got {limit}, expected a percentage from 0 to 100")

    def __bool__(self) -> bool:
        return any(limit is not None for limit in asdict(self).values())

    def require_inputs(self, has_labels: bool, has_metric: bool) -> None:
        if self.max_drop is not None and not has_labels:
            raise Error("--max-drop is about top-1 accuracy, which needs labels. Give --labels")
        if self.min_metric is not None and not has_metric:
            raise Error("min_metric needs a function to measure with. Give --metric, or metric= in Python")

    def failures(self, result: Comparison) -> list[str]:
        """The limits that the measured figures miss."""
        if not self:
            return []
        found = []
        if result.overflows:
            found.append(f"{result.overflows[0]!r} overflows in FP16")
        if result.unjudged_differs:
            found.append(f"the models differ after {quoted(result.unjudged_ops)}, where they could not be judged")
        if self.min_score is not None:
            if result.task is None:
                raise without_task("--min-score", result.raw_because)
            if result.task.score < self.min_score:
                found.append(f"the {result.task.name} score is {result.task.score:.2f}%, under {self.min_score:g}")
        # `not >=` makes a NaN fail.
        if self.min_sqnr is not None and not result.sqnr_db >= self.min_sqnr:
            found.append(f"SQNR of {result.worst.name!r} is {result.sqnr_db:.2f} dB, under {self.min_sqnr:g}")
        if self.min_agreement is not None:
            if result.agreement is None:
                raise Error(
                    "--min-agreement needs an output whose last axis is over 1, and there is none. Use --min-sqnr"
                )
            if result.agreement < self.min_agreement:
                found.append(f"agreement is {result.agreement:.2f}%, under {self.min_agreement:g}")
        if self.max_drop is not None and result.accuracy is not None:
            if not result.accuracy.fp32:
                raise Error("labels: FP32 gets none of them right, so --max-drop could never fail. Check their order")
            if result.accuracy.drop > self.max_drop:
                found.append(f"top-1 drops by {result.accuracy.drop:.2f} points, over {self.max_drop:g}")
        if self.min_metric is not None and result.metric is not None and not result.metric >= self.min_metric:
            found.append(f"the metric is {result.metric:.6g}, under {self.min_metric:g}")
        return found

    def risks(self, result: Comparison) -> list[str]:
        """The limits that are missed, or else those that unseen samples may miss. A budget must keep these too."""
        return self.failures(result) or [
            f"on unseen samples {bound.figure} may be {bound.value:.4g}{bound.unit}, which misses {bound.option}"
            for bound in self._bounds(result)
            if not bound.is_kept
        ]

    def for_few_samples(self) -> "Gates":
        """Without the limits on shares of answers, which a few samples seldom prove."""
        return replace(self, min_agreement=None, max_drop=None, min_score=None)

    def samples_needed(self, best_possible: Comparison) -> dict[str, float]:
        """The limits that not even a model with no error could prove on these samples, each with how many would."""
        needed = {}
        for bound in self._bounds(best_possible):
            if bound.perfect is not None and not bound.is_kept:
                # With no miss, a bound's distance from the perfect figure falls as one over the samples.
                shown, allowed = bound.distances()
                needed[bound.option] = best_possible.samples * shown / allowed if allowed > 0 else math.inf
        return needed

    def _bounds(self, result: Comparison) -> list["_Bound"]:
        found = []
        if self.min_sqnr is not None:
            found.append(_Bound("--min-sqnr", self.min_sqnr, "SQNR", result.sqnr_low_db, " dB"))
        if self.min_score is not None and result.task is not None:
            found.append(_Bound("--min-score", self.min_score, "the score", result.task.low, "%", perfect=100))
        if self.min_agreement is not None and result.agreement_low is not None:
            low = result.agreement_low
            found.append(_Bound("--min-agreement", self.min_agreement, "agreement", low, "%", perfect=100))
        if self.max_drop is not None and result.accuracy is not None:
            high = result.accuracy.drop_high
            found.append(_Bound("--max-drop", self.max_drop, "the drop", high, " points", perfect=0))
        if self.min_metric is not None and result.metric_low is not None:
            low = result.metric_low
            found.append(_Bound("--min-metric", self.min_metric, "the metric", low, "", perfect=result.metric_ceiling))
        return found


@dataclass(frozen=True)
class _Bound:
    """A limit, beside the worst that its figure may be on unseen samples."""

    flag: str
    limit: float
    figure: str
    value: float
    unit: str
    perfect: float | None = None
    """What a model with no error gets, for a figure that counts answers."""

    @property
    def option(self) -> str:
        return f"{self.flag} {self.limit:g}"

    @property
    def is_upper_limit(self) -> bool:
        return self.flag.startswith("--max")

    @property
    def is_kept(self) -> bool:
        return self.value <= self.limit if self.is_upper_limit else self.value >= self.limit

    def distances(self) -> tuple[float, float]:
        """How far the bound and the limit lie on the worse side of the perfect figure."""
        assert self.perfect is not None
        sign = -1 if self.is_upper_limit else 1
        shown = sign * (self.perfect - self.value)
        allowed = sign * (self.perfect - self.limit)
        is_percentage = bool(self.unit)
        if is_percentage:
            return _log_loss(shown), _log_loss(allowed)
        return shown, allowed


def _log_loss(percent: float) -> float:
    """A share of misses on a log scale, as the shares that are kept multiply."""
    return -math.log1p(-min(percent, 99.9) / 100)


def without_task(option: str, raw_because: str) -> Error:
    """The refusal of an option that needs a task's score."""
    return Error(f"{option} needs a task's score, and the raw outputs are judged: {raw_because or 'drop --task raw'}")
