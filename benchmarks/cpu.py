"""The target `onnxruntime`: its speed and accuracy on this CPU."""

import time
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import scoring
from benchmarks.lab import MOBILE, Lab, Row, Run, has_vnni, quantizing

_TARGET = "--target onnxruntime"
_CNNS = (*MOBILE, "efficientnet", "resnet50", "yolox")
_ENCODERS = ("minilm", "distilbert", "reranker")
_SESSIONS = 6
_TURNS = 15


def latency(lab: Lab) -> Iterator[Row]:
    """Speed as a multiple of FP32's, for one sample; SQNR in dB from the fused integer kernels; the file's size."""
    for name in lab.models(_CNNS + _ENCODERS):
        variant = _rival_variant(name)
        runs = {"onnxruntime's": lab.peer(name, "onnxruntime", variant), "onnxq": lab.quantize(name, _TARGET)}
        fp32, *others = _timed(lab, name, runs.values())
        row: Row = {"model": name, "FP32": f"{fp32:.1f} ms", "its quantizer": variant}
        for (label, run), taken in zip(runs.items(), others, strict=True):
            row[label] = _text(lab, name, run, fp32 / taken)
        yield row


def tuning(lab: Lab) -> Iterator[Row]:
    """The same figures under --tune, which writes no model if none is faster than FP32."""
    for name in lab.models(MOBILE):
        command = quantizing(lab.zoo / name / "model.onnx", lab.samples(name), f"{_TARGET} --tune")
        run = lab.run((name, "tuned"), command, may_fail=True)
        if not run.finished:
            yield {"model": name, "onnxq --tune": f"exit status {run.status}", "multiply-adds in INT8": None}
            continue
        fp32, tuned = _timed(lab, name, [run])
        share = f"{run.summary['int8_share']:.1f}%"
        yield {"model": name, "onnxq --tune": _text(lab, name, run, fp32 / tuned), "multiply-adds in INT8": share}


def _rival_variant(name: str) -> str:
    """Without VNNI, full-range weights saturate the kernels' sums. That costs the encoders several dB."""
    if name in _CNNS:
        return "static"
    return "dynamic" if has_vnni() else "dynamic-7bit"


def _text(lab: Lab, name: str, run: Run, speedup: float) -> str:
    figures = lab.score(name, run, fused=True, whole=True)
    top = f", top-1 {figures['top1']:.1f} of {figures['fp32']:.1f}" if "top1" in figures else ""
    count = f" ({figures['int8']})" if figures["layers"] else ""
    return f"{speedup:.2f}x; {figures['sqnr']:.1f} dB{count}{top}; {run.output.stat().st_size / 1e6:.1f} MB"


def _timed(lab: Lab, name: str, runs: Iterable[Run]) -> list[float]:
    models = [lab.zoo / name / "model.onnx", *(run.output for run in runs)]
    feed = {key: values[:1].copy() for key, values in np.load(lab.samples(name)).items()}
    return lab.once(("latency", models[-1].stem), partial(milliseconds, models, feed))


def milliseconds(models: Sequence[Path], feed: dict[str, np.ndarray]) -> list[float]:
    """The time of each model: the mean of its medians in several sessions, as two sessions can differ by 5%."""
    return np.mean([_median_milliseconds(models, feed) for _ in range(_SESSIONS)], 0).tolist()


def _median_milliseconds(models: Sequence[Path], feed: dict[str, np.ndarray]) -> np.ndarray:
    """The models take turns, and each turn's first run only warms the caches."""
    sessions = [scoring.session(model, fused=True) for model in models]
    seconds = np.zeros((_TURNS, len(models)))
    for turn, index in np.ndindex(seconds.shape):
        sessions[index].run(None, feed)
        start = time.perf_counter()
        sessions[index].run(None, feed)
        seconds[turn, index] = time.perf_counter() - start
    return 1000 * np.median(seconds, 0)
