"""Each of refinement's fallbacks, on a graph and a distribution that force it.

Most graphs here multiply their last tokens by zero. Those tokens still steer ranges, means and covariances, so they can
mislead one technique at a time. Every sample is drawn alike, so it does not matter which are set aside.
"""

import numpy as np
import onnx
import pytest

from tests.helpers import float_layers, makers, named, quantize, run, spread_db
from tests.nets import F32, Net, normal

SAMPLES = 64
TEXTBOOK, RANGES, PERCENTILE, SMOOTHING = (
    "textbook calibration",
    "ranges",
    "percentile ranges",
    "smoothing and centring",
)
BIAS, ROUNDING, ATTENTION = "bias correction", "compensated rounding", "INT8 attention"
CLIPPED = ", with those ranges"


@pytest.fixture(params=[1, 3])
def refine(request):
    """Quantizes one draw of the samples. Returns the result, its trials by name and its SQNR on unseen samples."""

    def refined(model, draw, remainder="fp32", **options):
        result = quantize(model, draw(request.param), remainder=remainder, static_scales=True, **options)
        return (
            result,
            {x.technique: x for x in result.summary.trials},
            spread_db(*(run(one, draw(2))[0] for one in (model, result.model))),
        )

    return refined


def kept(trials):
    return {name for name, trial in trials.items() if trial.kept}


def assert_written(measured_db, winner, *losers):
    """The written model measures what the winner did, and clearly more than each loser."""
    assert winner.kept
    assert measured_db == pytest.approx(winner.sqnr_db, abs=0.8)
    for loser in losers:
        assert not loser.kept
        assert measured_db > loser.sqnr_db + 2


def one_layer(tokens, live, masked=False):
    """Only the first `live` tokens reach the output."""
    net = Net()
    x = net.input(["N", tokens, 32])
    if masked:
        net.input(["N", tokens], "mask", np.int64)
    gate = (np.arange(tokens) < live).astype(F32)[:, None]
    return net.model(net.op("Mul", net.dense(x, name="layer"), gate, name="gate"))


def uniform(tokens, seed, channels=32):
    return np.random.default_rng(seed).uniform(-1, 1, (SAMPLES, tokens, channels)).astype(F32)


def correlated(tokens, seed, rank=2):
    """Compensated rounding gains much on these."""
    return uniform(tokens, seed, rank) @ normal(rank, 32, seed=7)


def with_outliers(x, token):
    """One in each sample. They go round the channels, so that smoothing cannot remove them."""
    samples = np.arange(SAMPLES)
    x[samples, token, samples % 32] = 1000 * (-1) ** samples
    return x


def harmless_outliers(seed):
    """At one value in 16,384, they lie beyond the 99.99th percentile."""
    return with_outliers(correlated(512, seed), token=511)


def test_searched_ranges_lose_to_percentile(refine):
    _, trials, measured = refine(one_layer(512, 511), harmless_outliers, refine="fast")
    assert trials[PERCENTILE].kept
    assert not trials[RANGES].kept
    assert measured == pytest.approx(trials[PERCENTILE].sqnr_db, abs=0.8)
    assert measured > trials[RANGES].sqnr_db + 20


def test_later_steps_build_on_percentile_ranges_that_win(refine):
    result, trials, measured = refine(one_layer(512, 511), harmless_outliers, weight_bits=5)
    assert trials[SMOOTHING].sqnr_db < trials[PERCENTILE].sqnr_db - 10
    assert trials[PERCENTILE].kept
    assert_written(measured, trials[ROUNDING + CLIPPED], *(trials[x] for x in (TEXTBOOK, RANGES, SMOOTHING, ROUNDING)))
    assert result.table["rewrites"] == []
    assert makers(result.model, "layer") == ["DequantizeLinear"] * 2


def test_compensated_rounding_that_misleads_is_undone(refine):
    def other_covariance(seed):
        """Compensation moves the error into directions that only the first 16 tokens use."""
        x = uniform(256, seed)
        x[:, 16:] = correlated(240, seed + 9, rank=16) / 2
        return x

    _, trials, measured = refine(one_layer(256, 16), other_covariance, weight_bits=5)
    assert not trials[ROUNDING].kept
    assert measured > trials[TEXTBOOK].sqnr_db - 0.3
    assert measured > trials[ROUNDING].sqnr_db + 1


def attention(tokens, sharpness, bypassed=False):
    net = Net()
    x = net.input(["N", tokens, 32])
    query, key, values = (net.dense(x, name=name) for name in ("query", "key", "value"))
    scores = net.op("MatMul", query, net.op("Transpose", key, perm=[0, 2, 1]), name="scores")
    mixed = net.op("MatMul", net.op("Softmax", net.op("Mul", scores, sharpness)), values, name="mixing")
    projected = net.dense(mixed, name="project")
    return net.model(net.op("Add", projected, net.dense(x, name="bypass")) if bypassed else projected)


def test_int8_attention_is_kept_where_it_costs_little(refine):
    """Nearly equal probabilities lose little to rounding, beside the noise of 5-bit weights in a parallel layer."""
    model = attention(64, 0.02, bypassed=True)
    result, trials, measured = refine(model, lambda seed: uniform(64, seed) + 0.5, weight_bits=5)
    assert_written(measured, trials[ATTENTION])
    assert float_layers(result) == {}
    assert makers(result.model, "scores") == makers(result.model, "mixing") == ["DequantizeLinear"] * 2


def test_attention_is_left_float_where_it_costs_much(refine):
    """Most of 256 uneven probabilities are under one step."""
    result, trials, measured = refine(attention(256, 0.3), lambda seed: 1.7 * uniform(256, seed))
    assert_written(measured, [x for x in trials.values() if x.kept][-1], trials[ATTENTION])
    assert float_layers(result).keys() == {"scores", "mixing"}
    assert "DequantizeLinear" not in makers(result.model, "scores") + makers(result.model, "mixing")


def type_of_result(model, node_name):
    types = {x.name: x.type.tensor_type.elem_type for x in onnx.shape_inference.infer_shapes(model).graph.value_info}
    return types[named(model, node_name).output[0]]


REMAINDERS = {"fp32": onnx.TensorProto.FLOAT, "fp16": onnx.TensorProto.FLOAT16}


@pytest.mark.parametrize("remainder", REMAINDERS)
def test_textbook_calibration_is_written_when_everything_loses(refine, remainder):
    def padded(seed):
        """The outliers lie beyond the 99.99th percentile only with the padding, which refinement leaves out."""
        mask = np.tile(np.arange(512) < 64, (SAMPLES, 1)).astype(np.int64)
        return {"x": with_outliers(uniform(512, seed), token=63), "mask": mask}

    model, options = one_layer(512, 63, masked=True), {"method": "percentile", "output_mask": "mask"}
    result, trials, measured = refine(model, padded, remainder, refine="full", **options)
    assert kept(trials) == {TEXTBOOK}
    assert_written(measured, *trials.values())
    assert {RANGES, BIAS, ROUNDING} <= trials.keys()
    assert result.table["rewrites"] == []
    assert type_of_result(result.model, "layer") == REMAINDERS[remainder]


def test_the_baseline_has_attention_in_float_like_the_trials_that_it_guards():
    model, data = attention(256, 0.3), 1.7 * uniform(256, 1)
    textbook = quantize(model, data, remainder="fp32").summary.trials[0]
    plain = quantize(model, data, refine="none", remainder="fp32", set_aside=True, exclude=["scores", "mixing"])
    assert textbook.sqnr_db == pytest.approx(plain.summary.comparison.sqnr_db, abs=0.6)
