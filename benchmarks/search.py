"""Finding the layers that hurt, and meeting a budget."""

import sys
from collections.abc import Iterator
from functools import partial

import onnxq
from benchmarks.lab import OUTPUT_MASKS, Lab, Row
from benchmarks.stages import open_bench
from onnxq.analysis.budget import meet_budget
from onnxq.analysis.comparison import Gates
from onnxq.analysis.finishing import finish
from onnxq.analysis.quantization import calibrate
from onnxq.graph.to_proto import to_proto

_RAISE_DB = 5


def sensitivity(lab: Lab) -> Iterator[Row]:
    """`onnxq sensitivity --method percentile`, against building and running the whole model for each layer."""
    for name in lab.models(("resnet50", "distilbert")):
        folder = lab.zoo / name
        ranking = [sys.executable, "-m", "onnxq", "sensitivity", folder / "model.onnx", "--data", lab.samples(name)]
        ranking += ["--method", "percentile", "--json"]
        whole = [sys.executable, "-m", "benchmarks.jobs.whole_models", folder]
        own, plain = (
            lab.run((name, key), lambda output, words=words: [*words, output.with_suffix(".json")])
            for key, words in (("sensitivity", ranking), ("whole models", whole))
        )
        expected = plain.summary
        gap = max(abs(layer["sqnr_db"] - expected[layer["name"]]) for layer in own.summary["layers"])
        yield {
            "model": name,
            "layers or groups": len(expected),
            "samples": own.summary["samples"],
            "whole models": f"{plain.seconds:.0f} s",
            "onnxq": f"{own.seconds:.0f} s",
            "ratio": f"{own.seconds / plain.seconds:.2f}",
            "largest difference": f"{gap:.2f} dB",
        }


def budget(lab: Lab) -> Iterator[Row]:
    """--min-sqnr at 5 dB over what the default options give on the samples set aside."""
    for name in lab.models(("minilm", "ocr-det")):
        yield lab.once(("budget", name), partial(_budget_row, lab, name))


def _budget_row(lab: Lab, name: str) -> Row:
    mask = OUTPUT_MASKS.get(name)
    bench = open_bench(lab.zoo / name, output_mask=mask)
    calibrated = calibrate(bench)
    least = round(finish(bench, calibrated).summary.comparison.sqnr_db + _RAISE_DB, 1)
    _, met, ranking = meet_budget(bench, calibrated, Gates(min_sqnr=least), partial(finish, bench))
    reverted = {}
    unseen = onnxq.compare(
        lab.zoo / name / "model.onnx", to_proto(met.model), lab.samples(name, "eval"), output_mask=mask
    )
    for unit in ranking.layers:
        reverted |= dict.fromkeys(unit.members, "ranked")
        ranked = finish(bench, calibrated.keeping_float(reverted)).summary
        if ranked.comparison.sqnr_db >= least:
            break
    return {
        "model": name,
        "budget dB": f"{least:.1f}",
        "set aside": f"{met.summary.comparison.sqnr_db:.1f}",
        "evaluation": f"{unseen.sqnr_db:.1f}",
        "multiply-adds in INT8": f"{met.summary.int8_share:.1f}%",
        "in ranked order": f"{ranked.int8_share:.1f}%",
    }
