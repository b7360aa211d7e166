"""Where quantizers go for TensorRT, and how the user moves them."""

import json
from pathlib import Path

import numpy as np
import pytest

import onnxq
from tests.helpers import PLAIN, cli, constants, error_db, float_layers, makers, named, ops, quantize, rows, scales
from tests.nets import Net, cnn, mlp, normal, transformer

IMAGES = normal(32, 3, 8, 8)
DQ = "DequantizeLinear"


def test_a_residual_network():
    result = quantize(cnn(), IMAGES, **PLAIN)
    assert "BatchNormalization" not in ops(result.model)
    assert makers(result.model, "add") == ["Conv", DQ]
    assert makers(result.model, "pool") == [DQ]
    assert makers(result.model, "stem") == [DQ, DQ, None]
    assert {name: row["consumers"] for name, row in rows(result).items()} == {
        "x": ["stem"],
        "skip": ["first", "add"],
        "inner": ["second"],
        "block": ["pool"],
        "features": ["head"],
    }
    assert ops(result.model).count("Relu") == 3
    assert not onnxq.check(result.model).findings
    assert error_db(cnn(), result, normal(16, 3, 8, 8, seed=2)) > 35


def test_the_table_has_every_quantizer_of_the_file():
    result = quantize(cnn(), IMAGES)
    stored = constants(result.model)
    in_file = [np.float32(stored[node.input[1]]).tolist() for node in result.model.graph.node if node.op_type == DQ]
    assert sorted(in_file, key=str) == sorted((row["scale"] for row in result.table["tensors"]), key=str)


def test_concat_inputs_share_a_scale():
    net = Net()
    x = net.input(["N", 16, 4, 4])
    parts = net.op("Relu", net.conv(x, 16, 16), out="small"), net.op("Mul", net.conv(x, 16, 16), 9.0, out="large")
    model = net.model(net.conv(net.op("Concat", *parts, axis=1, out="joined"), 32, 16))
    found = scales(quantize(model, normal(8, 16, 4, 4), **PLAIN))
    assert found["small"] == found["large"] == found["joined"]


def test_nothing_parts_pad_conv_and_silu():
    net = Net()
    x = net.conv(net.op("Pad", net.input(["N", 16, 4, 4]), [0, 0, 1, 0] * 2), 16, 16)
    model = net.model(net.conv(net.op("Mul", x, net.op("Sigmoid", x), name="silu"), 16, 16))
    result = quantize(model, normal(32, 16, 4, 4))
    assert makers(result.model, "silu") == ["Conv", "Sigmoid"]
    assert not onnxq.check(result.model).findings


@pytest.mark.parametrize(
    ("masked", "tokens", "reason"),
    [(False, 16, ""), (True, 16, ""), (False, 600, "over 512"), (False, "T", "over 512")],
)
def test_attention(masked, tokens, reason):
    reasons = float_layers(onnxq.plan(transformer(masked=masked, tokens=tokens)))
    assert set(reasons) == ({"scores", "mixing"} if reason else set())
    assert all(reason in text for text in reasons.values())


def test_layers_with_no_fast_kernel_stay_float():
    net = Net()
    x = net.conv(net.conv(net.input([1, 8, 4, 4]), 8, 12, name="narrow"), 12, 20, name="wide")
    x = net.dense(net.op("Flatten", net.conv(x, 20, 20, group=20, name="depthwise")), 320, name="vector")
    assert set(float_layers(onnxq.plan(net.model(x)))) == {"narrow", "depthwise", "vector"}
    assert not float_layers(onnxq.plan(net.model(x), onnxq.Recipe(include="*")))


@pytest.mark.parametrize(
    ("recipe", "left"),
    [
        ({"exclude": "first"}, {"first"}),
        ({"exclude": "y"}, {"head"}),
        ({"exclude": "s*"}, {"stem", "second"}),
        ({"exclude": "s*", "include": "stem"}, {"second"}),
        ({"exclude_op": "Conv"}, {"stem", "first", "second"}),
        ({"overrides": [{"op": "Conv", "quantize": False}, {"nodes": "s*", "quantize": True}]}, {"first"}),
    ],
)
def test_exclusions(recipe, left):
    result = quantize(cnn(), IMAGES, **PLAIN | recipe)
    assert set(float_layers(result)) == set(float_layers(onnxq.plan(cnn(), onnxq.Recipe(**recipe)))) == left
    assert all(DQ not in makers(result.model, name) for name in left)


def test_an_exact_name_comes_before_a_pattern():
    model = mlp()
    named(model, "fc0").name = "fc[12]"
    assert set(float_layers(onnxq.plan(model, onnxq.Recipe(exclude="fc[12]")))) == {"fc[12]"}


@pytest.mark.parametrize("recipe", [{"include": "relu1"}, {"quantize_tensor": "fc0_out"}])
def test_a_quantizer_where_the_rules_put_none(recipe):
    assert makers(quantize(mlp(), normal(32, 32), remainder="fp32", **recipe).model, "relu1") == [DQ]


@pytest.mark.parametrize(
    ("option", "nearest"),
    [("--exclude frist", "'first'"), ("--include haed", "'head'"), ("--exclude-op conv", "'Conv'"),
     ("--quantize-tensor skp", "'skip'")],
)  # fmt: skip
def test_a_pattern_that_matches_nothing(folder, option, nearest):
    assert f": {nearest}" in cli("plan m.onnx", option, status=2)


RECIPE = """version = 1
method = "percentile"
remainder = "fp32"

[[override]]
nodes = "head"
quantize = false

[[override]]
tensor = "inner"
amax = 2.54

[[override]]
nodes = "stem"
method = "max"
weight_bits = 6
"""


@pytest.mark.parametrize("text", [RECIPE, "\ufeff" + RECIPE.replace("\n", "\r\n\r\n")])
def test_a_recipe_file(folder, text):
    Path("r.toml").write_bytes(text.encode())
    cli("quantize m.onnx --data d.npy --recipe r.toml --method mse --min-verdict bad")
    table = json.loads(Path("m.int8.scales.json").read_text())
    assert {name: row["method"] for name, row in rows(table).items()} == {"x": "max", "skip": "mse", "inner": "amax"}
    assert scales(table)["inner"] == pytest.approx(0.02)
    assert [row["bits"] for row in rows(table, "weight").values()] == [6, 8, 8]
    assert "amax 2.54" in cli("plan m.onnx --recipe r.toml")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("remainder", "remaindr", "line 3: got the unknown key 'remaindr'. The nearest: 'remainder'"),
        ("amax", "max", "line 11: got the unknown key 'max'. The nearest: 'amax'"),
        ("2.54", "-1", "line 11: amax: got -1"),
        ("2.54", "", "line 11"),
        ("version = 1", "version = 2", "got recipe version 2"),
        ('"inner"', '"iner"', "matches no tensor. The nearest names: 'inner'"),
    ],
)
def test_a_bad_recipe(folder, old, new, message):
    Path("r.toml").write_text(RECIPE.replace(old, new))
    assert message in cli("plan m.onnx --recipe r.toml", status=2)


def test_attention_with_a_large_constant_mask_is_int8():
    net = Net()
    x = net.input(["N", 256, 32])
    scores = net.op("MatMul", net.dense(x), net.op("Transpose", net.dense(x), perm=[0, 2, 1]), name="scores")
    mask = net.op("Where", np.tri(256, dtype=bool), 0.0, -1e4)
    model = net.model(net.dense(net.op("MatMul", net.op("Softmax", net.op("Add", scores, mask)), net.dense(x))))
    assert not float_layers(onnxq.plan(model))


def test_attention_with_a_learned_query_is_float_as_a_whole():
    net = Net()
    x = net.input(["N", 16, 32])
    scores = net.op("MatMul", net.weight(16, 32), net.op("Transpose", net.dense(x), perm=[0, 2, 1]), name="scores")
    model = net.model(net.dense(net.op("MatMul", net.op("Softmax", scores), net.dense(x), name="mixing")))
    assert float_layers(onnxq.plan(model)).keys() == {"scores", "mixing"}


@pytest.mark.parametrize(
    ("channels", "strides", "in_float"), [(1, [5, 2, 2, 1, 2], 3), (16, [2, 2], 0), (1, [5, 1], 0)]
)
def test_the_convolutions_that_turn_a_waveform_into_frames_stay_float(channels, strides, in_float):
    net = Net()
    x = net.input(["N", channels, 4000])
    for index, stride in enumerate(strides):
        weight = net.weight(32, 32 if index else channels, 16)
        x = net.op("Relu", net.op("Conv", x, weight, strides=[stride], name=f"conv{index}"))
    model = net.model(net.dense(net.op("Transpose", x, perm=[0, 2, 1])))
    assert list(float_layers(onnxq.plan(model))) == [f"conv{index}" for index in range(in_float)]
    assert not float_layers(onnxq.plan(model, onnxq.Recipe(include="conv*")))
