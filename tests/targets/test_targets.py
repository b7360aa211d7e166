"""The file that each target gets: types, storage, fusion and number formats."""

import numpy as np
import onnx
import onnx.reference
import pytest
from onnx import TensorProto, helper

import onnxq
from tests.helpers import (
    PLAIN,
    all_nodes,
    constants,
    error_db,
    inner_values,
    makers,
    named,
    ops,
    quantize,
    rows,
    run,
    run_rounding,
    session,
    sqnr,
)
from tests.nets import F32, Net, cnn, mlp, normal, sentences, transformer, with_control_flow

IMAGES, UNSEEN = normal(32, 3, 8, 8), normal(16, 3, 8, 8, seed=2)


def half_tensors(model):
    inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    return {one.name for one in inferred.value_info if one.type.tensor_type.elem_type == TensorProto.FLOAT16}


def test_the_remainder_is_fp16_with_a_cast_at_each_end():
    half, full = (quantize(cnn(), IMAGES, method="max", remainder=kind) for kind in (None, "fp32"))
    assert half.model.opset_import[0].version == 19
    assert ops(half.model).count("Cast") == 2
    assert {values.dtype.name for values in constants(half.model).values()} == {"int8", "float16"}
    assert (half.model.graph.input, half.model.graph.output) == (cnn().graph.input, cnn().graph.output)
    assert error_db(cnn(), half, UNSEEN) > error_db(cnn(), full, UNSEEN) - 1


def hostile_to_half():
    """A huge stretch, a tiny one, and a variance whose squares overflow."""
    net = Net()
    x = net.dense(net.input(["N", 32]))
    x = net.op("Mul", net.dense(net.op("Abs", net.op("Mul", x, 1e5))), 1e-5)
    x = net.op("Mul", net.dense(net.op("Neg", net.op("Mul", x, 1e-7))), 1e9)
    variance = net.op("ReduceMean", net.op("Pow", x, 2.0), axes=[-1])
    x = net.op("Div", x, net.op("Sqrt", net.op("Add", variance, 1e-12)))
    return net.model(net.dense(net.op("Tanh", net.dense(x), out="tame")))


def test_fp16_holds_only_what_fits():
    source, data = hostile_to_half(), normal(64, 32)
    result = quantize(source, data, method="max")
    halves = half_tensors(result.model)
    seen = inner_values(source, data, [node.output[0] for node in source.graph.node])
    assert "tame" in halves
    assert all(2**-14 < np.abs(seen[name]).max() < 65504 for name in halves & seen.keys())
    # The reference evaluator really computes in FP16, where onnxruntime would hide an overflow.
    got = onnx.reference.ReferenceEvaluator(result.model).run(None, {"x": data[:8]})[0]
    assert sqnr(run(source, data[:8])[0], got) > 25


@pytest.mark.parametrize("weights", ["int8", "pair"])
@pytest.mark.parametrize("op", ["MatMul", "Gemm"])
def test_a_bias_that_cancels_later_is_not_rounded_to_fp16(op, weights):
    net, data = Net(), normal(64, 32)
    x, weight, bias = net.input(["N", 32]), net.weight(32, 32), 300 + net.weight(32)
    x = net.op("Gemm", x, weight, bias) if op == "Gemm" else net.op("Add", net.op("MatMul", x, weight), bias)
    source = net.model(x, net.dense(net.op("Tanh", net.input(["N", 32], "other"), out="tame")))
    feed = {"x": data, "other": data}
    result = quantize(source, feed, method="max", weights=weights)
    got = onnx.reference.ReferenceEvaluator(result.model).run(None, feed)[0]
    assert sqnr(run(source, feed)[0] - 300, got - 300) > 35
    assert "tame" in half_tensors(result.model)


def test_inserted_rewrites_hold_numbers_that_fp16_can():
    net = Net()
    spread = np.geomspace(0.01, 1, 32, dtype=F32)
    model = net.model(net.op("MatMul", net.input(["N", 32]), net.weight(32, 32) / spread[:, None]))
    (rewrite,) = quantize(model, (normal(96, 32) + 4) * spread, static_scales=True).table["rewrites"]
    for held in (1 / F32(rewrite["factors"]), F32(rewrite["shifts"])):
        np.testing.assert_allclose(held.astype(np.float16), held, rtol=1e-6)


def test_a_mask_does_not_overflow_even_if_no_sample_is_padded():
    feed = sentences(16) | {"mask": np.ones((16, 16), np.int64)}
    result = quantize(transformer(mask_value=-3.4e38), feed)
    padded = sentences(16, seed=2)
    assert not padded["mask"].all()
    assert onnxq.compare(transformer(mask_value=-3.4e38), result.model, padded).overflows == []
    assert sqnr(run(transformer(mask_value=-3.4e38), padded)[0], run_rounding(result, padded)[0]) > 20


def test_an_fp16_source():
    net = Net()
    x = net.op("MatMul", net.input(["N", 32], dtype=np.float16), net.weight(32, 32).astype(np.float16))
    model = net.model(net.op("MatMul", net.op("Relu", x), net.weight(32, 32).astype(np.float16)))
    model.graph.output[0].CopyFrom(
        helper.make_tensor_value_info(net.nodes[-1].output[0], TensorProto.FLOAT16, ["N", 32])
    )
    result = quantize(model, normal(64, 32))
    assert result.model.graph.output == model.graph.output
    assert error_db(model, result, normal(8, 32, seed=3).astype(np.float16)) > 30


def test_tensorrt8_gets_pairs_with_the_same_values():
    old, new = (
        quantize(cnn(), IMAGES, target=target, remainder="fp32", static_scales=True)
        for target in ("tensorrt8", "tensorrt")
    )
    assert ops(old.model).count("QuantizeLinear") == ops(old.model).count("DequantizeLinear")
    assert error_db(old.model, new, UNSEEN) > 80


def test_per_tensor_weights_lose_nothing_to_folding():
    net = Net()
    x = net.conv(net.input(["N", 16, 4, 4]), 16, 16)
    model = net.model(net.batch_norm(x, 16, spread=100))
    data = normal(32, 16, 4, 4)
    for per_tensor in (True, False):
        result = quantize(model, data, per_tensor_weights=per_tensor, **PLAIN)
        want, got = (run(one, data)[0] - run(one, 0 * data)[0] for one in (model, result.model))
        assert min(sqnr(want[:, channel], got[:, channel]) for channel in range(16)) > 35
        assert [row["axis"] for row in rows(result, "weight").values()] == [None if per_tensor else 0]


@pytest.mark.parametrize("asymmetric", [False, True])
def test_onnxruntime_fuses_every_layer_and_cannot_saturate(tmp_path, asymmetric):
    result = quantize(cnn(), IMAGES, target="onnxruntime", asymmetric=asymmetric, max_float=0)
    fused = session(result.model, exact=False, optimized_model_filepath=str(tmp_path / "fused.onnx"))
    kernels = ops(onnx.load(tmp_path / "fused.onnx"))
    assert (kernels.count("QLinearConv"), kernels.count("QLinearAdd"), kernels.count("QGemm")) == (3, 1, 1)
    assert sqnr(run(cnn(), UNSEEN)[0], fused.run(None, {"x": UNSEEN})[0]) > 35
    weights = [values.astype(int) for values in constants(result.model).values() if values.dtype == np.int8]
    assert 2 * 255 * max(np.abs(values).max() for values in weights) <= 32767


@pytest.mark.parametrize("asymmetric", [False, True])
@pytest.mark.parametrize("bits", [2, 3, 4, 6, 8])
def test_qdq_equals_integer_arithmetic(bits, asymmetric):
    net, data = Net(), normal(64, 32) + 0.7
    model = net.model(net.op("MatMul", net.input(["N", 32]), net.weight(32, 24) + 0.1, name="layer"))
    formats = {"weight_bits": bits, "activation_bits": bits, "asymmetric": asymmetric}
    result = quantize(model, data, target="onnxruntime", method="max", **formats)
    activation, (weight,) = rows(result)["x"], rows(result, "weight").values()
    dequantizer = next(x for x in all_nodes(result.model) if named(result.model, "layer").input[1] in x.output)
    stored = constants(result.model)[dequantizer.input[0]]
    assert stored.dtype.name == ("int4" if bits <= 4 else "int8")
    assert len(np.unique(stored.astype(int))) <= 2**bits

    unseen, a_zero, w_zero = 2 * normal(9, 32, seed=4), activation["zero_point"], np.array(weight["zero_point"])
    a, w = np.clip(np.rint(unseen / F32(activation["scale"])) + a_zero, 0, 2**bits - 1), stored.astype(int)
    sums = a @ w - a.sum(1, keepdims=True) * w_zero - a_zero * w.sum(0) + 32 * a_zero * w_zero
    np.testing.assert_allclose(run(result.model, unseen)[0], sums * activation["scale"] * weight["scale"], atol=1e-4)
    assert w_zero.any() == asymmetric
    if asymmetric:
        assert activation["scale"] == pytest.approx((data.max() - data.min()) / (2**bits - 1))


@pytest.mark.parametrize("bits", [2, 4])
def test_low_bits_are_refined_too(bits):
    formats = {"target": "onnxruntime", "weight_bits": bits, "activation_bits": 4, "asymmetric": True}
    plain, refined = (quantize(cnn(), IMAGES, refine=refine, **formats) for refine in ("none", "full"))
    assert error_db(cnn(), refined, UNSEEN) > error_db(cnn(), plain, UNSEEN) + 1
    assert sqnr(run(refined.model, UNSEEN)[0], run(refined.model, UNSEEN, exact=False)[0]) > 20


@pytest.mark.parametrize("asked", [{"asymmetric": True}, {"weight_bits": 4}, {"activation_bits": 6}])
def test_tensorrt_names_the_target_that_can(asked):
    with pytest.raises(onnxq.Error, match="Use --target onnxruntime"):
        onnxq.Recipe(**asked)


def test_a_global_scale_needs_no_data():
    result = quantize(mlp(), method="global", global_scale=8)
    assert [row["scale"] for row in rows(result).values()] == pytest.approx([8 / 127] * 3)
    assert makers(result.model, "fc1")[:2] == ["DequantizeLinear"] * 2
    with pytest.raises(onnxq.Error, match="--refine full needs samples"):
        quantize(mlp(), method="global", refine="full")


def mirrored_in_branches():
    net = Net()
    x, bodies = net.input([1, 64]), (net.body(), net.body())
    padded = [body.op("Unsqueeze", body.op("Pad", x, [0, 0, 0, 8], mode="reflect"), [1]) for body in bodies]
    ends = [body.op("Conv", one, net.weight(16, 1, 8), pads=[0, 0]) for body, one in zip(bodies, padded, strict=True)]
    first, second = (body.graph(end) for body, end in zip(bodies, ends, strict=True))
    y = net.op("If", net.op("Greater", net.op("ReduceSum", x, keepdims=0), 0.0), then_branch=first, else_branch=second)
    return net.model(net.op("Conv", y, net.weight(16, 16, 1)))


def with_unknown_axes():
    """As Paddle writes them."""
    net = Net()
    return net.model(net.conv(net.input(["N", 3, "?", "?"]), 3, 16))


BUILT = {
    "mirrored": lambda: (mirrored_in_branches(), normal(32, 64)),
    "unknown axes": lambda: (with_unknown_axes(), normal(16, 3, 4, 8)),
    "cnn": lambda: (cnn(), IMAGES),
    "transformer": lambda: (transformer(), sentences(32)),
    "attention": lambda: (transformer(masked=False, tokens=16), normal(32, 16, 32)),
    "branches": lambda: (with_control_flow("If"), normal(32, 4, 32)),
}


@pytest.mark.parametrize("options", [{}, {"method": "kl"}, {"target": "tensorrt8"}], ids=str)
@pytest.mark.parametrize("kind", BUILT)
def test_tensorrt_rtx_builds_it(kind, options):
    pytest.importorskip("tensorrt_rtx")
    checked = onnxq.check(quantize(*BUILT[kind](), **options).model, build=True)
    assert checked.built, checked.findings


@pytest.mark.parametrize("last", [False, True], ids=["inside", "last"])
@pytest.mark.parametrize("first", [False, True], ids=["later", "first"])
@pytest.mark.parametrize("kind", ["layer", "rms", "reciprocal"])
def test_onnxruntime_can_fuse_a_spelled_out_norm_in_an_fp16_remainder(kind, first, last):
    net = Net(14)
    x = net.input(["N", 4, 32])
    if not first:
        x = net.op("Add", net.dense(x), net.dense(x))
    if kind == "layer":
        x = net.op("Sub", x, net.op("ReduceMean", x, axes=[-1]))
    spread = net.op("Sqrt", net.op("Add", net.op("ReduceMean", net.op("Pow", x, 2.0), axes=[-1]), 1e-5))
    x = net.op("Mul", x, net.op("Div", 1.0, spread)) if kind == "reciprocal" else net.op("Div", x, spread)
    x = net.op("Mul", x, 1 + net.weight(32))
    x = net.op("Add", x, net.weight(32)) if kind == "layer" else x
    model = net.model(*([x, net.dense(x)] if last else [net.dense(x)]))
    result = quantize(model, normal(32, 4, 32), method="max")
    assert "Cast" in ops(result.model)
    assert error_db(model, result, normal(8, 4, 32, seed=2)) > 30
