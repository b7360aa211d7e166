"""The kernels that TensorRT-RTX plans for each model. A plan is not a timing."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import onnxq
from benchmarks.lab import EXPORTED, EXPORTERS, Lab, Row, Run


def plans(lab: Lab) -> Iterator[Row]:
    """For sm89 and one sample: all kernels; those of convolutions and products by type; fused attention by type."""
    for name in lab.models():
        own = lab.quantize(name)
        runs = {"FP16": lab.quantize(name, "--format fp16"), "onnxq": own}
        if lab.pythons["modelopt"]:
            runs["Model Optimizer"] = lab.peer(name, "modelopt", "default")
        types = _plan_of(lab, name, own)["layers"]
        quantized = [layer["name"] for layer in own.summary["layers"] if layer["int8"]]
        planned = [layer for layer in quantized if types[layer] == "int8"]
        yield {
            "model": name,
            **{tool: plan_text(lab, name, run) for tool, run in runs.items()},
            "onnxq's INT8 layers that run so": f"{len(planned)} of {len(quantized)}",
        }


def exporters(lab: Lab) -> Iterator[Row]:
    """The attentions that are fused over the samples' range of lengths, by type, of each model's two."""
    for kind in EXPORTED:
        row: Row = {"model": kind}
        for name in lab.models([f"{kind}-by-{exporter}" for exporter in EXPORTERS]):
            run = lab.quantize(name, "--method max --max-samples 8")  # refinement does not change what is fused
            fused = lab.once(("fused", run.output.stem), partial(_fused_attention, run.output))
            counts = ", ".join(f"{count} {dtype}" for dtype, count in fused.items())
            row[name.rpartition("-")[2]] = counts or "none"
        if len(row) > 1:
            yield row


def _fused_attention(model: Path) -> dict[str, int]:
    kernels = onnxq.check(model, build=True).kernels
    return kernels.attention if kernels else {}


def plan_text(lab: Lab, name: str, run: Run) -> str:
    return _text(_plan_of(lab, name, run)) if run.finished else run.failure


def _plan_of(lab: Lab, name: str, run: Run) -> dict | None:
    return lab.once(("plan", run.output.stem), partial(_plan, run.output, lab.samples(name)))


def _plan(model: Path, data: Path) -> dict | None:
    shapes = {name: [1, *values.shape[1:]] for name, values in np.load(data).items()}
    return onnxq.check(model, "tensorrt", build=True, shapes=shapes).to_json()["kernels"]


def _text(plan: dict | None) -> str:
    if plan is None:
        return "does not build"
    parts = [str(plan["total"])]
    for role in ("matrix", "attention"):
        counts = sorted(plan[role].items(), reverse=True)
        if counts:
            parts.append(", ".join(f"{count} {dtype}" for dtype, count in counts))
    return "; ".join(parts)
