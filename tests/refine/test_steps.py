"""The list of steps: one can be added or removed alone, and the float layers travel with the candidate."""

from dataclasses import replace

import pytest

from onnxq.refine import refinement
from onnxq.refine.in_turn import in_turn
from onnxq.refine.step import Proposal, Step
from onnxq.refine.steps import STEPS
from onnxq.refine.techniques import attention, ranges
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

    def run(state, context):
        candidate = state.best.candidate.with_float_layers(dict.fromkeys(names, "on trial"))
        return replace(state, best=context.trials.score(f"{names} in float", candidate, state.best.techniques))

    return Step(run)


@pytest.mark.parametrize("removed", range(len(STEPS)))
def test_any_step_can_be_removed_alone(monkeypatch, removed):
    monkeypatch.setattr(refinement, "STEPS", STEPS[:removed] + STEPS[removed + 1 :])
    model = attention_model(32, 0.02)
    result = quantize(model, uniform(32, 1) + 0.5)
    assert error_db(model, result, uniform(32, 2) + 0.5) > 20
    techniques = {trial.technique for trial in result.summary.trials}
    assert ("ranges" in techniques) == (STEPS[removed] is not ranges.STEP)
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


def test_a_proposal_is_made_once_whichever_layers_are_float(monkeypatch):
    calls = []

    def zero_a_weight(best, measurements):
        calls.append(best)
        weight = best.solution.weights["first"]
        return best.with_weights({"first": replace(weight, levels=0 * weight.levels, is_nearest=False)})

    step = in_turn(Proposal("zeroing", zero_a_weight))
    dropped = refined(monkeypatch, step).summary.trials[-1]
    assert not dropped.kept
    assert dropped.sqnr_db < 3

    calls.clear()
    result = refined(monkeypatch, step, leaving_float("first"), step)
    assert len(calls) == 1
    assert float_layers(result) == {"first": "on trial"}
    assert next(trial for trial in result.summary.trials if trial.technique == "zeroing").sqnr_db > 30
