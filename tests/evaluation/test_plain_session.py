"""What onnxruntime makes of a file when the user sets no option."""

import weakref
from functools import cache

import numpy as np
import onnx
import pytest

import onnxq
from onnxq.data.batch import Batch
from onnxq.evaluation import plain_session
from onnxq.evaluation.criteria import Criteria
from onnxq.evaluation.plain_session import plain_session_warnings
from onnxq.evaluation.reference import Reference
from onnxq.graph.load import load
from onnxq.passes.overflow import has_half
from onnxq.runtime.ort_backends import Runtime
from onnxq.runtime.ort_session import Session
from tests.helpers import error_db, ops, optimized_ops, quantize, run, sqnr
from tests.nets import F32, ZERO, Net, cnn, normal, pair, value, with_control_flow

DATA = np.random.default_rng(0).random((40, 16, 4, 4), F32)
SEEN, UNSEEN = DATA[:32], DATA[32:]
OPTION = 'add_session_config_entry("session.disable_quant_qdq", "1")'


@cache
def has_exact_integer_kernels():
    """Not so on an x86 CPU without VNNI."""
    net = Net()
    product = net.op("MatMulInteger", net.input([4, 64], dtype=np.uint8), np.full((64, 16), 127, np.int8))
    return (run(net.model(value(product, None, np.int32)), np.full((4, 64), 255, np.uint8))[0] == 64 * 127 * 255).all()


def faint(net, x, op="Conv", factor=0.02):
    """A layer whose bias is many times its weights."""
    shape = (16, 16) if op in ("Gemm", "MatMul") else (16, 16, 1, 1)
    weight, bias = net.weight(*shape) * F32(factor), 1 + net.weight(16)
    return net.op("Add", net.op(op, x, weight), bias) if op == "MatMul" else net.op(op, x, weight, bias)


def rows_of(net, x):
    return net.op("Reshape", x, [-1, 16])


def pooled(net, x):
    return net.op("MaxPool", x, kernel_shape=[2, 2])


def in_branches(net, x):
    first, second = (body.graph(body.conv(faint(body, x), 16, 16)) for body in (net.body(), net.body()))
    return net.op(
        "If", net.op("Greater", net.op("ReduceSum", x, keepdims=0), 0.0), then_branch=first, else_branch=second
    )


def with_float_layer(net, x):
    """Its first filter, which nothing reads, would leave no steps for the others."""
    weight = net.weight(16, 16, 1, 1)
    weight[0] *= -100 * np.sign(weight[0])
    x = net.op("Conv", net.op("Relu", net.conv(x, 16, 16)), weight, name="kept")
    return net.op("Tanh", net.conv(net.op("Relu", x), 16, 16))


AT_RISK = {
    "relu": (lambda n, x: n.conv(n.op("Relu", faint(n, x)), 16, 16), {}),
    "pairs": (lambda n, x: n.conv(n.op("Clip", faint(n, x), 0.0, 6.0), 16, 16), {"weights": "pair"}),
    "pooled": (lambda n, x: n.conv(pooled(n, n.op("Relu", faint(n, x))), 16, 16), {"per_tensor_weights": True}),
    "transposed": (lambda n, x: n.conv(faint(n, x, "ConvTranspose"), 16, 16), {}),
    "gemm": (lambda n, x: n.dense(faint(n, rows_of(n, x), "Gemm", [1, 0.02] * 8), 16, 16), {}),
    "branches": (in_branches, {}),
    "concat": (lambda n, x: n.conv(n.op("Concat", n.op("Tanh", x), n.op("Neg", x), axis=1), 32, 16), {}),
    "int32": (lambda n, x: n.conv(faint(n, x, factor=1e-9), 16, 16), {"target": "tensorrt8"}),
    "matmul": (lambda n, x: n.dense(faint(n, rows_of(n, x), "MatMul", 1e-9), 16, 16), {"target": "onnxruntime"}),
    "float layer": (with_float_layer, {"target": "onnxruntime", "exclude": ["kept"]}),
}


@cache
def quantized(kind, ending=None):
    build, options = AT_RISK[kind]
    net = Net()
    y = build(net, net.input(["N", 16, 4, 4]))
    source = net.model(onnx.ValueInfoProto(name=ending(net, y) if ending else y))
    return source, quantize(source, SEEN, method="max", **options).model


def without_barriers(model):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    graphs = [copy.graph, *(attribute.g for node in copy.graph.node for attribute in node.attribute)]
    for node in (node for graph in graphs for node in graph.node if node.op_type == "Sum"):
        node.op_type = "Identity"
    return copy


def warnings_of(source, model, data=UNSEEN):
    batches = [Batch({"x": sample[None]}, 1, index, "data") for index, sample in enumerate(data)]
    runs = Reference(load(source), Criteria()).runs_for(batches, Runtime())
    return plain_session_warnings(load(model), runs, Runtime())


@pytest.mark.parametrize("kind", AT_RISK)
def test_a_plain_session_gives_the_exact_figure(kind):
    source, model = quantized(kind)
    exact_db = error_db(source, model, UNSEEN)
    assert exact_db > 25
    assert sqnr(run(source, UNSEEN)[0], run(model, UNSEEN, exact=False)[0]) > exact_db - 1
    assert warnings_of(source, model) == []


@pytest.mark.parametrize("kind", AT_RISK)
def test_without_its_barriers_a_file_is_the_same_but_gets_a_warning(kind):
    source, model = quantized(kind)
    bare = without_barriers(model)
    np.testing.assert_array_equal(run(bare, UNSEEN)[0], run(model, UNSEEN)[0])
    assert onnxq.check(bare).findings == onnxq.check(model).findings
    (warning,) = warnings_of(source, bare)
    assert OPTION in warning
    assert ("fails on this model" in warning) == (kind == "concat")
    assert ("--target onnxruntime" in warning) == (AT_RISK[kind][1].get("target") != "onnxruntime")


def plain_db(source, model, data):
    return sqnr(run(source, data)[0], run(model, data, exact=False)[0])


ACTIVATIONS = {
    "none": lambda n, y, x: y,
    "relu": lambda n, y, x: n.op("Relu", y),
    "clip": lambda n, y, x: n.op("Clip", y, 0.0, 1.5),
    "skip": lambda n, y, x: n.op("Relu", n.op("Add", y, x)),
}


@pytest.mark.parametrize("remainder", ["fp16", "fp32"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("op", ["Gemm", "Conv"])
def test_fp8_layers_keep_their_bias_and_their_activation(op, activation, remainder):
    """The last layer's tiny weights keep it in FP32, so a Cast stands before its Q."""
    net = Net()
    shape, kernel = ([32], []) if op == "Gemm" else ([32, 2, 2], [1, 1])
    x = net.input(["N", *shape])
    for factor in (1, 1, 1e-3):
        y = net.op(op, x, net.weight(32, 32, *kernel) * F32(factor), net.weight(32) * F32(factor))
        x = ACTIVATIONS[activation](net, y, x) if factor == 1 else y
    source, data = net.model(x), normal(32, *shape)
    model = quantize(source, data, format="fp8", method="max", remainder=remainder).model
    assert plain_db(source, model, data) > error_db(source, model, data) - 0.5 > 20


@pytest.mark.parametrize("options", [{}, {"remainder": "fp32"}, {"target": "onnxruntime"}], ids=str)
@pytest.mark.parametrize("kind", ["If", "Loop", "Scan"])
def test_int4_inside_control_flow(kind, options, tmp_path):
    source, data = with_control_flow(kind), normal(8, 4, 32)
    result = quantize(source, data, format="int4", refine="none", **options)
    result.save(tmp_path / "q.onnx")
    assert plain_db(source, tmp_path / "q.onnx", data) > error_db(source, result, data) - 0.5 > 15
    assert not result.summary.warnings
    assert ("MatMulNBits" in optimized_ops(result.model, tmp_path)) == bool(options)


def test_int4_weights_too_large_for_a_body_stay_in_the_main_graph(monkeypatch):
    monkeypatch.setattr("onnxq.graph.body_constants._MOST_VALUES", 1500)
    source, data = with_control_flow("If"), normal(8, 4, 32)
    model = quantize(source, format="int4", target="onnxruntime").model
    assert sum(x.data_type == onnx.TensorProto.INT4 for x in model.graph.initializer) == 1
    assert plain_db(source, model, data) > error_db(source, model, data) - 0.5 > 15


def test_a_body_reads_a_rearranged_pair():
    """Without its barrier, onnxruntime aborts the process."""
    net = Net()
    x = net.op("Transpose", net.conv(net.input(["N", 16, 4, 4]), 16, 16), perm=[0, 1, 3, 2])
    first, second = (body.graph(body.op(op, x)) for body, op in ((net.body(), "Abs"), (net.body(), "Neg")))
    condition = net.op("Greater", net.op("ReduceSum", "x", keepdims=0), 0.0)
    source = net.model(net.op("If", condition, then_branch=first, else_branch=second))
    model = quantize(source, SEEN, method="max", target="onnxruntime").model
    assert plain_db(source, model, UNSEEN) > error_db(source, model, UNSEEN) - 0.5 > 25


@pytest.mark.parametrize("kind", ["pooled", "concat", "int32"])
def test_tensorrt_rtx_builds_barriers(kind):
    pytest.importorskip("tensorrt_rtx")
    assert onnxq.check(quantized(kind)[1], build=True).built


@pytest.mark.parametrize("target", ["tensorrt", "tensorrt8", "onnxruntime"])
def test_ordinary_layers_get_no_barrier(target):
    assert "Sum" not in ops(quantize(cnn(), normal(32, 3, 8, 8), method="max", target=target).model)


def test_quantizing_again_adds_no_barrier():
    model = quantized("relu")[1]
    assert ops(quantize(model, SEEN).model).count("Sum") == ops(model).count("Sum") == 1


def test_the_warning_has_both_figures():
    source, model = quantized("relu")
    bare, sample = without_barriers(model), UNSEEN[:1]
    plain_db, exact_db = (sqnr(run(source, sample)[0], run(bare, sample, exact=x)[0]) for x in (False, True))
    assert f"an SQNR of {plain_db:.1f} dB instead of {exact_db:.1f}" in warnings_of(source, bare)[0]


ENDINGS = {
    "values wrong": lambda n, y: n.op("ArgMax", y, axis=1),
    "values instead": lambda n, y: n.op("NonZero", n.op("Greater", y, 1.0)),
    "SQNR": lambda n, y: n.op("SplitToSequence", y, axis=1),
}


@pytest.mark.parametrize("words", ENDINGS)
def test_outputs_that_are_labels_or_vary_in_shape(words):
    source, model = quantized("relu", ENDINGS[words])
    assert warnings_of(source, model) == []
    assert words in warnings_of(source, without_barriers(model))[0]


def test_no_output_of_the_plain_session_is_kept_while_the_exact_one_loads(monkeypatch):
    """Such an output holds all its session's working memory, which is gigabytes for a large model."""
    source, model = quantized("relu")
    outputs, alive = [], []
    run_session, open_exact = Session.run, Runtime.open

    def watched_run(session, *arguments):
        result = run_session(session, *arguments)
        outputs.extend(map(weakref.ref, result.values()))
        return result

    def watched_open(runtime, *arguments, **options):
        alive.append([output() is not None for output in outputs[-4:]])
        return open_exact(runtime, *arguments, **options)

    monkeypatch.setattr(Session, "run", watched_run)
    monkeypatch.setattr(Runtime, "open", watched_open)
    assert warnings_of(source, model) == []
    assert alive[-1]
    assert not any(alive[-1])


def test_a_huge_fp16_model_gets_the_same_warnings(monkeypatch):
    source = cnn()
    data = normal(16, *[dim.dim_value for dim in source.graph.input[0].type.tensor_type.shape.dim[1:]])
    model = quantize(source, data, method="max").model
    assert onnx.TensorProto.FLOAT16 in {tensor.data_type for tensor in model.graph.initializer}
    usual = warnings_of(source, model, data)
    monkeypatch.setattr(plain_session, "is_huge_model", lambda _: True)
    assert warnings_of(source, model, data) == usual
    assert not has_half(plain_session._as_computed(load(model), Runtime()))


def test_with_no_samples_it_only_loads_the_model():
    for kind, count in (("relu", 0), ("concat", 1)):
        source, model = quantized(kind)
        assert len(warnings_of(source, without_barriers(model), [])) == count


def test_no_warning_where_no_session_runs_the_model():
    net = Net()
    y = net.op("Plugin", net.input(["N", 16, 4, 4]), domain="custom")
    model = net.model(value(y, None), domains=["custom"])
    assert warnings_of(model, model) == []


def test_kernels_that_saturate_get_the_warning():
    def product(with_pairs):
        net = Net()
        x, weight = net.input(["N", 64]), np.ones((64, 16), F32)
        if with_pairs:
            x = pair(net, x, F32(1 / 255), np.uint8(0))
            weight = net.op("DequantizeLinear", np.full((64, 16), 127, np.int8), F32(1 / 127), ZERO)
        return net.model(net.op("MatMul", x, weight, out="y"))

    warnings = warnings_of(product(False), product(True), np.ones((2, 64), F32))
    assert len(warnings) == (0 if has_exact_integer_kernels() else 1)


@pytest.mark.parametrize("is_trusted", [False, None])
def test_a_half_precision_quantizer_rounds_in_every_onnxruntime(monkeypatch, is_trusted):
    if is_trusted is not None:
        monkeypatch.setattr("onnxq.runtime.ort_backends.rounds_half_precision", lambda: is_trusted)
    net, x = Net(19), np.float16([0.9, -0.9, 2.5, 3.5, 0.4])
    model = load(net.model(net.op("Cast", pair(net, net.input([5], dtype=np.float16), np.float16(1)), to=1, out="y")))
    assert Runtime().open(model).run({"x": x})["y"].tolist() == [1, -1, 2, 4, 0]
