"""Raising and lowering opsets must keep what each op means."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator

import onnxq
from onnxq.graph.load import load
from onnxq.graph.to_proto import to_proto
from onnxq.options.settings import Settings
from onnxq.passes.prepare import prepare
from onnxq.passes.prepare.opset.raisings import RAISINGS
from tests.helpers import PLAIN, error_db, ops, quantize, run
from tests.nets import F32, Net, normal, value

DOUBLED = F32([1, 1, 2, 2])
OLD = {
    "softmax": (11, lambda n, x: n.op("Softmax", x, axis=1)),
    "upsample": (7, lambda n, x: n.op("Upsample", x, scales=[1.0, 1.0, 2.0, 2.0], mode="linear")),
    "resize": (10, lambda n, x: n.op("Resize", x, DOUBLED, mode="linear")),
    "shrink": (10, lambda n, x: n.op("Resize", x, F32([1, 1, 0.6, 0.6]))),
    "resize with sizes": (11, lambda n, x: n.op("Resize", x, F32([]), F32([]), [2, 16, 9, 9])),
    "squeeze": (11, lambda n, x: n.op("Squeeze", n.op("Unsqueeze", x, axes=[0, 2]), axes=[0])),
    "clip": (9, lambda n, x: n.op("Clip", x, max=0.5)),
    "pad": (9, lambda n, x: n.op("Pad", x, pads=[0, 0, 1, 2] * 2, value=1.5)),
    "slice": (9, lambda n, x: n.op("Slice", x, starts=[1], ends=[4], axes=[2])),
    "split": (11, lambda n, x: n.op("Sub", *n.op("Split", x, axis=1, out=["a", "b"]))),
    "reductions": (11, lambda n, x: n.op("ReduceMax", n.op("ReduceSum", x, axes=[2]), axes=[1], keepdims=0)),
    "dropout": (10, lambda n, x: n.op("Neg", n.op("Dropout", x, ratio=0.3))),
}
NEW = {
    "split": (18, lambda n, x: n.op("Split", x, axis=1, num_outputs=3, out=["a", "b", "c"])[2]),
    "gelu": (20, lambda n, x: n.op("Gelu", x)),
    "tanh gelu": (20, lambda n, x: n.op("Gelu", x, approximate="tanh")),
    "mish": (18, lambda n, x: n.op("Mish", x)),
    "mean": (18, lambda n, x: n.op("ReduceMean", x, [2, 3])),
    "resize": (19, lambda n, x: n.op("Resize", x, "", F32([2, 2]), axes=[2, 3], antialias=0)),
    "pad": (18, lambda n, x: n.op("Pad", x, [1, 2], "", [3])),
    "pool": (22, lambda n, x: n.op("AveragePool", x, kernel_shape=[2, 2], dilations=[1, 1])),
    "group norm": (21, lambda n, x: n.op("GroupNormalization", x, n.weight(16), n.weight(16), num_groups=4)),
    "rms norm": (23, lambda n, x: n.op("RMSNormalization", x, n.weight(6))),
}


def signal(net, x):
    return net.op("Reshape", x, [2, 8, 12, 6, 1])


def sampled(net, x, **attrs):
    return net.op("GridSample", x, net.weight(2, 5, 4, 2), **attrs)


def normalized_by_group(net, x):
    return value(net.op("GroupNormalization", x, net.weight(4), net.weight(4), num_groups=4), X.shape)


def computed(net, x, values):
    """Values that only a run shows."""
    return net.op("Add", F32(values), net.op("Mul", net.op("ReduceMax", x, keepdims=0), 0.0))


def last_window_in_padding(net, x, op):
    return net.op(op, x, kernel_shape=[2, 2], strides=[3, 3], ceil_mode=1)


TENSORFLOW = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"}
CHANGED = {
    "dft": (17, lambda n, x: n.op("DFT", signal(n, x))),
    "dft on an axis": (17, lambda n, x: n.op("DFT", signal(n, x), np.int64(4), axis=2, onesided=1)),
    "new dft": (20, lambda n, x: n.op("DFT", signal(n, x))),
    "new dft on an axis": (20, lambda n, x: n.op("DFT", signal(n, x), "", np.int64(1))),
    "grid": (16, sampled),
    "bilinear grid": (16, lambda n, x: sampled(n, x, mode="bilinear", padding_mode="border")),
    "bicubic grid": (16, lambda n, x: sampled(n, x, mode="bicubic")),
    "new grid": (20, sampled),
    "cubic grid": (20, lambda n, x: sampled(n, x, mode="cubic")),
    "norm by group": (18, normalized_by_group),
    "variance norm": (9, lambda n, x: n.op("MeanVarianceNormalization", x)),
    "default softmax": (11, lambda n, x: n.op("Softmax", x)),
    "default hardmax": (11, lambda n, x: n.op("Hardmax", x)),
    "log softmax": (7, lambda n, x: n.op("LogSoftmax", x, axis=2)),
    "grow and shrink": (10, lambda n, x: n.op("Resize", x, F32([1, 1, 1.5, 0.7]))),
    "computed resize": (10, lambda n, x: n.op("Resize", x, computed(n, x, [1, 1, 0.7, 1.5]))),
    "computed upsample": (9, lambda n, x: n.op("Upsample", x, computed(n, x, [1, 1, 1.5, 2]))),
    "tensorflow's resize": (11, lambda n, x: n.op("Resize", x, F32([]), F32([1, 1, 1.5, 0.5]), **TENSORFLOW)),
    "regions": (10, lambda n, x: n.op("RoiAlign", x, F32([[1, 1, 4, 5]]), [1], output_height=2, sampling_ratio=2)),
    "top": (9, lambda n, x: n.op("TopK", x, k=2, out=["a", "b"])[0]),
    "given axes": (18, lambda n, x: n.op("ReduceL2", x, [1], noop_with_empty_axes=1)),
    "last maximum": (22, lambda n, x: last_window_in_padding(n, x, "MaxPool")),
    "last average": (22, lambda n, x: last_window_in_padding(n, x, "AveragePool")),
}
NEWEST = {
    "remainder": (28, lambda n, x: n.op("Mod", x, F32([0.3, -0.7] * 3))),
    "gate": (28, lambda n, x: n.op("SwiGLU", x, n.op("Neg", x))),
    "stacked gemm": (29, lambda n, x: n.op("Gemm", x, n.weight(5, 6), n.weight(5), transB=1)),
    "window": (29, lambda n, x: n.op("Mul", x, n.op("HammingWindow", np.int64(6)))),
}
WRITTEN = {"17": {"target": "tensorrt8"}, "19": {}, "21": {"format": "int4"}}
X = normal(2, 16, 6, 6)


def alone(opset, build):
    net = Net(opset)
    return net.model(build(net, net.input(X.shape)))


def by_the_spec(model):
    return ReferenceEvaluator(model).run(None, {"x": X})[0]


def grid_in_opset_20(model):
    """A lone GridSample as opset 20 spells it. An older onnx's evaluator knows its modes only by those names."""
    newer_names = {b"bilinear": b"linear", b"bicubic": b"cubic"}
    respelled = onnx.ModelProto()
    respelled.CopyFrom(model)
    respelled.opset_import[0].version = 20
    (node,) = respelled.graph.node
    for attribute in node.attribute:
        if attribute.name == "mode":
            attribute.s = newer_names.get(attribute.s, attribute.s)
    return respelled


@pytest.mark.parametrize("written", WRITTEN)
@pytest.mark.parametrize("kind", OLD | NEW | CHANGED)
def test_an_op_means_the_same_in_the_opset_that_is_written(kind, written):
    """The reference evaluator gives most old ops their newest meaning, so onnxruntime runs the source."""
    source = alone(*(OLD | NEW | CHANGED)[kind])
    converted = to_proto(prepare(load(source), Settings(**WRITTEN[written])))
    want = run(source, X)[0]
    np.testing.assert_allclose(run(converted, X)[0], want, atol=1e-4)
    is_still_old = (kind, written) in (("norm by group", "19"), ("regions", "17"))
    if is_still_old:
        return
    # An older onnx infers no shape for some of these sources, and its checker wants one.
    if not source.graph.output[0].type.tensor_type.HasField("shape"):
        output = converted.graph.output[0]
        output.CopyFrom(value(output.name, want.shape))
    onnx.checker.check_model(converted, full_check=True)
    if "grid" in kind and written != "21":
        converted = grid_in_opset_20(converted)
    np.testing.assert_allclose(by_the_spec(converted), want, atol=1e-4)


@pytest.mark.parametrize("kind", NEWEST)
def test_ops_that_onnxruntime_lacks_are_lowered_by_the_spec(kind):
    opset, build = NEWEST[kind]
    if opset > onnx.defs.onnx_opset_version():
        pytest.skip("this onnx is older")
    source = alone(opset, build)
    converted = to_proto(prepare(load(source), Settings(target="tensorrt8")))
    onnx.checker.check_model(converted, full_check=True)
    np.testing.assert_allclose(run(converted, X)[0], by_the_spec(source), atol=1e-5)


@pytest.mark.parametrize("data", [None, X], ids=["no data", "data"])
@pytest.mark.parametrize("kind", ["dft", "bilinear grid", "norm by group"])
def test_int4_raises_the_opset_and_adds_no_error_of_its_own(kind, data):
    opset, tail = CHANGED[kind]
    net = Net(opset)
    rows = net.op("Reshape", net.input(X.shape), [-1, 16])
    product = net.op("MatMul", rows, -np.eye(16, dtype=F32))  # exact in INT4
    source = net.model(tail(net, net.op("Reshape", product, X.shape)))
    result = quantize(source, data, format="int4", remainder="fp32", refine="none")
    assert result.model.opset_import[0].version == 21
    assert error_db(source, result, X) > 100


@pytest.mark.parametrize("opset", [11, 13, 19])
def test_a_resize_with_empty_scales_stays_valid_in_a_loop(opset):
    net = Net(opset)
    body = net.body()
    body.input([], "step", np.int64)
    going = body.op("Identity", body.input([], "going", bool))
    empty = body.op("Constant", value=onnx.numpy_helper.from_array(F32([])))
    sizes = body.op("Constant", value=onnx.numpy_helper.from_array(np.array(X.shape)))
    state = body.op("Resize", body.conv(body.input(X.shape, "state"), 16, 16), empty, empty, sizes)
    graph = body.graph(value(going, [], bool), state)
    source = net.model(value(net.op("Loop", 2, True, net.input(X.shape), body=graph), X.shape))
    onnx.checker.check_model(source, full_check=True)
    assert error_db(source, quantize(source, X, **PLAIN), X) > 30


def after_a_layer(opset, tail):
    net = Net(opset)
    return net.model(tail(net, net.conv(net.input([2, 16, 6, 6]), 16, 16)))


def written_opset(model, target):
    result = quantize(model, normal(16, 16, 6, 6), target=target, **PLAIN)
    assert error_db(model, result, 0.8 * normal(2, 16, 6, 6, seed=5)) > 28
    return result.model.opset_import[0].version


@pytest.mark.parametrize("kind", OLD)
def test_old_opsets_are_raised(kind):
    assert written_opset(after_a_layer(*OLD[kind]), "tensorrt") == 19
    assert written_opset(after_a_layer(*OLD[kind]), "tensorrt8") == 13


@pytest.mark.parametrize("kind", NEW)
def test_new_opsets_are_lowered_for_tensorrt8(kind):
    assert written_opset(after_a_layer(*NEW[kind]), "tensorrt8") == 17
    lacks_its_q = NEW[kind][0] == 23 and onnxruntime.__version__.startswith("1.23.")
    assert written_opset(after_a_layer(*NEW[kind]), "tensorrt") == (22 if lacks_its_q else max(NEW[kind][0], 19))


def test_what_cannot_be_lowered_is_named():
    model = after_a_layer(19, lambda n, x: n.op("Pad", x, [0, 0, 1, 1] * 2, mode="wrap", name="ring"))
    with pytest.raises(onnxq.Error, match=r"got opset 19, expected 17 .* Pad node 'ring' sets mode to 'wrap'"):
        quantize(model, normal(2, 16, 6, 6), target="tensorrt8")


def test_a_conversion_that_does_not_load_is_not_blamed_on_the_export(monkeypatch):
    monkeypatch.delitem(RAISINGS, ("GridSample", 20))
    with pytest.raises(onnxq.Error, match="runs, but not the form in opset 21 that onnxq made of it"):
        quantize(after_a_layer(16, CHANGED["bilinear grid"][1]), X, format="int4")


def test_versions_newer_than_the_runtime():
    runnable, newest = after_a_layer(17, lambda n, x: n.op("Relu", x)), onnx.ModelProto()
    newest.CopyFrom(runnable)
    newest.opset_import[0].version, newest.ir_version = onnx.defs.onnx_opset_version(), onnx.IR_VERSION
    result = quantize(newest, normal(16, 16, 6, 6))
    assert "Relu" in ops(result.model)
    assert error_db(runnable, result, np.ones((2, 16, 6, 6), F32)) > 30
