"""Real engines on this machine's GPU. It needs onnxq's extra `engine`, and TensorRT or TensorRT-RTX."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import onnxq
from benchmarks.lab import TRANSFORMERS, Lab, Row, Run
from onnxq.speed.builders import python_builder

BATCHES = (1, 32)


def engines(lab: Lab) -> Iterator[Row]:
    """Each file as a TensorRT engine: its time, its speed as a multiple of guarded FP16's, and its own accuracy."""
    python_builder()  # a missing GPU ends the run now, and is no cell of the table
    for name in lab.models():
        source = lab.zoo / name / "model.onnx"
        data = lab.samples(name, "eval")
        for label, run in _files(lab, name).items():
            row: Row = {"model": name, "file": label}
            if not run.finished:
                yield row | {"accuracy": run.failure}
                continue
            for batch in BATCHES:
                measure = partial(_speed, source, run, data, batch)
                row[f"batch {batch}"] = lab.once(("gpu", run.output.stem, batch), measure)
            yield row | {"accuracy": lab.once(("gpu", run.output.stem), partial(_accuracy, source, run, data))}


def _files(lab: Lab, name: str) -> dict[str, Run]:
    """On a transformer, the two further INT8 files show what per-token scales and rotations cost."""
    runs = {"FP16": lab.quantize(name, "--format fp16"), "onnxq INT8": lab.quantize(name)}
    if name in TRANSFORMERS:
        runs["onnxq INT8, static scales"] = lab.quantize(name, "--static-scales")
        runs["onnxq INT8, rotations"] = lab.quantize(name, "--refine best")
    runs["onnxq FP8"] = lab.quantize(name, "--format fp8")
    if lab.pythons["modelopt"]:
        runs["Model Optimizer INT8"] = lab.peer(name, "modelopt", "default")
        runs["Model Optimizer FP8"] = lab.peer(name, "modelopt", "fp8")
    return runs


def _speed(source: Path, run: Run, data: Path, batch: int) -> str:
    try:
        speed = onnxq.bench(source, run.output, onnxq.Data(data, batch_size=batch), runtime="tensorrt")
    except onnxq.Error as refusal:  # such as FP8 on an older GPU
        return str(refusal)
    if speed.batch_size != batch:
        return f"only batch {speed.batch_size}"
    return f"{speed.quantized_ms:.3g} ms, {speed.speedup:.2f}x ({speed.speedup_low:.2f} to {speed.speedup_high:.2f})"


def _accuracy(source: Path, run: Run, data: Path) -> str:
    try:
        result = onnxq.compare(source, run.output, data, runtime="tensorrt")
    except onnxq.Error as refusal:
        return str(refusal)
    score = f", {result.task.name} {result.task.score:.1f}%" if result.task else ""
    return f"{result.sqnr_db:.1f} dB{score}; {result.int8_layers} of {result.weighted_layers} layers in INT8"
