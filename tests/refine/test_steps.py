"""The list of steps: one can be added or removed alone, and the float layers travel with the candidate."""

from dataclasses import replace

import pytest

from onnxq.refine import layer_fit, refinement
from onnxq.refine.step import LayerTechnique, Step
from onnxq.refine.steps import STEPS
from onnxq.refine.techniques import attention
from tests.helpers import error_db, float_layers, makers, quantize
from tests.nets import Net, normal
from tests.refine.test_refinement_fallbacks import attention as attention_model
from tests.refine.test_refinement_fallbacks import uniform

QUANTIZED = ["DequantizeLinear"] * 2


def two_layers():
    net = Net()
    return net.model(net.dense(net.op("Tanh", net.dense(net.input(["N", 32]), name="first")), name="second"))


def refined(monkeypatch, *steps):
    monkeypatch.setattr(refinement, "STEPS", steps)
    return quantize(two_layers(), normal(64, 32), remainder="fp32")


def leaving_float(*names):
    """A step that leaves exactly these layers in float."""

    def run(best, context):
        candidate = best.candidate.with_float_layers(dict.fromkeys(names, "on trial"))
        return context.trials.score(f"{names} in float", candidate, best.techniques)

    return Step(run)


@pytest.mark.parametrize("removed", range(len(STEPS)))
def test_any_step_can_be_removed_alone(monkeypatch, removed):
    monkeypatch.setattr(refinement, "STEPS", STEPS[:removed] + STEPS[removed + 1 :])
    model = attention_model(32, 0.02)
    result = quantize(model, uniform(32, 1) + 0.5)
    assert error_db(model, result, uniform(32, 2) + 0.5) > 20
    techniques = {trial.technique for trial in result.summary.trials}
    assert ("ranges" in techniques) == (STEPS[removed] is not layer_fit.STEP)
    assert ("INT8 attention" in techniques) == (STEPS[removed] is not attention.STEP)


def test_a_candidates_float_layers_are_scored_and_written_in_float(monkeypatch):
    result = refined(monkeypatch, leaving_float("first"))
    assert float_layers(result) == {"first": "on trial"}
    assert "DequantizeLinear" not in makers(result.model, "first")
    assert makers(result.model, "second") == QUANTIZED
    textbook, trial = result.summary.trials
    assert trial.sqnr_db > textbook.sqnr_db + 1


def test_a_float_layer_can_be_taken_back(monkeypatch):
    result = refined(monkeypatch, leaving_float("first"), leaving_float())
    assert makers(result.model, "first") == QUANTIZED
    assert result.model == refined(monkeypatch).model


def test_a_layer_technique_that_does_harm_is_caught_by_the_fallback(monkeypatch):
    def zero_a_weight(candidate, measured):
        weight = candidate.solution.weights["first"]
        return candidate.with_weights({"first": replace(weight, levels=0 * weight.levels, is_nearest=False)})

    monkeypatch.setattr(refinement, "LAYER_TECHNIQUES", [LayerTechnique("zeroing", zero_a_weight)])
    result = quantize(two_layers(), normal(64, 32), max_float=0)
    zeroing = next(trial for trial in result.summary.trials if trial.technique == "zeroing")
    assert zeroing.sqnr_db < 3
    assert not zeroing.kept
    assert error_db(two_layers(), result, normal(64, 32, seed=2)) > 30
