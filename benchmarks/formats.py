"""FP8, INT4 weights and plain FP16, beside the peers that have them."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks import scoring
from benchmarks.cpu import milliseconds
from benchmarks.kernels import plan_text
from benchmarks.lab import Lab, Row, Run, accuracy_text, closeness_text, quantizing, yes_or_no

DECODER = "smollm2-cached"
_ON_CPU = "--format int4 --target onnxruntime"
_CACHED_TOKENS = 64


def fp8(lab: Lab) -> Iterator[Row]:
    """SQNR in dB or KL in millinats (FP8 layers), on the whole evaluation set, and onnxq's kernel plan for sm89."""
    for name in lab.models(("resnet50", "minilm", "vit", "dinov2", "smollm2")):
        runs = {}
        if lab.pythons["modelopt"]:
            variant = "fp8-fp32" if name == "smollm2" else "fp8"  # with an FP16 remainder, its SmolLM2 gives NaN
            runs["Model Optimizer"] = lab.peer(name, "modelopt", variant)
        own = lab.quantize(name, "--format fp8")
        runs["onnxq"] = own
        cells = {tool: accuracy_text(lab.score(name, run, whole=True)) for tool, run in runs.items()}
        share = f"{own.summary['shares']['fp8']:.1f}%"
        yield {"model": name, **cells, "multiply-adds in FP8": share, "kernels": plan_text(lab, name, own)}


def int4(lab: Lab) -> Iterator[Row]:
    """SmolLM2 in blocks of 64, on the whole evaluation set. KL is in millinats, and lower is better."""
    for name in lab.models(("smollm2",)):
        runs = {"onnxruntime's": lab.peer(name, "onnxruntime", "int4")}
        if lab.pythons["modelopt"]:
            runs["Model Optimizer's AWQ"] = lab.peer(name, "modelopt", "awq")
        runs["onnxq"] = lab.quantize(name, "--format int4")
        for tool, run in runs.items():
            figures = lab.score(name, run, whole=True)
            if isinstance(figures, str):
                yield {"quantizer": tool, "KL": figures}
                continue
            yield {
                "quantizer": tool,
                "KL": f"{figures['kl']:.0f}",
                "same next token": f"{figures['agreement']:.1f}%",
                "INT4 layers": f"{figures['weights']} of {figures['layers']}",
                "file": _size(run),
            }


def decoding(lab: Lab) -> Iterator[Row]:
    """One step of SmolLM2 after 64 tokens, in a plain onnxruntime session."""
    for name in lab.models((DECODER,)):
        source = lab.zoo / name / "model.onnx"
        texts = lab.zoo / name / "sentences.txt"
        flags = f"{_ON_CPU} --tokenizer {texts.with_name('tokenizer.json')}"
        runs = {
            "onnxruntime's INT4": lab.peer(name, "onnxruntime", "int4-fast"),
            "onnxq": lab.run((name, "onnxq"), quantizing(source, texts, flags)),
        }
        models = [source, *(run.output for run in runs.values())]
        times = lab.once(("decoding", name), partial(_step_times, models))
        for label, model, taken in zip(("FP32", *runs), models, times, strict=True):
            yield {"model": label, "step": f"{taken:.1f} ms", "file": f"{model.stat().st_size / 1e6:.0f} MB"}


def fp16(lab: Lab) -> Iterator[Row]:
    """SQNR in dB or KL in millinats, with every FP16 result rounded to FP16, and the largest value in any of them."""
    for name in lab.models():
        run = lab.quantize(name, "--format fp16")
        figures = lab.once(("rounded", name, lab.every), partial(_rounded, lab, name, run))
        layers = [layer["format"] == "fp16" for layer in run.summary["layers"] if layer["weighted"]]
        yield {
            "model": name,
            "SQNR dB": closeness_text(figures),
            "FP16 layers": f"{sum(layers)} of {len(layers)}",
            "largest value": f"{figures['largest']:.0f}",
            "file": _size(run),
            "builds": yes_or_no(lab.builds(run.output)),
        }


def _rounded(lab: Lab, name: str, run: Run) -> dict[str, float]:
    rounded = lab.path(name, "rounded.onnx")
    scoring.write_rounded(run.output, rounded)
    largest = scoring.largest_half(lab.zoo / name, rounded, lab.every)
    return scoring.score(lab.zoo / name, rounded, every=lab.every) | {"largest": largest}


def _step_times(models: list[Path]) -> list[float]:
    return milliseconds(models, _step_feed(models[0]))


def _step_feed(model: Path) -> dict[str, np.ndarray]:
    """One new token, after a cache of random values."""
    random = np.random.default_rng(0)
    feed = {
        "input_ids": np.int64([[100]]),
        "position_ids": np.int64([[_CACHED_TOKENS]]),
        "attention_mask": np.ones((1, _CACHED_TOKENS + 1), np.int64),
    }
    for cache in onnxruntime.InferenceSession(model).get_inputs():
        if len(cache.shape) == 4:
            _, heads, _, width = cache.shape
            feed[cache.name] = random.standard_normal((1, heads, _CACHED_TOKENS, width), np.float32)
    return feed


def _size(run: Run) -> str:
    """Of the model and its external data."""
    files = run.output.parent.glob(f"{run.output.name}*")
    return f"{sum(path.stat().st_size for path in files) / 1e6:.1f} MB"
