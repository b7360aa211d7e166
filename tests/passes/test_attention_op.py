"""ONNX's Attention op becomes products that mean the same, and that TensorRT-RTX builds and fuses."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import onnxq
from onnxq.graph.load import load
from onnxq.graph.to_proto import to_proto
from onnxq.options.settings import Settings
from onnxq.passes.prepare import prepare
from tests.helpers import ops, quantize, run, sqnr
from tests.nets import F32, Net, normal, value

ALLOWED = normal(2, 1, 6, 6, seed=3) > -0.5
ALLOWED[0, 0, 2] = False
FLOAT_MASK = np.where(ALLOWED, normal(2, 1, 6, 6), -np.inf).astype(F32)
CACHE = {"past_key": normal(2, 4, 3, 8, seed=4), "past_value": normal(2, 4, 3, 8, seed=5)}
OPTIONAL = ("mask", "past_key", "past_value", "lengths")
FORMS = {
    "plain": ({}, {}),
    "scaled and capped": ({}, {"scale": 0.7, "softcap": 2.0}),
    "causal": ({}, {"is_causal": 1}),
    "a row with no key": ({"mask": ALLOWED}, {"is_causal": 1}),
    "float mask": ({"mask": FLOAT_MASK}, {}),
    "short mask": ({"mask": ALLOWED[..., :4]}, {}),
    "cache": (CACHE, {"is_causal": 1}),
    "lengths": ({"lengths": np.array([6, 4])}, {"is_causal": 1}),
    "shared heads": ({"k": normal(2, 2, 6, 8, seed=6), "v": normal(2, 2, 6, 5, seed=7)}, {}),
    "joined heads": (
        {"q": normal(2, 6, 32), "k": normal(2, 6, 16, seed=6), "v": normal(2, 6, 10, seed=7)},
        {"q_num_heads": 4, "kv_num_heads": 2, "is_causal": 1},
    ),
}


@pytest.mark.parametrize("is_static", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_it_keeps_the_values_of_the_spec(form, is_static):
    given, attrs = FORMS[form]
    feed = {name: normal(2, 4, 6, 8, seed=seed) for seed, name in enumerate("qkv")} | given
    net = Net(24)
    for name, values in feed.items():
        net.input(values.shape if is_static else [None] * values.ndim, name, values.dtype)
    optional = [name if name in feed else "" for name in OPTIONAL]
    outputs = ["y", "keys", "values"] if "past_key" in feed else ["y"]
    source = net.model(*net.op("Attention", *"qkv", *optional, out=outputs, **attrs))
    model = to_proto(prepare(load(source), Settings(target="tensorrt")))
    assert "Attention" not in ops(model)
    for want, got in zip(ReferenceEvaluator(source).run(None, feed), run(model, feed), strict=True):
        assert sqnr(want, got) > 100


@pytest.mark.parametrize("dtype", [F32, np.float16])
def test_padding_on_the_left_gives_what_onnxruntime_gives(dtype):
    feed = {name: normal(2, 4, 6, 8, seed=seed).astype(dtype) for seed, name in enumerate("qkv")}
    feed["mask"] = np.where(np.tri(6, dtype=bool) & (np.arange(6) > 1), 0, np.finfo(dtype).min).astype(dtype)
    net = Net(23)
    inputs = [net.input(values.shape, name, dtype) for name, values in feed.items()]
    source = net.model(value(net.op("Attention", *inputs), None, dtype))
    model = to_proto(prepare(load(source), Settings(target="tensorrt")))
    assert sqnr(run(source, feed)[0], run(model, feed)[0]) > 55


def block(dtype=F32, head=16, masked=True, **attrs):
    net = Net(23)
    x = net.input([2, 16, 2 * head], dtype=dtype)
    operands = [net.op("MatMul", x, net.weight(2 * head, 2 * head).astype(dtype)) for _ in "qkv"]
    operands += [np.triu(np.full((1, 1, 16, 16), -np.inf, dtype), 1)] if masked else []
    mixed = net.op("Attention", *operands, q_num_heads=2, kv_num_heads=2, name="attention", **attrs)
    return net.model(value(net.op("MatMul", mixed, net.weight(2 * head, 32).astype(dtype)), None, dtype))


@pytest.mark.parametrize(("layer_format", "dtype"), [("int8", np.float16), ("fp16", F32)])
def test_the_result_builds_with_its_attention_fused(layer_format, dtype):
    pytest.importorskip("tensorrt_rtx")
    source, unseen = block(dtype), normal(2, 16, 32, seed=2).astype(dtype)
    result = quantize(source, normal(8, 16, 32), format=layer_format, refine="none")
    checked = onnxq.check(result.model, build=True)
    assert (checked.built, checked.kernels.attention) == (True, {layer_format: 1})
    assert sqnr(ReferenceEvaluator(source).run(None, {"x": unseen})[0], run(result.model, unseen)[0]) > 22


@pytest.mark.parametrize(
    ("options", "builds"),
    [
        ({"dtype": np.float16}, True),
        ({}, False),
        ({"dtype": np.float16, "head": 8}, False),
        ({"dtype": np.float16, "softcap": 5.0}, False),
    ],
)
def test_check_passes_the_op_only_where_it_builds(options, builds):
    pytest.importorskip("tensorrt_rtx")
    model = block(**options)
    assert onnxq.check(model).passed == builds
    assert onnxq.check(model, build=True).built == builds
