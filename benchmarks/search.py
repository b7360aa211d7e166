"""Finding the layers that hurt, and meeting a budget."""

import sys
from collections.abc import Iterator
from functools import partial

import onnxq
from benchmarks.lab import OUTPUT_MASKS, Lab, Row
from benchmarks.stages import first_stages
from onnxq.evaluation.gates import Gates
from onnxq.graph.ir import Model
from onnxq.graph.to_proto import to_proto
from onnxq.passes.candidate import Candidate
from onnxq.pipeline.calibration import calibrate_model
from onnxq.pipeline.finishing import finish
from onnxq.pipeline.remainder import measure_remainder
from onnxq.results.summary import int8_share
from onnxq.search.budget import meet_budget
from onnxq.search.sensitivity import rank_layers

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
    prepared, split = first_stages(lab.zoo / name, output_mask=mask)
    candidate, trials = calibrate_model(prepared, split)
    remainder = measure_remainder(candidate, trials, split, is_small=False)

    def build(one: Candidate) -> Model:
        return finish(prepared, one, split.calibration.samples.profile, remainder).model

    evaluator, reverted = split.evaluator, {}
    least = round(evaluator.score(build(candidate)).sqnr_db + _RAISE_DB, 1)
    ranking = rank_layers(candidate, evaluator, prepared.multiply_adds, split.executor, "sqnr")
    met, _ = meet_budget(candidate, lambda: ranking, Gates(min_sqnr=least), build, evaluator, split.wider(256))
    unseen = onnxq.compare(
        lab.zoo / name / "model.onnx", to_proto(build(met)), lab.samples(name, "eval"), output_mask=mask
    )
    for group in ranking.layers:
        reverted |= dict.fromkeys(group.members, "ranked")
        if evaluator.score(build(ranked := candidate.keeping_float(reverted))).sqnr_low_db >= least:
            break
    return {
        "model": name,
        "budget dB": f"{least:.1f}",
        "set aside": f"{evaluator.score(build(met)).sqnr_db:.1f}",
        "evaluation": f"{unseen.sqnr_db:.1f}",
        "multiply-adds in INT8": f"{int8_share(prepared.summaries(met.plan)):.1f}%",
        "in ranked order": f"{int8_share(prepared.summaries(ranked.plan)):.1f}%",
    }
