"""What TensorRT's parsers would refuse is never written, and `check` names it."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import onnxq
from tests.helpers import cli, error_db, float_layers, named, ops, quantize, run, sqnr
from tests.nets import Net, cnn, mlp, normal


def attributes(node):
    return {one.name: onnx.helper.get_attribute_value(one) for one in node.attribute}


@pytest.mark.parametrize(("target", "severity"), [("tensorrt", "warning"), ("tensorrt8", "error")])
def test_a_convolution_gets_its_kernel_shape(target, severity):
    assert "kernel_shape" not in attributes(named(cnn(), "stem"))
    model = quantize(cnn(), normal(8, 3, 8, 8), method="max", target=target).model
    stem = named(model, "stem")
    assert attributes(stem)["kernel_shape"] == [3, 3]
    stem.attribute.remove(next(one for one in stem.attribute if one.name == "kernel_shape"))
    assert [(x.severity, x.rule, x.node) for x in onnxq.check(model).findings] == [(severity, "kernel-shape", "stem")]


def largest_is_positive(net, x):
    positive = net.op("ReduceMax", net.op("Greater", x, 0.0), [-1])
    return net.op("Mul", x, net.op("Cast", positive, to=onnx.TensorProto.FLOAT))


NEWER_OPS = {
    "Gelu": (20, lambda net, x: net.op("Gelu", x)),
    "ReduceMax of bool": (20, largest_is_positive),
    "Attention": (23, lambda net, x: net.op("Attention", x, x, x, q_num_heads=2, kv_num_heads=2)),
    "Swish": (24, lambda net, x: net.op("Swish", x)),
}


@pytest.mark.parametrize("kind", NEWER_OPS)
def test_newer_ops_are_lowered_to_those_of_tensorrt_8(kind):
    opset, op = NEWER_OPS[kind]
    net = Net(opset)
    model = net.model(net.dense(op(net, net.dense(net.input(["N", 4, 32])))), ir_version=11)
    result = quantize(model, normal(32, 4, 32), method="max", target="tensorrt8")
    assert not {"CastLike", "Gelu", "Attention", "Swish"} & set(ops(result.model))
    assert not onnxq.check(result.model).findings
    x = normal(8, 4, 32, seed=2)
    assert sqnr(ReferenceEvaluator(model).run(None, {"x": x})[0], run(result.model, x)[0]) > 25


@pytest.mark.parametrize(
    ("op", "target", "found"),
    [("Hardmax", "tensorrt8", ["error"]), ("Hardmax", "tensorrt", []), ("Det", "tensorrt", ["warning"])],
)
def test_an_op_that_the_parser_lacks_is_named(op, target, found):
    net = Net()
    model = net.model(net.op(op, net.dense(net.input(["N", 32, 32])), name="odd"))
    result = onnxq.quantize(model, normal(4, 32, 32), onnxq.Recipe(method="max", target=target))
    assert [
        one.severity for one in onnxq.check(result.model).findings if (one.rule, one.node) == ("op", "odd")
    ] == found
    assert (op in str(result)) == bool(found)


@pytest.mark.parametrize(
    ("target", "groups", "is_int8"), [("tensorrt8", 16, False), ("tensorrt8", 4, True), ("tensorrt", 16, True)]
)
def test_a_transposed_convolution_needs_four_channels_a_group_in_tensorrt_8(target, groups, is_int8):
    net = Net()
    x = net.conv(net.input(["N", 16, 4, 4]), 16, 16)
    model = net.model(net.op("ConvTranspose", x, net.weight(16, 16 // groups, 2, 2), group=groups, name="up"))
    assert ("up" not in float_layers(onnxq.plan(model, onnxq.Recipe(target=target)))) == is_int8


@pytest.mark.parametrize("exclude", [[], ["scaled"]])
def test_a_half_gemm_has_no_alpha_or_beta(exclude):
    net = Net()
    x = net.dense(net.input(["N", 32]))
    model = net.model(net.op("Gemm", x, net.weight(32, 32), net.weight(32), alpha=0.3, beta=2.0, name="scaled"))
    result = quantize(model, normal(64, 32), method="max", exclude=exclude)
    assert {attributes(named(result.model, "scaled")).get(name, 1) for name in ("alpha", "beta")} == {1}
    assert np.float16 in {onnx.numpy_helper.to_array(x).dtype.type for x in result.model.graph.initializer}
    assert error_db(model, result, normal(64, 32, seed=2)) > 30


@pytest.mark.parametrize(
    ("opset", "flags", "words"),
    [(17, "", "TensorRT 10.0 or later"), (21, "", "TensorRT 10.15 or later"), (17, "--target tensorrt8", "8.6 to 10,")],
)
def test_the_line_names_the_versions_that_take_it(folder, opset, flags, words):
    onnx.save(mlp(opset=opset), "m.onnx")
    np.save("d.npy", normal(8, 32))
    assert words in cli("quantize m.onnx --data d.npy --method max", flags)


def test_fp8_products_with_scales_by_channel_name_tensorrt_10_6(folder):
    onnx.save(mlp(), "m.onnx")
    np.save("d.npy", normal(8, 32))
    assert "TensorRT 10.6 or later" in cli("quantize m.onnx --data d.npy --method max --format fp8")
