"""Sensitivity the plain way, with the whole model built and run for each layer. Writes each layer's SQNR as JSON.

usage: python -m benchmarks.jobs.whole_models FOLDER OUTPUT
"""

import json
import sys
from pathlib import Path

from benchmarks.stages import first_stages
from onnxq.passes.emit import emit
from onnxq.passes.layer_groups import layer_groups
from onnxq.pipeline.calibration import calibrate_model

if __name__ == "__main__":
    prepared, split = first_stages(Path(sys.argv[1]), method="percentile", remainder="fp32")
    candidate, figures = calibrate_model(prepared, split)[0], {}
    for group in layer_groups(candidate):
        variant, _ = emit(candidate.model, group.plan, candidate.solution, candidate.settings)
        figures[group.names[0]] = split.evaluator.score(variant).sqnr_db
    Path(sys.argv[2]).write_text(json.dumps(figures))
