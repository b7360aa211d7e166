"""One verdict in plain words, with the next thing to try.

"Good" is a promise about fresh data, so it goes by lower bounds. "Bad" goes by what was measured.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from onnxq.errors import quoted, shortened
from onnxq.evaluation.gates import Gates
from onnxq.evaluation.tasks.base import Task
from onnxq.results.comparison import VERDICTS, Comparison, OutputError, TaskScore
from onnxq.results.summary import FAR_DB

_GOOD_DB = 25.0
_LEAST_DB_WITH_SCORE = 10.0  # ResNet-50 keeps 99% of its classes at 18 dB
_RUINED_DB = 5.0
_MOST_UNCERTAIN_DB = 6.0
LEAST_SAMPLES = 8
_LEAST_SAME_CHOICES = 80.0
_LEAST_SAME_BOXES = 25.0  # which of several overlapping boxes survives NMS matters little
_MORE_SAMPLES = "Judge it on a few hundred samples that did not calibrate: `onnxq compare`, or --eval-data."
_OWN_TASK = "Check it on your own task, with --metric."


class Finding(NamedTuple):
    """Why a result gets its verdict, and what to do about it."""

    reason: str
    next_step: str


def with_verdict(result: Comparison, gates: Gates, origin: str = "evaluation") -> Comparison:
    """The result with the gates that it fails, and its verdict. `origin` is where its samples are from."""
    result = replace(result, failures=gates.failures(result))
    verdict, (reason, next_step) = _decide(result, gates, origin)
    if verdict == "bad" and result.passed and _limits_overrule_bad(result, gates):
        verdict = "doubtful"
        reason = f"It keeps the limits that you set, but they are loose. {reason}"
    return replace(result, verdict=verdict, verdict_reason=reason, next_step=next_step)


def with_least_verdict(result: Comparison, min_verdict: str | None, gates: Gates) -> Comparison:
    """The result, failing if its verdict is too low. By default a bad one fails, unless gates are given to decide."""
    least = min_verdict or ("bad" if gates else "doubtful")
    if VERDICTS.index(result.verdict) >= VERDICTS.index(least):
        return result
    return replace(result, failures=[*result.failures, f"the verdict is {result.verdict}, under --min-verdict {least}"])


def needs_more_samples(result: Comparison, task: Task | str, *, sets_aside: bool) -> bool:
    """Whether more samples may well give the task a score, or show that it is good, or that it is not bad.

    `task` is the evaluator's. `sets_aside` says whether the result is of samples that were set aside from calibration.
    """
    score = result.task
    if score is None:
        return isinstance(task, Task) and not result.confirming_samples
    if _looks_bad(score) and score.is_vague:
        return True
    lacks_proof = _is_unproven(score) or score.samples < LEAST_SAMPLES
    is_promising = score.score >= score.good_from or score.high >= (score.good_from + 100) / 2
    return sets_aside and lacks_proof and is_promising


def _is_unproven(score: TaskScore) -> bool:
    """Whether the score may be less than good on fresh data."""
    return score.low < score.good_from


def _looks_bad(score: TaskScore) -> bool:
    """Whether the measured score is bad. If it is also vague, that may be chance."""
    return score.score < score.bad_under


def _decide(result: Comparison, gates: Gates, origin: str) -> tuple[str, Finding]:
    """The verdict, with the first finding that leads to it."""
    fault = next(_faults(result), None)
    if result.warnings and not result.overflows:
        reason = f"The samples or labels look wrong, so no figure here can be trusted. {result.warnings[0]}."
        verdict = "doubtful" if fault is None else "bad"
        return verdict, Finding(reason, "Mend that, and run it again.")
    if fault is not None:
        return "bad", fault
    doubt = next(_doubts(result, gates), None)
    if doubt is not None:
        return "doubtful", doubt
    next_step = "Try it where it will run." if origin == "evaluation" else _MORE_SAMPLES
    return "good", Finding(_praise(result), next_step)


def _limits_overrule_bad(result: Comparison, gates: Gates) -> bool:
    """Whether the user has set a limit on what the verdict goes by. One on SQNR says nothing of a clear task score."""
    if result.task is None or result.task.is_vague:
        return bool(gates)
    return bool(replace(gates, min_sqnr=None))


def _faults(result: Comparison) -> Iterator[Finding]:
    """What makes a result bad."""
    task = result.task
    for name in result.overflows:
        reason = f"On these samples {shortened(name)!r} grows too large for FP16, where it would be infinite."
        yield Finding(reason, "Calibrate on samples as large as these, or quantize with --remainder fp32.")
    if result.failures:
        reason = f"It misses a limit that you set: {'; '.join(result.failures)}."
        yield Finding(reason, _budget("that limit as a budget"))
    far = [output for output in result.raw if output.sqnr_db < FAR_DB]
    if task is not None and task.is_vague:  # the samples are too few for the score to decide alone
        least_db = FAR_DB if _looks_bad(task) else _RUINED_DB
        far += [output for output in result.judged if output.sqnr_db < least_db]
    for output in _worst_first(far):
        yield Finding(f"It is FAR FROM FP32: {_error_size(output)}. Do not deploy it untested.", _sqnr_budget())
    if task is not None and _looks_bad(task) and not task.is_vague:
        reason = "It often gives other answers than FP32. Do not deploy it untested."
        yield Finding(reason, _score_budget(task.good_from))


def _doubts(result: Comparison, gates: Gates) -> Iterator[Finding]:
    """What keeps a result from being good."""
    if result.unjudged_ops:
        reason = f"Only a part of it was judged, as onnxruntime cannot run {quoted(result.unjudged_ops)}."
        yield Finding(reason, "Give the library that holds the op with --op-library, or judge the engine itself.")
    if _samples(result) < LEAST_SAMPLES:
        yield Finding(_too_few(result), _MORE_SAMPLES)
    yield from _doubts_of_task(result)
    yield from _doubts_of_error(result)
    yield from _doubts_of_choices(result)
    for risk in gates.risks(result):
        yield Finding(f"It keeps the limits that you set on these samples, but {risk}.", _MORE_SAMPLES)


def _doubts_of_task(result: Comparison) -> Iterator[Finding]:
    task = result.task
    if task is None:
        return
    if _is_unproven(task):
        if task.high >= task.good_from:
            outlook = f"On fresh ones the score may be {task.low:.1f}%, and good takes {task.good_from:g}."
            yield Finding(f"{_too_few(result)} {outlook}", _MORE_SAMPLES)
        reason = "Its answers differ from FP32's often enough that users may notice."
        yield Finding(reason, _score_budget(task.good_from))
    if task.concern:
        yield Finding(f"Its score is good, but {task.concern}.", _OWN_TASK)
    if result.sqnr_db < _LEAST_DB_WITH_SCORE:
        yield Finding(f"Its score is good, but {_error_size(result.worst)}.", _OWN_TASK)


def _doubts_of_error(result: Comparison) -> Iterator[Finding]:
    for output in _worst_first(result.raw):
        if output.sqnr_db < _GOOD_DB:
            reason = f"It is noticeably off FP32: {_error_size(output)}. That harms some tasks and not others."
            yield Finding(reason, _sqnr_budget())
    unproven = [output for output in result.raw if output.sqnr_low_db < _GOOD_DB]
    if result.sqnr_low_db < result.sqnr_db - _MOST_UNCERTAIN_DB:
        unproven += result.judged
    for output in sorted(unproven, key=lambda output: output.sqnr_low_db):
        reason = f"On these samples {_error_size(output)}, but on fresh ones it may reach {_share(output.sqnr_low_db)}."
        next_step = "Calibrate and judge on more samples, with the largest inputs that you expect among them."
        yield Finding(reason, next_step)
    for output in result.raw:
        if output.shape_mismatches:
            yield Finding(f"{shortened(output.name)!r} sometimes has another shape.", _OWN_TASK)
    for output in result.outputs:
        is_state = not result.choices and not output.counts
        if is_state and not output.sqnr_db >= FAR_DB:
            reason = f"Its state drifts: {_error_size(output)}."
            yield Finding(reason, "Judge it on sequences as long as those that it will run.")


def _doubts_of_choices(result: Comparison) -> Iterator[Finding]:
    scored = [] if result.task is None else result.task.outputs
    unscored = [output for output in result.outputs if output.name not in scored]
    if not unscored:
        return
    if not result.choices:
        for output in unscored:
            if not output.is_float and _is_under(output.agreement, _LEAST_SAME_CHOICES):
                yield Finding(f"Only {output.agreement:.0f}% of {shortened(output.name)} is the same.", _OWN_TASK)
    for choice in result.choices:
        least = _LEAST_SAME_BOXES if choice.op in ("NonMaxSuppression", "If", "Loop") else _LEAST_SAME_CHOICES
        if _is_under(choice.agreement, least):
            reason = f"Its {choice.op} chooses as FP32's does only {choice.agreement:.0f}% of the time."
            yield Finding(reason, _OWN_TASK)


def _is_under(percent: float | None, least: float) -> bool:
    return percent is not None and percent < least


def _praise(result: Comparison) -> str:
    if result.task is None:
        return f"It is close to FP32: {_error_size(result.worst)}."
    return "It gives nearly the same answers as FP32."


def _samples(result: Comparison) -> int:
    return max(result.samples, result.confirming_samples)


def _too_few(result: Comparison) -> str:
    count = _samples(result)
    return "One sample is too few to tell." if count == 1 else f"{count} samples are too few to tell."


def _budget(option: str) -> str:
    return (
        f"Quantize with {option}, which leaves the most harmful layers in float. "
        "`onnxq sensitivity` shows which layers do the harm."
    )


def _sqnr_budget() -> str:
    return _budget(f"--min-sqnr {_GOOD_DB:g}")


def _score_budget(good_from: float) -> str:
    return _budget(f"--min-score {good_from:g}")


def _worst_first(outputs: list[OutputError]) -> list[OutputError]:
    return sorted(outputs, key=lambda output: output.sqnr_db)


def _error_size(output: OutputError) -> str:
    if not math.isfinite(output.max_abs_error):
        return f"{shortened(output.name)} holds NaN or infinite values"
    return f"the error in {shortened(output.name)} is {_share(output.sqnr_db)} of its spread"


def _share(sqnr_db: float) -> str:
    """The size of the error beside the signal's, in words."""
    if sqnr_db < 0:
        return "over 100%"
    if sqnr_db > 60:
        return "under 0.1%"
    return f"{100 * 10 ** (-sqnr_db / 20):.1f}%"
