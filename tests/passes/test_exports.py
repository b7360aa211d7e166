"""Exports as people have them: fused by onnxruntime, in BF16, with Einsum for dense layers, or already quantized."""

from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnxruntime.quantization import quantize_dynamic

import onnxq
from onnxq.graph.load import load
from onnxq.graph.to_proto import to_proto
from onnxq.options.settings import Settings
from onnxq.passes.prepare import prepare
from tests.helpers import cli, constants, error_db, float_layers, ops, quantize, run, scales, session, spread_db, sqnr
from tests.nets import F32, Net, cnn, mlp, normal, value

MS = {"domain": "com.microsoft"}
TOKENS = {"x": normal(16, 6, 32), "mask": np.tri(16, 6, 1, np.int32)}


def prepared(model, target="tensorrt"):
    return to_proto(prepare(load(model), Settings(target=target)))


def attention(net, x, mask="", **attrs):
    return net.op("Attention", x, net.weight(32, 96), net.weight(96), mask, num_heads=2, **attrs, **MS)


def embedded(net, _):
    ids = net.op("Mul", "mask", np.int32(3))
    tables = [net.weight(9, 32), net.weight(8, 32), net.weight(2, 32), net.weight(32), net.weight(32)]
    x, lengths = net.op("EmbedLayerNormalization", ids, "mask", *tables, "mask", out=["embedded", "lengths"], **MS)
    return attention(net, x, lengths)


def with_sum(net, x):
    outputs = net.op("SkipSimplifiedLayerNormalization", x, "x", net.weight(32), out=["normed", "", "", "sum"], **MS)
    return net.op("Mul", outputs[0], outputs[3])


FUSED = {
    "Gelu": lambda net, x: net.op("Gelu", x, **MS),
    "BiasGelu": lambda net, x: net.op("BiasGelu", x, net.weight(32), **MS),
    "FastGelu": lambda net, x: net.op("FastGelu", x, net.weight(32), **MS),
    "QuickGelu": lambda net, x: net.op("QuickGelu", x, **MS),
    "FusedMatMul": lambda net, x: net.op("FusedMatMul", x, net.weight(32, 32), alpha=0.5, transB=1, **MS),
    "FusedGemm": lambda net, x: net.op(
        "FusedGemm",
        net.op("Flatten", x, axis=2),
        net.weight(32, 32),
        activation="LeakyRelu",
        activation_alpha=0.3,
        **MS,
    ),
    "SkipLayerNormalization": lambda net, x: net.op("SkipLayerNormalization", x, "x", *net.weight(3, 32), **MS),
    "SkipSimplifiedLayerNormalization": with_sum,
    "SimplifiedLayerNormalization": lambda net, x: net.op("SimplifiedLayerNormalization", x, net.weight(32)),
    "Attention": attention,
    "masked Attention": lambda net, x: attention(net, x, "mask", scale=0.1),
    "EmbedLayerNormalization": embedded,
}


def with_op(op, opset=14):
    net = Net(opset)
    net.input(["N", 6], "mask", np.int32)
    y = net.dense(op(net, net.dense(net.input(["N", 6, 32]))))
    return net.model(value(y, None), domains=["com.microsoft"])


@pytest.mark.parametrize("target", ["tensorrt", "tensorrt8"])
@pytest.mark.parametrize("kind", FUSED)
def test_a_fused_op_becomes_standard_ones_with_the_same_values(kind, target):
    source = with_op(FUSED[kind])
    model = prepared(source, target)
    assert all(onnx.defs.has(node.op_type, model.opset_import[0].version, node.domain) for node in model.graph.node)
    assert error_db(source, model, TOKENS) > 80


def test_fused_attention_is_counted_and_quantized():
    source = with_op(FUSED["masked Attention"])
    result = quantize(source, TOKENS, method="max", remainder="fp32")
    assert [layer.int8 for layer in result.summary.layers if layer.weighted] == [True] * 5
    assert sum(layer.multiply_adds for layer in result.summary.layers) == 6 * 32 * (5 * 32 + 2 * 6)
    assert error_db(source, result, TOKENS) > 25
    assert len(float_layers(quantize(source, TOKENS, method="max", exclude_op="Attention"))) == 5


def test_a_fused_op_with_no_standard_form_is_named_and_fails_the_check():
    result = onnxq.quantize(with_op(lambda net, x: attention(net, x, unidirectional=1)), TOKENS)
    assert "Not counted in the share of multiply-adds: 1 Attention" in str(result)
    assert [one.rule for one in onnxq.check(result.model).findings if one.severity == "error"] == ["op"]


def test_a_file_that_onnxruntime_saved(tmp_path):
    level, path, data = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED, tmp_path / "fused.onnx", normal(32, 3, 8, 8)
    session(cnn(), graph_optimization_level=level, optimized_model_filepath=str(path))
    assert "FusedConv" in ops(onnx.load(path))
    result = quantize(path, data, remainder="fp32")
    assert ([layer.int8 for layer in result.summary.layers], result.summary.uncounted) == ([True] * 4, {})
    assert error_db(cnn(), result, normal(8, 3, 8, 8, seed=2)) > 35


LENGTHS = dict(zip("abcde", (2, 3, 4, 5, 6), strict=True))
DENSE = ["abc,cd->abd", "abc,dc->abd", "abc,cde->abde", "abc,dce->abed", "abcd,cde->abe", "...c,cd->...d", "ac,cd"]


def einsum(equation, weight_first):
    net, (operands, arrow, result) = Net(), equation.partition("->")
    shapes = [[LENGTHS[label] for label in one.replace("...", "ab")] for one in operands.split(",")]
    order = slice(None, None, -1 if weight_first else 1)
    equation = ",".join(operands.split(",")[order]) + arrow + result
    y = net.op("Einsum", *[net.input(shapes[0]), net.weight(*shapes[1])][order], equation=equation, name="dense")
    return net.model(y), normal(*shapes[0])


@pytest.mark.parametrize("weight_first", [False, True])
@pytest.mark.parametrize("equation", DENSE)
def test_a_dense_einsum_is_a_matmul(equation, weight_first):
    source, data = einsum(equation, weight_first)
    assert "Einsum" not in ops(prepared(source))
    assert error_db(source, prepared(source), data) > 100


@given(st.permutations("abc"), st.lists(st.sampled_from("bcde"), min_size=1, max_size=3, unique=True), st.data())
def test_no_einsum_changes_its_values(first, second, data):
    result = data.draw(st.lists(st.sampled_from(sorted({*first, *second})), min_size=1, unique=True))
    source, x = einsum(f"{''.join(first)},{''.join(second)}->{''.join(result)}", False)
    assert error_db(source, prepared(source), x) > 90


def test_a_model_of_einsums_is_quantized():
    net = Net()
    x = net.op("Einsum", net.input(["N", 6, 32]), net.weight(32, 2, 16), equation="abc,cde->abde", name="split")
    source = net.model(net.op("Einsum", x, net.weight(2, 16, 32), equation="abcd,cde->abe", name="join"))
    result = quantize(source, TOKENS["x"])
    assert [(layer.name, layer.int8) for layer in result.summary.layers] == [("split", True), ("join", True)]
    assert error_db(source, result, normal(8, 6, 32, seed=2)) > 30


def bfloat16_mlp(interface):
    net, half, kind = Net(), ml_dtypes.bfloat16, onnx.TensorProto.BFLOAT16
    x = net.input(["N", 32], dtype=half) if interface else net.op("Cast", net.input(["N", 32]), to=kind)
    for name in ("first", "second"):
        x = net.op("Relu", net.op("MatMul", x, net.const(net.weight(32, 32).astype(half), name)))
    return net.model(x if interface else net.op("Cast", x, to=onnx.TensorProto.FLOAT))


@pytest.mark.parametrize("interface", [False, True])
def test_bfloat16_is_calibrated_in_fp32_and_keeps_its_interface(interface):
    source, unseen = bfloat16_mlp(interface), normal(32, 32, seed=2).astype(ml_dtypes.bfloat16)
    result = quantize(source, normal(128, 32))
    assert (result.model.graph.input, result.model.graph.output) == (source.graph.input, source.graph.output)
    first, second = (constants(source)[name].astype(F32) for name in ("first", "second"))
    want = np.maximum(np.maximum(unseen.astype(F32) @ first, 0) @ second, 0)
    got = onnx.reference.ReferenceEvaluator(result.model).run(None, {"x": unseen if interface else unseen.astype(F32)})
    assert sqnr(want, got[0].astype(F32)) > 30
    assert onnxq.compare(source, result.model, unseen).sqnr_db == pytest.approx(
        spread_db(want, got[0].astype(F32)), abs=2
    )


@pytest.mark.parametrize("target", ["tensorrt", "onnxruntime"])
def test_a_model_of_integer_ops_is_called_already_quantized(folder, target):
    onnx.save(mlp(), "m.onnx")
    quantize_dynamic("m.onnx", "dynamic.onnx")
    message = cli("quantize dynamic.onnx --data d.npy --target", target, status=2)
    assert all(words in message for words in ("already quantized", "MatMulInteger", "FP32 model"))


def test_a_flatbuffer_gives_its_scales_back(folder):
    cli("quantize m.onnx --data d.npy --method max --remainder fp32")
    cli("table m.int8.scales.json --format ort-flatbuffer -o t.flatbuffers")
    result = quantize("m.onnx", scales="t.flatbuffers")
    assert scales(result) == scales(onnxq.table("t.flatbuffers")) == scales(onnxq.table("m.int8.scales.json"))
    np.testing.assert_array_equal(*(run(model, np.load("d.npy"))[0] for model in (result.model, "m.int8.onnx")))
    Path("t.flatbuffers").write_bytes(Path("t.flatbuffers").read_bytes()[:40])
    assert "truncated or damaged" in cli("quantize m.onnx --scales t.flatbuffers", status=2)
