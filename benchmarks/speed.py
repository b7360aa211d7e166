"""The time and memory that quantizing takes, each of a whole process."""

import sys
from collections.abc import Iterator

import numpy as np

from benchmarks.accuracy import FP32
from benchmarks.lab import JOBS, Lab, Row, Run, cost_text, gigabytes

_FEW = 16
_METHODS = ("percentile", "kl")


def cost(lab: Lab) -> Iterator[Row]:
    """Time and peak memory of the runs in the peers' table."""
    for name in lab.models():
        row: Row = {"model": name}
        for label, runs in lab.peer_runs(name).items():
            for variant, run in runs.items():
                row[f"{label} {variant}"] = cost_text(run)
        for label, run in lab.own_runs(name).items():
            row[label] = cost_text(run)
        yield row


def floor(lab: Lab) -> Iterator[Row]:
    """Textbook calibration against one FP32 pass, run in turns: the median of the rounds, and their range."""
    for name in lab.models(("resnet50", "distilbert", "vit")):
        count = min(map(len, np.load(lab.samples(name)).values()))
        full_rounds = []
        short_rounds = []
        for turn in range(lab.rounds):
            full_rounds.append(_round(lab, name, count, turn))
            short_rounds.append(_round(lab, name, _FEW, turn))
        whole = {job: _seconds(full_rounds, job) for job in ("floor", *_METHODS)}
        further = {job: (whole[job] - _seconds(short_rounds, job)) / (count - _FEW) for job in whole}
        for method in _METHODS:
            peak = max(runs[method].peak for runs in full_rounds)
            yield {
                "model": name,
                "method": method,
                "cost": f"{np.median(whole[method]):.0f} s, {gigabytes(peak)}",
                "against the floor": _ratios(whole[method] / whole["floor"]),
                "each further sample": f"{1000 * np.median(further[method]):.0f} ms",
                "against the floor's": _ratios(further[method] / further["floor"]),
            }


def _seconds(rounds: list[dict[str, Run]], job: str) -> np.ndarray:
    return np.array([runs[job].seconds for runs in rounds])


def _ratios(ratios: np.ndarray) -> str:
    text = f"{np.median(ratios):.2f}x"
    if len(ratios) > 1:
        text += f" ({ratios.min():.2f} to {ratios.max():.2f})"
    return text


def _round(lab: Lab, name: str, count: int, turn: int) -> dict[str, Run]:
    """One FP32 pass over `count` samples, which is the floor, and each method's calibration on them."""
    command = [sys.executable, JOBS / "floor.py", lab.zoo / name / "model.onnx", lab.samples(name), count]
    runs = {"floor": lab.run((name, "floor", count, turn), lambda _: command)}
    limit = f" --max-samples {count}" if count == _FEW else ""
    for method in _METHODS:
        runs[method] = lab.quantize(name, f"--method {method} {FP32}{limit}", repeat=turn)
    return runs
