"""FP16 beside ops that keep their own types: contrib ops, recurrent ones, and an FP16 source's inputs and outputs."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import onnxq
from tests.helpers import constants, float_layers, ops, quantize, run, sqnr
from tests.nets import F32, Net, normal, value

HALF = np.float16
MS = {"domain": "com.microsoft"}
DATA, UNSEEN = normal(16, 8, 32), normal(2, 8, 32, seed=2)


def between_layers(op, dtype=F32):
    net = Net()
    x = net.op("MatMul", net.input([2, 8, 32], dtype=dtype), net.weight(32, 32).astype(dtype), name="first")
    y = net.op("MatMul", net.op("Relu", op(net, x, dtype)), net.weight(32, 32).astype(dtype), name="last")
    return net.model(value(y, [2, 8, 32], dtype), domains=["com.microsoft"])


def heads(net, x, _):
    return net.op("MultiHeadAttention", x, x, x, num_heads=2, **MS)


def in_a_branch(net, x, dtype):
    bodies = [net.body(), net.body()]
    results = [bodies[0].op("Neg", heads(bodies[0], x, dtype)), bodies[1].op("Neg", x)]
    taken, other = (body.graph(onnx.ValueInfoProto(name=y)) for body, y in zip(bodies, results, strict=True))
    is_taken = net.op("Greater", net.op("ReduceMax", x, keepdims=0), dtype(0))
    return net.op("If", is_taken, then_branch=taken, else_branch=other)


CONTRIB = {
    "written out": lambda net, x, dtype: net.op("BiasGelu", x, net.weight(32).astype(dtype), **MS),
    "in ONNX's domain": lambda net, x, dtype: net.op(
        "SimplifiedLayerNormalization", net.op("Neg", x), np.ones(32, dtype)
    ),
    "kept": heads,
    "twice": lambda net, x, dtype: heads(net, net.op("Tanh", heads(net, x, dtype)), dtype),
    "in a branch": in_a_branch,
}


@pytest.mark.parametrize("dtype", [F32, HALF])
@pytest.mark.parametrize("layer_format", ["int8", "fp16"])
@pytest.mark.parametrize("kind", CONTRIB)
def test_the_types_after_a_contrib_op_are_found(kind, layer_format, dtype):
    source, unseen = between_layers(CONTRIB[kind], dtype), UNSEEN.astype(dtype)
    result = onnxq.quantize(source, DATA, onnxq.Recipe(format=layer_format, refine="none"))
    assert not {"first", "last"} & float_layers(result).keys()
    assert onnxq.check(result.model).passed
    assert ("MultiHeadAttention" in ops(result.model)) == ("MultiHeadAttention" in ops(source))
    assert not {"BiasGelu", "SimplifiedLayerNormalization"} & set(ops(result.model))
    assert sqnr(run(source, unseen)[0], run(result.model, unseen)[0]) > (20 if layer_format == "int8" else 50)


def test_an_fp16_source_stays_fp16():
    source, unseen = between_layers(lambda net, x, _: net.op("Tanh", x), HALF), {"x": UNSEEN.astype(HALF)}
    model = quantize(source, DATA, format="fp16").model
    assert ops(model) == ops(source)
    assert {values.dtype.type for values in constants(model).values()} == {HALF}
    np.testing.assert_array_equal(*(ReferenceEvaluator(one).run(None, unseen)[0] for one in (source, model)))


def recurrent(op, gates):
    def add(net, x, dtype):
        weights = net.weight(2, 1, gates * 32, 32, depth=32).astype(dtype)
        return net.op("Squeeze", net.op(op, x, *weights, hidden_size=32), [1])

    return add


@pytest.mark.parametrize(
    ("op", "gates", "layer_format", "dtype"),
    [("LSTM", 4, "int8", F32), ("GRU", 3, "fp16", F32), ("RNN", 1, "fp16", HALF)],
)
def test_a_recurrent_op_builds(op, gates, layer_format, dtype):
    pytest.importorskip("tensorrt_rtx")
    source, unseen = between_layers(recurrent(op, gates), dtype), UNSEEN.astype(dtype)
    result = quantize(source, DATA, format=layer_format, refine="none")
    assert float_layers(result).keys().isdisjoint({"first", "last"})
    assert onnxq.check(result.model, build=True).built
    assert sqnr(run(source, unseen)[0], run(result.model, unseen)[0]) > 25


def test_check_names_a_recurrent_op_that_does_not_build():
    pytest.importorskip("tensorrt_rtx")

    def widened(net, x, _):
        y = recurrent("LSTM", 4)(net, net.op("Cast", x, to=onnx.TensorProto.FLOAT), F32)
        return net.op("Cast", y, to=onnx.TensorProto.FLOAT16)

    findings = onnxq.check(between_layers(widened, HALF), build=True).findings
    assert {finding.rule for finding in findings if finding.severity == "error"} == {"build", "recurrent-cast"}
