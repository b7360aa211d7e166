"""FP16 overflow, against onnx's reference evaluator, which really computes in FP16."""

import math

import numpy as np
import onnx.reference
import pytest
from onnx import TensorProto, numpy_helper

from onnxq.data.batch import Batch
from onnxq.graph.load import load
from onnxq.passes.overflow import overflowing_tensors
from onnxq.runtime.ort_backends import Runtime
from tests.helpers import quantize, run
from tests.nets import F32, Net, mlp, normal, value

F16 = np.float16
HALF, FULL = TensorProto.FLOAT16, TensorProto.FLOAT
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def half_model(net, output):
    return net.model(value(output, None, F16))


def found(model, *feeds):
    feeds = (feed if isinstance(feed, dict) else {"x": feed} for feed in feeds)
    batches = (Batch(feed, 1, index, "data") for index, feed in enumerate(feeds))
    return overflowing_tensors(load(model), batches, Runtime())


def infinite(model, feed):
    """The FP16 tensors that hold an infinity in true FP16, in order."""
    feed = feed if isinstance(feed, dict) else {"x": feed}
    values = onnx.reference.ReferenceEvaluator(model).run(None, feed, intermediate=True)
    names = (name for node in model.graph.node for name in node.output)
    return [name for name in names if values[name].dtype == F16 and np.isinf(values[name]).any()]


def test_data_beyond_calibration_overflows_a_square():
    net = Net()
    x = net.input(["N", 32])
    source = net.model(net.op("Add", net.dense(x), net.op("Mul", net.op("Mul", x, x, out="square"), 0.01)))
    data = np.random.default_rng(0).uniform(-125, 125, (32, 32)).astype(F32)
    model, large = quantize(source, data, method="max").model, 2.1 * data
    assert found(model, data) == {}
    assert infinite(model, data) == []
    assert np.isfinite(run(model, large)[0]).all()
    assert infinite(model, large)[0] == "square"
    assert found(model, data, large, data) == {"square": pytest.approx(np.square(large).max(), 1e-3)}


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("added", [15, 16])
def test_the_limit_is_where_fp16_rounds_to_infinity(sign, added):
    net = Net()
    x = net.op("Mul", net.input([1], dtype=F16), F16(32))
    model = half_model(net, net.op("Transpose", net.op("Add", x, F16(sign * added), out="sum"), out="y"))
    feed = np.array([sign * 2047], F16)
    assert list(found(model, feed)) == infinite(model, feed) == (["sum", "y"] if added == 16 else [])


def test_beyond_fp32_the_magnitude_is_infinite():
    net = Net()
    model = half_model(net, net.op("Exp", net.input([2], dtype=F16), out="y"))
    assert found(model, F16([0, 12])) == {"y": pytest.approx(math.exp(12))}
    assert found(model, F16([0, 100])) == {"y": math.inf}


def test_casts_and_inputs():
    net = Net()
    model = net.model(net.op("Cast", net.op("Cast", net.input(["N"]), to=HALF, out="narrow"), to=FULL))
    assert found(model, F32([]), F32([1, 1e5])) == {"narrow": 1e5}
    net = Net()
    assert found(half_model(net, net.op("Tanh", net.input([1], dtype=F16))), F32([-1e5])) == {"x": 1e5}


def test_a_model_without_fp16_reads_no_batch():
    assert overflowing_tensors(load(mlp()), map(pytest.fail, ["a batch was read"]), Runtime()) == {}


def filled(net, padded):
    lowest = numpy_helper.from_array(F16([-65504]))
    return net.op("Trilu", net.op("ConstantOfShape", [4, 4], value=lowest), 1)


def from_branches(net, padded):
    first, second = (body.graph(value(filled(body, padded), None, F16)) for body in (net.body(), net.body()))
    return net.op("If", True, then_branch=first, else_branch=second)


MASKS = {
    "infinity": lambda n, padded: n.op("Where", padded, F16(-np.inf), F16(0)),
    "lowest": lambda n, padded: n.op("Mul", n.op("Cast", padded, to=HALF), F16(-65504)),
    "cast": lambda n, padded: n.op("Cast", n.op("Where", padded, -3.4e38, 0.0), to=HALF),
    "logarithm": lambda n, padded: n.op("Log", n.op("Cast", n.op("Not", padded), to=HALF)),
    "two": lambda n, padded: n.op("Add", filled(n, padded), n.op("Where", padded, F16(-65504), F16(0))),
    "branches": from_branches,
    "input": lambda n, padded: n.input([4], "mask", F16),
}


@pytest.mark.parametrize("kind", MASKS)
def test_a_mask_is_no_overflow_but_its_scores_can_be(kind):
    net, padded = Net(), np.arange(4) > 1
    x = net.input([4, 4], dtype=F16)
    scores = net.op("MatMul", x, net.op("Transpose", x), out="scores")
    masked = net.op("Add", scores, MASKS[kind](net, net.input([4], "padded", bool)), out="masked")
    model = half_model(net, net.op("Softmax", masked))
    feed = {"x": F16(10 * normal(4, 4)), "padded": padded, "mask": F16(-65504 * padded)}
    feed = {one.name: feed[one.name] for one in model.graph.input}
    assert "masked" in infinite(model, feed)
    assert found(model, feed) == {}
    assert next(iter(found(model, feed | {"x": 30 * feed["x"]}))) == "scores"


def test_a_mask_that_is_multiplied_by_zero_is_an_overflow():
    net = Net()
    mask = net.op("Mul", net.input([2], dtype=F16), net.op("Cast", F32(-1e9), to=HALF, out="huge"))
    model, feed = half_model(net, net.op("Softmax", mask)), F16([0, 1])
    assert np.isnan(onnx.reference.ReferenceEvaluator(model).run(None, {"x": feed})[0]).all()
    assert found(model, feed) == {"huge": 1e9}


@pytest.mark.parametrize("start", [2, -2])
def test_inside_a_branch_of_a_loop(start):
    net = Net()
    body = net.body()
    step, going, state = body.input([], "step", np.int64), body.input([], "going", bool), body.input([1], "state", F16)
    branches = {}
    for name, factor in (("then_branch", 100), ("else_branch", 1e-3)):
        branch = body.body()
        branches[name] = branch.graph(value(branch.op("Mul", state, F16(factor), out=name), [1], F16))
    state = body.op("If", body.op("Less", step, 3), **branches)
    graph = body.graph(value(body.op("Identity", going), [], bool), value(state, [1], F16))
    model = net.model(value(net.op("Loop", 4, True, net.input([1], dtype=F16), body=graph), [1], F16))
    assert found(model, F16([start / 100])) == {}
    assert found(model, F16([start]))["then_branch"] == 2e6
    assert not {"else_branch", model.graph.output[0].name} & found(model, F16([start])).keys()


def test_after_a_custom_op_of_unknown_type():
    net = Net()
    x = net.input([1, 4], dtype=F16)
    square = net.op("Mul", x, x, out="square")
    y = net.op("Add", net.op("Gelu", square, domain="com.microsoft"), F16(1))
    model = net.model(value(y, [1, 4], F16), domains=["com.microsoft"])
    assert found(model, F16([[1, 2, 3, 4]])) == {}
    assert next(iter(found(model, F16([[1, 2, 3, 300]])))) == "square"
