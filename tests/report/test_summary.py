"""The short and the full summary, for results that are made by hand."""

from dataclasses import replace
from pathlib import Path

import pytest

from onnxq.report.html import quantization_page
from onnxq.report.summary import summary_text
from onnxq.results.comparison import Comparison, OutputError
from onnxq.results.details import ReportDetails
from onnxq.results.findings import Finding
from onnxq.results.summary import RESCUED, Drift, LayerSummary, SavedFiles, Summary, Trial

SAVED = SavedFiles(Path("m.int8.onnx"), [], 1000, 4000, usage=["how to deploy"], warnings=["about a file"])


def output(name, sqnr_db=30.0, shape_mismatches=0):
    return OutputError(name, sqnr_db, 0.99, 0.1, None, shape_mismatches=shape_mismatches)


def summary_of(*outputs):
    comparison = Comparison(16, list(outputs), verdict="doubtful", warnings=["about the data"], output_mask="mask")
    layers = [
        LayerSummary("first", "Conv", True, True, None, 900, "int8"),
        LayerSummary("second", "Conv", True, False, RESCUED, 100),
    ]
    return Summary("tensorrt", 19, layers, 32, 0, "set aside", comparison, {})


def test_verbose_only_adds_to_the_short_summary():
    summary = replace(
        summary_of(output("y")),
        warnings=["about an option"],
        findings=[Finding("warning", "rule", None, "about a rule", "Mend it")],
        drifts=[Drift("first", 9, 0)],
        trials=[Trial("textbook calibration", 20, True), Trial("ranges", 30, True)],
    )
    short = summary_text(summary, SAVED, verbose=False)
    full = summary_text(summary, SAVED, verbose=True)
    (only_in_short,) = set(short.splitlines()) - set(full.splitlines())
    assert only_in_short.startswith("--verbose adds")
    for part in ("about the data", "about an option", "about a rule", "about a file", "drifted", "10.0% of multiply"):
        assert part in short
    assert "Refined" in full and "Refined" not in short


@pytest.mark.parametrize("worse_outputs", [0, 10])
def test_every_view_warns_of_an_output_with_another_shape(worse_outputs):
    others = [output(f"y{index}", sqnr_db=5) for index in range(worse_outputs)]
    summary = summary_of(*others, output("boxes", shape_mismatches=2))
    views = (
        summary_text(summary, SAVED, verbose=False),
        summary_text(summary, SAVED, verbose=True),
        str(summary.comparison),
        quantization_page("m.onnx", summary, ReportDetails()),
    )
    for view in views:
        assert view.count("boxes had another shape than in FP32 in 2 run(s)") == 1


def test_many_outputs_with_another_shape_are_folded():
    summary = summary_of(*(output(f"y{index}", shape_mismatches=1) for index in range(40)))
    short = summary_text(summary, SAVED, verbose=False)
    assert short.count("wholly wrong") == 6
    assert "34 more output(s) had another shape" in short
