"""One verdict in plain words, with the next thing to try."""

import math
from dataclasses import replace

from onnxq.errors import shortened
from onnxq.evaluation.gates import Gates
from onnxq.results.comparison import Comparison, TaskScore
from onnxq.results.summary import FAR_DB

_GOOD_DB, _GOOD_LOW_DB = 25.0, 20.0
_EXCUSING_LOW_DB, _MOST_EXCUSED_POINTS = 30.0, 5.0
_LEAST_SAMPLES = 8
_LEAST_SAME_CHOICES = 80.0
_LEAST_SAME_BOXES = 25.0  # which of several overlapping boxes survives NMS matters little
_RANKING = "`onnxq sensitivity` shows which layers do the harm."
_MORE_SAMPLES = "Judge it on a few hundred samples that did not calibrate: `onnxq compare`, or --eval-data."


def with_verdict(result: Comparison, gates: Gates, origin: str = "evaluation") -> Comparison:
    """The result with the gates that it fails, and its verdict. `origin` is where its samples are from."""
    result = replace(result, failures=gates.failures(result))
    verdict, reason, next_step = _verdict(result, origin)
    # A limit on SQNR says nothing of a task's score.
    own_limits = gates if result.task is None else replace(gates, min_sqnr=None)
    if verdict == "bad" and result.passed and (own_limits or (gates and result.task and result.task.is_vague)):
        verdict, reason = "doubtful", f"It keeps the limits that you set, but they are loose. {reason}"
    return replace(result, verdict=verdict, verdict_reason=reason, next_step=next_step)


def _verdict(result: Comparison, origin: str) -> tuple[str, str, str]:
    if result.overflows:
        reason = (
            f"On these samples {shortened(result.overflows[0])!r} grows too large for FP16, where it would be infinite."
        )
        return "bad", reason, "Calibrate on samples as large as these, or quantize with --remainder fp32."
    verdict, reason = _by_error(result) if result.task is None else _by_score(result, result.task)
    if result.failures:
        verdict, reason = "bad", f"It misses a limit that you set: {'; '.join(result.failures)}."
    if result.warnings:
        reason = f"The samples or labels look wrong, so no figure here can be trusted. {result.warnings[0]}."
        return "bad" if verdict == "bad" else "doubtful", reason, "Mend that, and run it again."
    if verdict != "bad" and result.samples < _LEAST_SAMPLES:
        few = _too_few(result)
        return "doubtful", few if result.task is not None else f"{few} {reason}", _MORE_SAMPLES
    if verdict == "good" and (doubt := _doubt(result)):
        return "doubtful", f"{reason} {doubt[0]}", doubt[1]
    is_vague = result.task is not None and result.task.is_vague
    if verdict == "good":
        return verdict, reason, _MORE_SAMPLES if is_vague or origin != "evaluation" else "Try it where it will run."
    if verdict == "doubtful" and is_vague:
        return verdict, reason, _MORE_SAMPLES
    budget = f"--min-sqnr {_GOOD_DB:g}" if result.task is None else f"--min-score {math.floor(result.task.good_from)}"
    budget = "that limit as a budget" if result.failures else budget
    return verdict, reason, f"Quantize with {budget}, which leaves the most harmful layers in float. {_RANKING}"


def _by_score(result: Comparison, task: TaskScore) -> tuple[str, str]:
    """Where the samples are too few for the score to decide, the size of the error does."""
    if task.is_vague and not task.skips_padding and not result.sqnr_db >= FAR_DB:
        return _by_error(result)
    if task.score >= task.good_from and not task.is_vague:
        return "good", "It gives nearly the same answers as FP32."
    shortfall = task.good_from - task.score  # among a few samples, one near tie costs several points
    least_db = _GOOD_LOW_DB if shortfall <= 0 else _EXCUSING_LOW_DB
    if task.is_vague and shortfall <= _MOST_EXCUSED_POINTS and result.sqnr_low_db >= least_db:
        return "good", f"It is close to FP32: {_error_size(result)}. {_too_few(result, 'a precise score')}"
    if task.is_vague:
        return "doubtful", _too_few(result)
    if task.score < task.bad_under:
        return "bad", "It often gives other answers than FP32. Do not deploy it untested."
    return "doubtful", "Its answers differ from FP32's often enough that users may notice."


def _by_error(result: Comparison) -> tuple[str, str]:
    if not result.sqnr_db >= FAR_DB:
        return "bad", f"It is FAR FROM FP32: {_error_size(result)}. Do not deploy it untested."
    if result.sqnr_db < _GOOD_DB:
        return "doubtful", f"It is noticeably off FP32: {_error_size(result)}. That harms some tasks and not others."
    return "good", f"It is close to FP32: {_error_size(result)}."


def _doubt(result: Comparison) -> tuple[str, str] | None:
    """What speaks against a result whose main figure is good, and what to do about it."""
    own_task = "Check it on your own task, with --metric."
    if result.task is not None and result.task.concern:
        return f"But {result.task.concern}.", own_task
    if result.task is not None and result.task.skips_padding and math.isfinite(result.sqnr_db):
        return None  # SQNR may be that of padding, which nobody reads
    if not result.sqnr_db >= FAR_DB:
        return f"But {_error_size(result)}.", own_task
    if result.sqnr_low_db < (_GOOD_LOW_DB if result.task is None else FAR_DB) <= result.sqnr_db - 3:
        doubt = f"But the samples vary so much that on unseen ones the error may reach {_share(result.sqnr_low_db)}."
        return doubt, "Calibrate and judge on more samples, with the largest inputs that you expect among them."
    if result.task is None:
        if changed := [output.name for output in result.judged if output.shape_mismatches]:
            return f"But {shortened(changed[0])!r} sometimes has another shape.", own_task
        for output in () if result.choices else result.outputs:
            if not output.is_float and output.agreement is not None and output.agreement < _LEAST_SAME_CHOICES:
                return f"But only {output.agreement:.0f}% of {shortened(output.name)} is the same.", own_task
            if not output.counts and not output.sqnr_db >= FAR_DB:
                return (
                    f"But {shortened(output.name)}, which is taken for state, is far off.",
                    "Name what counts with --judge-output.",
                )
        for choice in result.choices:
            least = _LEAST_SAME_BOXES if choice.op in ("NonMaxSuppression", "If", "Loop") else _LEAST_SAME_CHOICES
            if choice.agreement is not None and choice.agreement < least:
                return f"But its {choice.op} chooses as FP32's does only {choice.agreement:.0f}% of the time.", own_task
    return None


def _too_few(result: Comparison, purpose: str = "") -> str:
    count = result.samples if result.task is None else result.task.samples
    samples = "One sample is" if count == 1 else f"{count} samples are"
    return f"{samples} too few {f'for {purpose}' if purpose else 'to tell'}."


def _error_size(result: Comparison) -> str:
    worst = result.worst
    if not math.isfinite(worst.max_abs_error):
        return f"{shortened(worst.name)} holds NaN or infinite values"
    return f"the error in {shortened(worst.name)} is {_share(worst.sqnr_db)} of its size"


def _share(sqnr_db: float) -> str:
    return "over 100%" if sqnr_db < 0 else "under 0.1%" if sqnr_db > 60 else f"{100 * 10 ** (-sqnr_db / 20):.1f}%"
