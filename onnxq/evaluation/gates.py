"""The limits that a model must keep: gates for `compare`, and a budget for `quantize`."""

import math
from dataclasses import asdict, dataclass
from numbers import Real

from onnxq.errors import Error
from onnxq.results.comparison import Comparison


@dataclass(frozen=True)
class Gates:
    """Limits on a comparison."""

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
        found = [f"{name!r} overflows in FP16" for name in result.overflows[:1] if self]
        if self.min_score is not None:
            if result.task is None:
                raise without_task("--min-score", result.raw_because)
            if result.task.score < self.min_score:
                found.append(f"the {result.task.name} score is {result.task.score:.2f}%, under {self.min_score:g}")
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
        """The limits that unseen samples may miss. A budget must keep these too.

        A perfect score passes however wide its interval is, as no model could do better on these samples.
        """
        found, task = self.failures(result), result.task
        if not found and self.min_sqnr is not None and not result.sqnr_low_db >= self.min_sqnr:
            found.append(
                f"SQNR is {result.sqnr_db:.2f} dB here, but on unseen samples it may be as low as "
                f"{result.sqnr_low_db:.2f}, under {self.min_sqnr:g}"
            )
        if not found and task and self.min_score is not None and task.low < self.min_score and task.score < 100:
            found.append(
                f"the score is {task.score:.2f}% here, but may be as low as {task.low:.2f}, under {self.min_score:g}"
            )
        return found


def without_task(option: str, raw_because: str) -> Error:
    """The refusal of an option that needs a task's score."""
    return Error(f"{option} needs a task's score, and the raw outputs are judged: {raw_because or 'drop --task raw'}")
