"""How close quantized models are to FP32, on samples that calibration never saw."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from statistics import median

import onnxq
from benchmarks.formats import DECODER
from benchmarks.lab import (
    BILLION,
    CORE,
    DEFAULT,
    MOBILE,
    REFERENCE,
    Lab,
    Outcome,
    Row,
    Run,
    accuracy_text,
    closeness_text,
    gigabytes,
    yes_or_no,
)

FP32 = "--remainder fp32"
_METHODS = ("max", "percentile", "kl", "mse")


def outcomes(lab: Lab) -> dict[str, dict[str, Outcome]]:
    """For each model, the best that each tool reached. The peers' table and the picture show these."""
    found = {}
    for name in lab.models():
        found[name] = {}
        for label, runs in lab.peer_runs(name).items():
            found[name][label] = best_of(lab.score(name, run) for run in runs.values())
        for label, run in lab.own_runs(name).items():
            found[name][label] = lab.score(name, run)
    return found


def best_of(tried: Iterable[Outcome]) -> Outcome:
    """The outcome that is closest to FP32."""
    return max(tried, key=_closeness)


def _closeness(outcome: Outcome) -> float:
    """Higher is better. A failure or a NaN is the worst."""
    if isinstance(outcome, str):
        return -math.inf
    figure = -outcome["kl"] if "kl" in outcome else outcome["sqnr"]
    return -math.inf if math.isnan(figure) else figure


def peers(lab: Lab) -> Iterator[Row]:
    """Each tool at its best: output SQNR in dB (INT8 layers). KL is a language model's divergence in millinats."""
    for name, tools in outcomes(lab).items():
        cells = {tool: accuracy_text(outcome) for tool, outcome in tools.items()}
        yield {"model (layers)": f"{name} ({tools[DEFAULT]['layers']})", **cells}


def draws(lab: Lab) -> Iterator[Row]:
    """onnxq's defaults on several draws of the calibration data, each scored on the same unseen samples."""
    jobs = [(name, "") for name in lab.models((*REFERENCE, "ocr-angle"))]
    jobs += [(name, "--format int4") for name in lab.models(["smollm2"])]
    for name, flags in jobs:
        runs = [lab.quantize(name, flags, split=f"draw-{index}") for index in range(lab.draws)]
        ranked = sorted((lab.score(name, run, whole=True, split="unseen") for run in runs), key=_closeness)
        counts = [outcome["weights"] for outcome in ranked]
        yield {
            "model": f"{name} {flags}".strip(),
            "median": closeness_text(ranked[(len(ranked) - 1) // 2]),
            "worst": closeness_text(ranked[0]),
            "best": closeness_text(ranked[-1]),
            "layers quantized": f"{min(counts)} to {max(counts)} of {ranked[0]['layers']}",
            "most left float for accuracy": f"{max(run.summary['rescued_share'] for run in runs):.1f}%",
            "median time": f"{median(run.seconds for run in runs):.0f} s",
            "peak": gigabytes(max(run.peak for run in runs)),
        }


def settings(lab: Lab) -> Iterator[Row]:
    """The same figures for every setting that each peer was tried with."""
    for name in lab.models():
        row: Row = {"model": name}
        for label, runs in lab.peer_runs(name).items():
            for variant, run in runs.items():
                row[f"{label} {variant}"] = accuracy_text(lab.score(name, run))
        yield row


def whole(lab: Lab) -> Iterator[Row]:
    """onnxq's defaults, on the whole of each evaluation set. KL is in millinats, and lower is better."""
    for name in lab.models():
        run = lab.quantize(name)
        own = lab.score(name, run, whole=True)
        yield {
            "model": name,
            "SQNR dB": closeness_text(own),
            "INT8 layers": f"{own['int8']} of {own['layers']}",
            "multiply-adds in INT8": f"{run.summary['int8_share']:.1f}%",
            "left float for accuracy": f"{run.summary['rescued_share']:.1f}%",
            "top-1, FP32": f"{own['fp32']:.2f}" if "top1" in own else None,
            "top-1, INT8": f"{own['top1']:.2f}" if "top1" in own else None,
            "same next token": f"{own['agreement']:.1f}%" if "agreement" in own else None,
            "file": f"{run.summary['size'] / 1e6:.1f} MB",
            "builds": yes_or_no(lab.builds(run.output)),
        }


def methods(lab: Lab) -> Iterator[Row]:
    """Textbook calibration (--refine none --remainder fp32): SQNR in dB, and INT8 layers."""
    for name in lab.models(CORE):
        runs = {method: lab.quantize(name, f"--method {method} {FP32}") for method in _METHODS}
        figures = {method: accuracy_text(lab.score(name, run)) for method, run in runs.items()}
        all_build = all(lab.builds(run.output) for run in runs.values())
        yield {"model": name, **figures, "all build": yes_or_no(all_build)}


def variety(lab: Lab) -> Iterator[Row]:
    """The zoo's other models with default options. SQNR is that of the worst output, from `onnxq compare`."""
    own_names = {folder.name for folder in lab.zoo.iterdir() if "-by-" not in folder.name}  # those are `exporters`
    others = own_names - {*REFERENCE, *MOBILE, DECODER, BILLION}
    for name in lab.models(sorted(others)):
        run = lab.quantize(name)
        sqnr, int8, layers = lab.once(("compare", name), partial(_compared, lab, name, run))
        yield {
            "model": name,
            "SQNR dB": f"{sqnr:.1f}",
            "INT8 layers": f"{int8} of {layers}",
            "multiply-adds in INT8": f"{run.summary['int8_share']:.1f}%",
            "builds": yes_or_no(lab.builds(run.output)),
        }


def _compared(lab: Lab, name: str, run: Run) -> list[float]:
    result = onnxq.compare(lab.zoo / name / "model.onnx", run.output, lab.samples(name, "eval"))
    return [result.sqnr_db, result.int8_layers, result.weighted_layers]
