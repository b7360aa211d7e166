"""`check --build`: the kernels that TensorRT-RTX plans, and what is said of them."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxq
from onnxq.checks import build
from onnxq.runtime.tensorrt import Build
from tests.helpers import cli, float_layers, quantize
from tests.nets import F32, Net, attention_block, cnn, normal, value

pytest.importorskip("tensorrt_rtx")


def rules(result):
    return {(one.rule, one.node) for one in result.findings}


def test_each_layer_has_its_type(folder):
    cli("quantize m.onnx --data d.npy --method max --exclude first")
    text = cli("check m.int8.onnx --build --json check.json")
    kernels = json.loads(Path("check.json").read_text())["kernels"]
    assert kernels["layers"] == {"stem": "int8", "first": "fp16", "second": "int8", "head": "int8"}
    assert (kernels["matrix"], kernels["attention"]) == ({"int8": 3, "fp16": 1}, {})
    assert kernels["total"] >= 4
    assert "A plan is not a timing" in text


def test_a_quantized_layer_that_runs_in_float_is_named():
    model = quantize(cnn(), normal(8, 3, 8, 8), method="max").model
    assert not onnxq.check(model, build=True).findings
    assert ("runs-in-float", "second") in rules(onnxq.check(model, build=True, gpu="sm75"))


@pytest.mark.parametrize(
    ("options", "fused_in"),
    [
        ({}, "int8"),
        ({"head": 64, "masked": True}, "int8"),
        ({"tail": lambda net, x: net.op("Tanh", x)}, "int8"),
        ({"head": 80}, "fp16"),
        ({"head": 128}, "fp16"),
    ],
)
def test_attention_stays_fused(options, fused_in):
    data = {"x": normal(4, 16, 2 * options.get("head", 32))}
    data |= {"mask": np.tri(4, 16, 8, np.int64)} if options.get("masked") else {}
    result = quantize(attention_block(**options), data, method="percentile")
    checked = onnxq.check(result.model, build=True)
    assert (checked.kernels.attention, checked.findings) == ({fused_in: 1}, [])
    assert float_layers(result).keys() == (set() if fused_in == "int8" else {"scores", "mixing"})


def test_attention_that_was_forced_out_of_its_kernel_is_named():
    model = quantize(attention_block(head=80), normal(4, 16, 160), method="max", include=["scores", "mixing"]).model
    assert ("unfused-attention", "scores") in rules(onnxq.check(model, build=True))


def test_attention_is_float_where_its_projection_is():
    plan = onnxq.plan(attention_block(), onnxq.Recipe(exclude="project"))
    assert float_layers(plan).keys() == {"scores", "mixing", "project"}


def test_a_log_in_another_form_is_not_a_failure(monkeypatch):
    monkeypatch.setattr(build, "build", lambda *_: Build(None, "Layers:\nkernel 1 of 4"))
    result = onnxq.check(quantize(cnn(), normal(8, 3, 8, 8), method="max").model, build=True)
    assert (result.passed, result.built, result.kernels) == (True, True, None)
    assert "could not be read" in str(result)


@pytest.mark.parametrize("op", ["NonZero", "EfficientNMS_TRT"])
def test_what_only_rtx_lacks_is_no_fault_of_the_file(op):
    model = quantize(cnn(), normal(8, 3, 8, 8), method="max").model
    model.graph.node.append(onnx.helper.make_node(op, ["y"], ["z"], "last"))
    model.graph.output[0].CopyFrom(value("z", None, np.int64))
    result = onnxq.check(model, build=True)
    assert (result.passed, result.built, rules(result)) == (True, False, {("rtx-only", "last")})
    assert result.kernels.matrix == {"int8": 4}


def test_a_gpu_needs_a_build(folder):
    assert "Add --build" in cli("check m.onnx --gpu sm80", status=2)


def test_the_shapes_of_a_cache_fit_together(folder):
    net = Net()
    x, past, mask = net.input([1, "new", 32]), net.input([1, "old", 32], "past"), net.input([1, "all", 1], "mask")
    onnx.save(net.model(net.op("Mul", net.dense(net.op("Concat", past, x, axis=1)), mask)), "m.onnx")
    Path("feeds").mkdir()
    for index, (new, old) in enumerate([(63, 0), (1, 63), (20, 0), (1, 20)]):
        np.savez(f"feeds/{index}", x=normal(1, new, 32), past=normal(1, old, 32), mask=np.ones((1, new + old, 1), F32))
    line = cli("quantize m.onnx --data feeds --method max")
    assert "--minShapes=x:1x1x32,past:1x0x32,mask:1x1x1 " in line
    assert "--maxShapes=x:1x63x32,past:1x63x32,mask:1x126x1" in line
    assert "it builds" in cli("check m.int8.onnx --build")


def test_an_input_that_sets_a_shape_has_its_values_in_the_line(folder):
    net = Net()
    x, sizes = net.conv(net.input([1, 16, 4, 4]), 16, 16), net.input([4], "sizes", np.int64)
    onnx.save(net.model(net.op("Resize", x, "", "", sizes)), "m.onnx")
    Path("feeds").mkdir()
    for side in (6, 8):
        np.savez(f"feeds/{side}", x=normal(1, 16, 4, 4), sizes=np.array([1, 16, side, side]))
    line = cli("quantize m.onnx --data feeds --method max")
    assert "--minShapes=sizes:1x16x6x6 --optShapes=sizes:1x16x8x8 --maxShapes=sizes:1x16x8x8" in line
    assert "it builds" in cli("check m.int8.onnx --build")


def test_the_largest_batch_reaches_the_line_and_the_build(folder, monkeypatch):
    line = cli("quantize m.onnx --data d.npy --method max --max-batch 12")
    assert "--minShapes=x:1x3x8x8 --optShapes=x:12x3x8x8 --maxShapes=x:12x3x8x8" in line
    profiles, real = [], build.build
    monkeypatch.setattr(build, "build", lambda path, profile, gpu: profiles.append(profile) or real(path, profile, gpu))
    assert "it builds" in cli("check m.int8.onnx --build")
    assert profiles[0].shapes == {"x": ([1, 3, 8, 8], [12, 3, 8, 8])}


@pytest.mark.parametrize("op", ["Gelu", "SkipSimplifiedLayerNormalization"])
def test_a_contrib_op_that_rtx_builds_does_not_fail_the_check(op):
    net = Net()
    x = net.input([2, 16, 32], dtype=np.float16)
    operands = [x] if op == "Gelu" else [x, x, np.ones(32, np.float16)]
    y = net.op(op, *operands, name="odd", domain="com.microsoft")
    model = net.model(value(y, None, np.float16), domains=["com.microsoft"])
    assert onnxq.check(model).passed
    assert not onnxq.check(model, "tensorrt8").passed
    result = onnxq.check(model, build=True)
    assert (result.passed, result.built, ("op", "odd") in rules(result)) == (True, True, True)


def test_an_input_of_two_axes_can_set_a_shape(folder):
    net = Net()
    x, size = net.conv(net.input([1, 16, 4, 4]), 16, 16), net.input([1, 2], "size", np.int64)
    sizes = net.op("Concat", [1, 16], net.op("Squeeze", size, [0]), axis=0)
    onnx.save(net.model(net.op("Resize", x, "", "", sizes)), "m.onnx")
    assert "Give --shape size:NxN" in cli("check m.onnx --build", status=2)
    assert "it builds" in cli("check m.onnx --build --shape size:6x8")
    np.savez("d", x=normal(1, 16, 4, 4), size=np.array([[6, 8]]))
    assert "--maxShapes=size:6x8" in cli("quantize m.onnx --data d.npz --method max")
    assert "it builds" in cli("check m.int8.onnx --build")
