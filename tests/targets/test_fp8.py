"""FP8: its casts, where it goes, and files from other tools."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnxq
from onnxq.numerics.float8_format import E4M3
from onnxq.numerics.scale import Scale
from tests.helpers import (
    PLAIN,
    constants,
    error_db,
    float_layers,
    layer_formats,
    makers,
    quantize,
    reference_op,
    rows,
    run,
    scales,
    spread_db,
    sqnr,
)
from tests.nets import F32, Net, attention_block, mlp, normal, pair, value, wide_cnn

FP8 = ml_dtypes.float8_e4m3fn
LEVELS = np.unique(np.arange(127, dtype=np.uint8).view(FP8).astype(F32))


def by_the_spec(values, step, **attrs):
    step = np.asarray(step, F32)
    zero = np.zeros(step.shape, FP8)
    levels = reference_op("QuantizeLinear", values, step, zero, **attrs)
    return reference_op("DequantizeLinear", levels, step, zero, **attrs)


@given(st.floats(2.0**-20, 2.0**10, width=32) | st.just(1.0))
def test_the_cast_is_the_reference_evaluators_at_every_level_and_tie_and_past_the_range(step):
    ties = (LEVELS[1:] + LEVELS[:-1]) / 2
    near = [np.nextafter(ties, F32(end)) for end in (0, 500)]
    levels = np.concatenate([LEVELS, ties, *near, F32([449, 464, 465, 480, 1e6, 1e-9])])
    values = np.concatenate([levels, -levels]) * F32(step)
    got = Scale(np.array(step, F32), E4M3, "").round_trip(values)
    np.testing.assert_array_equal(got, by_the_spec(values, step))
    assert got.max() == F32(448) * F32(step)


def test_the_noise_that_the_searches_assume_is_that_of_the_cast():
    values = normal(100_000)
    assert sqnr(values, by_the_spec(values, 0.02)) == pytest.approx(-10 * np.log10(E4M3.relative_noise), abs=0.2)


@pytest.mark.parametrize("weights", [None, "pair"])
def test_a_layer_computes_what_the_spec_says_and_saturates(weights):
    model, data = mlp(1), normal(16, 32)
    result, (weight, bias) = quantize(model, data, format="fp8", weights=weights, **PLAIN), constants(model).values()
    assert scales(result)["x"] == pytest.approx(np.abs(data).max() / 448)
    assert scales(result, "weight")["w0"] == pytest.approx(np.abs(weight).max(1) / 448)
    assert {row["dtype"] for row in result.table["tensors"]} == {"float8_e4m3fn"}
    x = 3 * normal(8, 32, seed=2)
    want = by_the_spec(x, scales(result)["x"]) @ by_the_spec(weight, scales(result, "weight")["w0"], axis=0).T + bias
    np.testing.assert_allclose(run(result.model, x)[0], want, atol=1e-4)


@pytest.mark.parametrize("activation", ["Relu", "Clip"])
def test_layers_with_no_kernel_stay_float_and_every_session_keeps_the_activations(activation):
    model, x = wide_cnn(activation), normal(8, 3, 8, 8, seed=2)
    result = quantize(model, normal(8, 3, 8, 8), format="fp8", eval_data=x, **PLAIN)
    reasons = float_layers(result)
    assert set(reasons) == {"stem", "depthwise", "large", "up"}
    assert ("32 kernel positions" in reasons["large"], "ConvTranspose" in reasons["up"]) == (True, True)
    assert result.summary.comparison.sqnr_db == pytest.approx(
        spread_db(run(model, x)[0], run(result.model, x)[0]), abs=0.1
    )
    assert error_db(model, result, x) > 25
    assert sqnr(run(result.model, x)[0], run(result.model, x, exact=False)[0]) > 45
    assert not result.summary.warnings


def test_refinement_gains_on_inputs_far_from_zero_and_keeps_the_remainder_fp16():
    model, (data, x) = mlp(1, width=64), (normal(128, 64, seed=seed) + 8 for seed in (1, 2))
    plain, refined = (quantize(model, data, format="fp8", refine=refine) for refine in ("none", "full"))
    assert error_db(model, refined, x) > error_db(model, plain, x) + 10
    assert constants(plain.model)["w0_scale"].dtype == np.float16


def test_a_tiny_head_stays_float_where_that_gains_unless_the_user_says_otherwise():
    net, signs = Net(), np.sign(normal(64, 64))  # exact in FP8, so the head does most of the harm
    body = net.op("MatMul", net.input(["N", 320, 64]), signs, name="body")
    net.op("MatMul", net.op("ReduceMean", body, axes=[1], keepdims=0), net.weight(64, 16), name="head", out="y")
    model, (data, x) = net.model(value("y", ["N", 16])), (normal(64, 320, 64, seed=seed) for seed in (1, 2))
    default = quantize(model, data, format="fp8")
    assert float_layers(default).keys() == {"head"}
    for options in ({"max_float": 0}, {"max_float": 0.01}, {"include": ["head"]}):
        whole = quantize(model, data, format="fp8", **options)
        assert layer_formats(whole) == {"body": "fp8", "head": "fp8"}
        assert error_db(model, default, x) > error_db(model, whole, x) + 0.5


def test_only_the_attention_that_costs_too_much_stays_float():
    net = Net()
    x = net.input(["N", 32, 32])
    for name, offset in (("mild", 0.0), ("harsh", 300.0)):  # a constant in the keys changes nothing but their rounding
        query, key, values = (net.dense(x) for _ in range(3))
        key = net.op("Transpose", net.op("Add", key, offset + net.weight(32)), perm=[0, 2, 1])
        scores = net.op("Mul", net.op("MatMul", query, key, name=name), 0.1)
        mixed = net.op("MatMul", net.op("Softmax", scores), values, name=f"{name}_mixing")
        x = net.dense(net.op("Add", x, mixed))
    result = quantize(net.model(x), normal(32, 32, 32), format="fp8", max_float=0)
    assert set(float_layers(result)) == {"harsh", "harsh_mixing"}


def test_tensorrt_plans_fp8_products_and_fused_fp8_attention_on_the_gpus_that_have_it():
    pytest.importorskip("tensorrt_rtx")
    data = {"x": normal(4, 32, 160), "mask": np.ones((4, 32), np.int64)}
    model = quantize(attention_block(head=80, tokens=32, masked=True), data, format="fp8", method="max").model
    result = onnxq.check(model, build=True)
    assert (set(result.kernels.layers.values()), result.kernels.attention, result.findings) == ({"fp8"}, {"fp8": 1}, [])
    assert "4 of 4 weighted layers are FP8" in str(result)
    (finding,) = onnxq.check(model, build=True, gpu="sm86").findings
    assert (finding.severity, "FP8 needs a GPU of sm89" in finding.message) == ("error", True)


@pytest.mark.parametrize(
    ("tokens", "shortest", "refine", "fused_in"),
    [(31, 31, "none", "fp16"), ("T", 31, "none", "fp16"), ("T", 4, "fast", "fp16"), ("T", 32, "none", "fp8")],
)
def test_attention_stays_fused_however_short_the_samples(tokens, shortest, refine, fused_in):
    pytest.importorskip("tensorrt_rtx")
    data = [{"x": normal(1, length, 64)} for length in (shortest, 40 if tokens == "T" else tokens)]
    result = quantize(attention_block(tokens=tokens), data, format="fp8", refine=refine, max_float=0)
    assert onnxq.check(result.model, build=True).kernels.attention == {fused_in: 1}


def foreign(kind):
    """Two products, of which another tool has made the first FP8."""
    net, step, zero = Net(17 if kind == "plugin" else 19), F32(0.01), np.zeros((), FP8)

    def quantized(x, name):
        if kind != "plugin":
            return pair(net, x, step, zero, name=name)
        levels = net.op("TRT_FP8QuantizeLinear", x, step, domain="trt")
        return net.op("TRT_FP8DequantizeLinear", levels, step, domain="trt", name=name)

    x, weights = net.op("Relu", net.input(["N", 32]), out="active"), [net.weight(32, 32) for _ in range(2)]
    x = net.op("MatMul", quantized(x, "dx"), quantized(net.const(weights[0], "w"), "dw"), name="theirs")
    net.op("MatMul", x, weights[1], name="rest", out="y")
    return net.model(value("y", ["N", 32]), domains=["trt"], ir_version=9), weights


@pytest.mark.parametrize("kind", ["standard", "plugin"])
def test_another_tools_file_is_read_and_completed_in_fp8(kind):
    (model, weights), x = foreign(kind), normal(16, 32)
    checked = onnxq.check(model)
    assert (checked.passed, checked.int8_layers, checked.layer_formats) == (True, 0, {"fp8": 1})
    assert rows(onnxq.table(model))["active"]["dtype"] == "float8_e4m3fn"
    np.testing.assert_allclose(run(onnxq.strip(model), x)[0], x.clip(0) @ weights[0] @ weights[1], atol=1e-4)
    theirs = by_the_spec(x.clip(0), 0.01) @ by_the_spec(weights[0], 0.01) @ weights[1]
    kept = quantize(model, method="global", exclude=["rest"])
    np.testing.assert_allclose(run(kept.model, x)[0], theirs, atol=1e-4)
    result = quantize(model, x, **PLAIN)
    assert layer_formats(result) == {"theirs": "fp8", "rest": "fp8"}
    assert (scales(result)["active"], makers(result.model, "rest")) == (F32(0.01), ["DequantizeLinear"] * 2)
    assert sqnr(theirs, run(result.model, x)[0]) > 26
    with pytest.raises(onnxq.Error, match="already quantized in FP8"):
        quantize(model, x, format="int8")
    with pytest.raises(onnxq.Error, match="For FP8, use --target tensorrt"):
        quantize(model, x, target="onnxruntime")


def test_check_refuses_the_forms_that_do_not_build():
    def errors(activation, weight, target="tensorrt"):
        net = Net(19)
        x = pair(net, net.input(["N", 32]), F32(0.1), np.zeros((), activation), name="dx")
        y = net.op("MatMul", x, pair(net, net.weight(32, 32), F32(0.1), np.zeros((), weight), name="dw"))
        return {x.rule for x in onnxq.check(net.model(y, ir_version=9), target).findings if x.severity == "error"}

    assert errors(FP8, FP8) == set()
    assert errors(FP8, np.int8) == {"mixture"}
    assert errors(ml_dtypes.float8_e5m2, FP8) == {"type"}
    assert "type" in errors(FP8, FP8, "tensorrt8") & errors(FP8, FP8, "onnxruntime")
