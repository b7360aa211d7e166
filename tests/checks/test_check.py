"""`check` on models that each break one rule."""

import numpy as np
import onnx
import pytest

import onnxq
from tests.helpers import PLAIN, cli, quantize
from tests.nets import F32, STEP, ZERO, Net, cnn, normal, pair


def layer(data=(), weight=(), bias=None, opset=19, tail=lambda net, x: x):
    net = Net(opset)
    by_channel = {"scale": np.full(16, STEP), "zero": np.zeros(16, np.int8), "axis": 0, "name": "wdq"} | dict(weight)
    by_channel = {key: one for key, one in by_channel.items() if one is not None}
    net.input([], "given")
    operands = [pair(net, net.input([1, 16, 4, 4]), **dict(data)), pair(net, net.weight(16, 16, 1, 1), **by_channel)]
    return net.model(
        tail(net, net.op("Conv", *operands, *([bias(net)] if bias else []), name="conv", kernel_shape=[1, 1]))
    )


BROKEN = {
    "uint8": (lambda: layer({"zero": np.uint8(0)}), "type", "dq"),
    "no zero point": (lambda: layer({"zero": None}), "zero-point", "dq"),
    "zero point": (lambda: layer({"zero": np.int8(3)}), "zero-point", "dq"),
    "zero point's shape": (lambda: layer(weight={"zero": ZERO}), "zero-point", "wdq"),
    "infinite": (lambda: layer({"scale": F32(np.inf)}), "scale", "dq"),
    "negative": (lambda: layer({"scale": F32(-1)}), "scale", "dq"),
    "run-time scale": (lambda: layer({"scale": "given"}), "scale", "dq"),
    "rank 1": (lambda: layer({"scale": F32([1]), "zero": np.int8([0])}), "scale", "dq"),
    "unequal": (lambda: layer({"later_scale": F32(0.2)}), "pair", "dq"),
    "by channel": (
        lambda: layer({"scale": np.ones(16, F32), "zero": np.zeros(16, np.int8), "axis": 1}),
        "activation",
        "dq",
    ),
    "wrong axis": (lambda: layer(weight={"axis": 1}), "weight-axis", "conv"),
    "no axis": (lambda: layer(weight={"axis": None}), "weight-axis", "wdq"),
    "mixed types": (lambda: layer({"scale": np.float16(1)}), "scale-type", "conv"),
    "early fp16": (lambda: layer({"scale": np.float16(1)}, opset=17), "scale-type", "dq"),
    "int32 bias": (
        lambda: layer(bias=lambda net: net.op("DequantizeLinear", np.ones(16, np.int32), STEP, name="bias")),
        "bias",
        "bias",
    ),
    "refused op": (
        lambda: layer(tail=lambda net, x: net.op("DynamicQuantizeLinear", x, name="late", out=["a", "b", "c"])[1]),
        "refused-op",
        "late",
    ),
    "old opset": (lambda: layer(opset=11), "opset", None),
}


@pytest.mark.parametrize("kind", BROKEN)
def test_each_rule_of_form(kind):
    build, rule, node = BROKEN[kind]
    result = onnxq.check(build())
    assert not result.passed
    assert (rule, node) in [(one.rule, one.node) for one in result.findings if one.severity == "error" and one.fix]


def test_a_right_model_has_no_findings():
    result = onnxq.check(layer())
    assert (result.findings, result.int8_layers, result.weighted_layers) == ([], 1, 1)


@pytest.mark.parametrize(
    ("rule", "tail"),
    [
        ("inside-fusion", lambda net, x: net.op("Relu", pair(net, x, name="a"))),
        ("float-only", lambda net, x: net.op("Softmax", pair(net, x, name="a"))),
        ("residual", lambda net, x: net.op("Add", pair(net, x, name="a"), "dq_out")),
        ("one-operand", lambda net, x: net.conv(pair(net, x, name="a"), 16, 16)),
        ("pooling", lambda net, x: pair(net, net.op("GlobalAveragePool", x), name="a")),
        ("shared-scale", lambda net, x: net.op("Mul", x, pair(net, "x", F32(3), name="a"))),
    ],
)
def test_placement_that_will_not_fuse_is_a_warning(rule, tail):
    result = onnxq.check(layer(tail=tail))
    assert result.passed
    assert [one.rule for one in result.findings] == [rule]


def test_each_target_has_its_own_rules():
    model = quantize(cnn(), normal(8, 3, 8, 8), **PLAIN).model
    errors = {
        target: {one.rule for one in onnxq.check(model, target).findings if one.severity == "error"}
        for target in ("tensorrt", "tensorrt8", "onnxruntime")
    }
    assert errors == {"tensorrt": set(), "tensorrt8": {"opset", "weight-storage"}, "onnxruntime": {"saturation"}}


def test_the_real_builder_refuses_a_broken_model(folder):
    pytest.importorskip("tensorrt_rtx")
    onnx.save(layer(), "right.onnx")
    onnx.save(layer({"scale": "given"}), "broken.onnx")
    assert "it builds with TensorRT-RTX" in cli("check right.onnx --build")
    assert "TensorRT-RTX does not build it" in cli("check broken.onnx --build", status=1)
    assert "got [1, 3], expected [1, 16, 4, 4]" in cli("check right.onnx --build --shape x:1x3", status=2)
