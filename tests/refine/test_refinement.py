"""Each technique does what it claims, and the default is never worse than textbook calibration."""

import numpy as np
import pytest

from onnxq.graph.load import load
from onnxq.graph.to_proto import to_proto
from onnxq.options.settings import Settings
from onnxq.passes.prepare import prepare
from onnxq.refine.rewrites.applying import apply_rewrites
from onnxq.storage.table import table_of
from tests.helpers import error_db, ops, quantize, run, scales, sqnr
from tests.nets import F32, Net, cnn, mlp, normal, sentences, transformer


def depthwise_block():
    net, spread = Net(), np.geomspace(0.02, 1, 16, dtype=F32)
    x = net.op("Conv", net.input(["N", 16, 6, 6]), net.weight(16, 16, 1, 1) * spread[:, None, None, None], spread / 3)
    x = net.op("Conv", net.op("Relu", x), net.weight(16, 1, 3, 3) / spread[:, None, None, None], group=16, pads=[1] * 4)
    return net.model(net.conv(net.op("Relu", x), 16, 16, 1))


def offset_input():
    """No node makes the input, so centring it takes an Add."""
    net = Net()
    weight = net.weight(32, 32)
    return net.model(net.op("Gemm", net.input(["N", 32]), weight, -40 * weight.sum(0)))


CASES = {
    "smoothing": (transformer, sentences),
    "equalization": (depthwise_block, lambda count, seed: normal(count, 16, 6, 6, seed=seed)),
    "centring": (offset_input, lambda count, seed: normal(count, 32, seed=seed) + 40),
}


@pytest.mark.parametrize("kind", CASES)
def test_rewrites_help_and_are_exact_in_float(kind):
    build, samples = CASES[kind]
    model, unseen = build(), samples(32, 2)
    plain, refined = (
        quantize(model, samples(96, 1), refine=one, remainder="fp32", static_scales=one == "fast")
        for one in ("none", "fast")
    )
    assert not plain.table["rewrites"]
    assert any(one["shifts"] if kind == "centring" else one["kind"] == kind for one in refined.table["rewrites"])
    assert error_db(model, refined, unseen) > error_db(model, plain, unseen) + 6

    rewritten, _ = apply_rewrites(prepare(load(model), Settings()), table_of(refined.table, "").rewrites)
    assert error_db(model, to_proto(rewritten), unseen) > 90
    added = ops(refined.model).count("Mul") - ops(model).count("Mul")
    assert refined.summary.rewrites["added_mul"] == added


def test_a_layer_norm_takes_its_smoothing_in():
    rewrites = quantize(transformer(), sentences(64), static_scales=True).table["rewrites"]
    assert [one["folded"] for one in rewrites if one["tensor"].startswith("LayerNormalization")] == [True, True]


def test_bias_correction_removes_the_mean_error():
    model, data, unseen = mlp(1), normal(512, 32) + 3, normal(512, 32, seed=2) + 3
    formats = {"method": "max", "weight_bits": 5, "remainder": "fp32"}
    drifts = [
        np.abs((run(quantize(model, data, refine=refine, **formats).model, unseen)[0] - run(model, unseen)[0]).mean(0))
        for refine in ("none", "fast")
    ]
    assert drifts[1].mean() < drifts[0].mean() / 10


def test_compensated_rounding_helps_on_correlated_inputs():
    model, mixing = mlp(1), normal(4, 32, seed=7)
    data, unseen = normal(512, 4) @ mixing, normal(64, 4, seed=2) @ mixing
    fast, full = (quantize(model, data, refine=refine, weight_bits=5) for refine in ("fast", "full"))
    assert error_db(model, full, unseen) > error_db(model, fast, unseen) + 4


def test_padding_decides_no_range():
    def padded(seed):
        feed = sentences(64, seed)
        return feed | {"x": np.where(feed["mask"][..., None], feed["x"], 200 * feed["x"])}

    net = Net()
    x, _ = net.input(["N", 16, 32]), net.input(["N", 16], "mask", np.int64)
    model, unseen = net.model(net.dense(x)), padded(2)
    result = quantize(model, padded(1), output_mask="mask")
    assert sqnr(*(run(one, unseen)[0][unseen["mask"] == 1] for one in (model, result.model))) > 35


def test_tokens_that_never_reach_the_output_decide_no_range():
    net = Net()
    model = net.model(net.op("Gather", net.dense(net.input(["N", 4, 32])), 0, axis=1))
    loud = F32([1, 200, 200, 200])[:, None]
    assert error_db(model, quantize(model, normal(128, 4, 32) * loud), normal(16, 4, 32, seed=2) * loud) > 33


@pytest.mark.parametrize("seed", range(2))
def test_the_default_is_no_worse_than_textbook_calibration(seed):
    for model, shape in ((cnn(seed), (3, 8, 8)), (mlp(seed=seed), (32,))):
        data, unseen = normal(512, *shape, seed=seed), normal(8192, *shape, seed=99)
        plain, refined = quantize(model, data, refine="none"), quantize(model, data)
        assert error_db(model, refined, unseen) > error_db(model, plain, unseen) - 0.3
        assert (refined.summary.calibration_samples, refined.summary.comparison.samples) == (448, 64)
        textbook, *others = refined.summary.trials
        assert textbook.kept or [trial for trial in others if trial.kept][-1].sqnr_db > textbook.sqnr_db - 0.3


def test_evaluation_samples_never_steer_refinement():
    results = [
        quantize(mlp(), normal(64, 32), eval_data=gain * normal(8, 32, seed=5), static_scales=True) for gain in (1, 30)
    ]
    assert scales(results[0]) == scales(results[1])
    assert [result.summary.is_far for result in results] == [False, True]


@pytest.mark.parametrize("seed", range(3))
def test_a_black_frame_fits_after_calibration_on_grey_photos(seed):
    net = Net(seed=seed)
    x = net.op("Relu", net.conv(net.input(["N", 3, 16, 16]), 3, 16, pads=[0] * 4))
    model = net.model(net.conv(net.op("Relu", net.conv(x, 16, 16)), 16, 16, 1))
    grey = np.random.default_rng(seed).uniform(0.35, 0.65, (160, 3, 16, 16)).astype(F32)
    refined, widest = quantize(model, grey[:128]), quantize(model, grey[:128], method="max")
    assert error_db(model, refined, 0 * grey[:1]) > error_db(model, widest, 0 * grey[:1]) - 4
    assert error_db(model, refined, grey[128:]) > error_db(model, widest, grey[128:]) + 3
    assert refined.summary.calibration_samples == 112


def test_auto_without_refinement_is_mse_unless_a_percentile_is_given():
    model, data = mlp(), normal(64, 32)
    assert scales(quantize(model, data, refine="none")) == scales(quantize(model, data, method="mse"))
    named = quantize(model, data, refine="none", percentile=99)
    assert scales(named) == scales(quantize(model, data, method="percentile", percentile=99))
    assert not named.summary.warnings
