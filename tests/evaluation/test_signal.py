"""What counts as signal, and which outputs count."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnxq
from onnxq.numerics.signal import SignalAndNoise
from tests.evaluation.test_tasks import noisy, tokens
from tests.helpers import PLAIN, cli, float_layers, quantize, run, run_rounding, spread_db, true_db, with_constants
from tests.nets import F32, Net, fragile_chain, mlp, normal, value

DATA, UNSEEN = normal(128, 32), normal(500, 32, seed=2)


def streamed(wanted, given):
    error = SignalAndNoise()
    for want, got in zip(wanted, given, strict=True):
        error.add(want, got)
    return error


@given(st.integers(0, 999), st.sampled_from([0, 48, -290, 1e4, -48000]))
def test_signal_is_the_variance_at_each_position(seed, offset):
    random = np.random.default_rng(seed)
    want = offset + random.normal(0, 5, (3, 4)) + random.normal(size=(random.integers(2, 30), 3, 4))
    got = want + random.normal(0, 0.1, want.shape)
    assert streamed(want, got).sqnr_db == pytest.approx(spread_db(want, got), abs=1e-6)


@given(st.integers(0, 999))
def test_an_axis_whose_length_varies_has_one_mean_in_any_order(seed):
    random = np.random.default_rng(seed)
    want = [np.arange(4) * 9 + random.normal(size=(length, 4)) for length in random.permutation([3, 3, 3, 5, 1, 8])]
    got = [values + random.normal(0, 0.1, values.shape) for values in want]
    assert streamed(want, got).sqnr_db == pytest.approx(spread_db(np.vstack(want), np.vstack(got)), abs=1e-6)


@given(st.integers(0, 999), st.sampled_from([-100, -1e4, -1e9, -np.inf]))
def test_a_mask_is_no_signal_wherever_it_lies(seed, low):
    random = np.random.default_rng(seed)
    logits = random.normal(0, 2, (40, 8))
    errors = random.normal(0, 0.1, logits.shape)
    is_real = random.random(logits.shape) < 0.7
    is_real[:10], is_real[20] = True, False  # the first samples have no mask, and one has nothing else
    real = np.ma.masked_array(logits, ~is_real)
    variance = np.square(real - real.mean(0)).sum() / (real.count() - 8)
    error = streamed(np.where(is_real, logits, low), np.where(is_real, logits + errors, low))
    assert error.sqnr_db == pytest.approx(10 * np.log10(variance / np.square(errors[is_real]).mean()), abs=1e-6)
    assert streamed(np.where(is_real, logits, low), logits).sqnr_db < 0  # a model that loses the mask


def test_one_sample_is_judged_by_its_own_spread():
    want = 48 + normal(1, 5000)
    assert streamed(want, want + 0.1).sqnr_db == pytest.approx(20, abs=0.5)


def masked(model, low, kind):
    """The model's logits, of which every other one is ruled out."""
    net, allowed = Net(), np.arange(32) % 2 == 0
    net.nodes, net.constants, net.inputs = [*model.graph.node], [*model.graph.initializer], [*model.graph.input]
    limit = net.const(np.where(allowed, 0, low).astype(F32), "limit")
    if kind == "added":
        return net.model(net.op("Add", "y", limit, name="mask"))
    return net.model(net.op("Where", net.const(allowed, "allowed"), "y", limit, name="mask"))


@pytest.mark.parametrize(("low", "kind"), [(-1e9, "added"), (-1e4, "added"), (-1e9, "chosen")])
def test_masked_logits_meet_no_gate_that_the_real_ones_miss(low, kind):
    model = masked(fragile_chain(fragile=9), low, kind)
    result = quantize(model, DATA, format="int4", block_size=32, eval_data=UNSEEN)
    real = spread_db(run(model, UNSEEN)[0][:, ::2], run_rounding(result, UNSEEN)[0][:, ::2])
    assert result.summary.comparison.sqnr_db == pytest.approx(real, abs=0.2)
    assert not onnxq.compare(model, result.model, UNSEEN, min_sqnr=40).passed
    with pytest.raises(onnxq.BudgetNotMet):
        quantize(model, DATA, format="int4", block_size=32, min_sqnr=40)


def with_offset(model, spread, offset):
    net = Net()
    net.nodes, net.constants, net.inputs = [*model.graph.node], [*model.graph.initializer], [*model.graph.input]
    scaled = net.op("Mul", "y", net.const(F32(spread), "spread"), name="scale")
    return net.model(net.op("Add", scaled, net.const(F32(offset), "offset"), name="shift"))


def test_a_model_that_always_gives_the_mean_is_bad():
    result = onnxq.compare(with_offset(fragile_chain(), 1, 290), with_offset(fragile_chain(), 0, 290), DATA)
    assert (result.sqnr_db, result.verdict, result.passed) == (pytest.approx(0, abs=0.1), "bad", False)


def test_an_offset_changes_neither_a_ranking_nor_a_rescue_nor_a_budget():
    plain, shifted = fragile_chain(), with_offset(fragile_chain(), 1, 290)
    first, second = (onnxq.sensitivity(one, DATA, onnxq.Recipe(**PLAIN)).layers[0] for one in (plain, shifted))
    assert (second.name, second.sqnr_db) == (first.name, pytest.approx(first.sqnr_db, abs=0.01))
    assert "layer4" in float_layers(quantize(shifted, DATA, static_scales=True, refine="fast", max_float=15))
    assert true_db(shifted, quantize(shifted, DATA, min_sqnr=22, **PLAIN), UNSEEN) > 22


def test_a_second_output_counts_beside_a_good_score():
    def encoder(sign):
        net = Net()
        ids, _ = net.input(["N", "T"], "ids", np.int64), net.input(["N", "T"], "mask", np.int64)
        x = net.dense(net.op("Gather", net.weight(50, 32, depth=1), ids))
        hidden = net.op("LayerNormalization", x, np.ones(32), out="hidden")
        pooled = net.op("Tanh", net.op("Mul", net.dense(net.op("Gather", hidden, 0, axis=1)), sign), out="pooled")
        return net.model(hidden, pooled)

    assert onnxq.compare(encoder(1.0), encoder(1.001), tokens(60)).verdict == "good"
    result = onnxq.compare(encoder(1.0), encoder(-1.0), tokens(60))
    assert (result.task.score, result.worst.name, result.verdict) == (100, "pooled", "bad")
    assert onnxq.compare(encoder(1.0), encoder(1.15), tokens(60)).verdict == "doubtful"


def test_a_budget_covers_a_next_state_that_is_not_fed_back():
    net, chain = Net(), fragile_chain()
    net.input(["N", 32], "action")
    net.nodes, net.constants = [*chain.graph.node], [*chain.graph.initializer]
    net.nodes.insert(0, onnx.helper.make_node("Add", ["action", net.input(["N", 32], "state")], ["x"]))
    reward = net.op("MatMul", "action", net.const(net.weight(32, 32), "w"), name="head", out="reward")
    model = net.model(net.op("Identity", "y", name="next", out="next_state"), reward)
    result = quantize(model, {"action": DATA, "state": normal(128, 32, seed=3)}, min_sqnr=22, **PLAIN)
    assert true_db(model, result, {"action": UNSEEN, "state": normal(500, 32, seed=4)}) > 22


def test_what_follows_a_plugin_is_never_good(folder):
    net = Net()
    x = net.op("Plugin", net.dense(net.input(["N", 32])), domain="custom")
    model = net.model(value(net.op("MatMul", x, net.const(net.weight(32, 32), "late")), ["N", 32]), domains=["custom"])
    result = onnxq.quantize(model, DATA)
    assert (result.summary.comparison.verdict, result.passed) == ("doubtful", True)
    same = onnxq.compare(model, result.model, UNSEEN, min_sqnr=20)
    assert (same.verdict, same.passed) == ("doubtful", True)
    assert "Only a part of it was judged" in same.verdict_reason
    zeroed = with_constants(model, lambda name, values: values * (name != "late"))
    assert onnxq.compare(model, zeroed, UNSEEN).verdict == "doubtful"
    assert not onnxq.compare(model, zeroed, UNSEEN, min_sqnr=20).passed


def test_a_low_verdict_fails_and_still_writes(folder):
    onnx.save(fragile_chain(), "m.onnx")
    np.save("d.npy", DATA)
    job = "m.onnx --data d.npy --method max"
    assert "FAILED: the verdict is bad, under --min-verdict doubtful" in cli("quantize", job, status=1)
    assert true_db(fragile_chain(), "m.int8.onnx", UNSEEN) < 15
    cli("quantize", job, "--min-verdict bad")
    cli("compare m.onnx m.int8.onnx --data d.npy", status=1)
    cli("compare m.onnx m.int8.onnx --data d.npy --min-sqnr 3")
    cli("compare m.onnx m.int8.onnx --data d.npy --min-sqnr 3 --min-verdict good", status=1)
    result = quantize(fragile_chain(), DATA, **PLAIN)
    assert (result.passed, result.summary.to_json()["passed"]) == (False, False)
    doubtful = onnxq.compare(mlp(), noisy(mlp(), 0.04), DATA, min_verdict="good")
    assert (doubtful.verdict, doubtful.passed) == ("doubtful", False)
    assert "got no samples" in cli("quantize m.onnx --method global --min-verdict good", status=2)
    with pytest.raises(onnxq.Error, match="min_verdict: got 'fine'"):
        onnxq.compare(fragile_chain(), fragile_chain(), DATA, min_verdict="fine")
