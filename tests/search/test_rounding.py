"""FP16 where its rounding matters: what stays FP32, and what is said, against ONNX's reference evaluator."""

import numpy as np
import onnx
import pytest

import onnxq
from onnxq.data.samples import spread
from tests.helpers import constants, ops, quantize, run, run_rounding, sqnr, true_db
from tests.nets import F32, Net, mlp, normal, value

DATA, UNSEEN = normal(128, 32), normal(400, 32, seed=2)


def in_units(before=(0, 1), after=(0, 1)):
    """Its input and its output each have an offset and a spread."""
    net = Net()
    x = net.op("Mul", net.op("Sub", net.input(["N", 32]), F32(before[0])), F32(1 / before[1]))
    x = net.dense(net.op("Tanh", net.dense(x, name="first")), name="last")
    return net.model(net.op("Add", net.op("Mul", x, F32(after[1])), F32(after[0])))


@pytest.mark.parametrize("layer_format", ["int8", "fp16", "fp8", "int4"])
@pytest.mark.parametrize(("before", "after"), [((48, 0.02), (0, 1)), ((2000, 10), (0, 1)), ((0, 1), (48, 0.02))])
def test_offsets_cost_no_more_than_with_an_fp32_remainder(before, after, layer_format):
    model = in_units(before, after)
    data, unseen = (F32(before[0] + before[1] * values) for values in (DATA, UNSEEN))
    options = {"format": layer_format} | ({"block_size": 32} if layer_format == "int4" else {})
    result = quantize(model, data, **options)
    wanted = (
        40 if layer_format == "fp16" else true_db(model, quantize(model, data, remainder="fp32", **options), unseen)
    )
    assert true_db(model, result, unseen) > wanted - 1
    assert result.summary.comparison.sqnr_db == pytest.approx(true_db(model, result, unseen), abs=2)
    assert np.float16 in {values.dtype.type for values in constants(result.model).values()}


def test_an_ordinary_model_is_wholly_fp16():
    result = quantize(mlp(), DATA)
    assert (result.summary.too_coarse_for_fp16, ops(result.model).count("Cast")) == ([], 2)


def test_compare_rounds_any_tools_file():
    net = Net()
    x = net.op("Cast", net.input(["N", 32]), to=onnx.TensorProto.FLOAT16)
    x = net.op("Mul", net.op("Sub", x, np.float16(48)), np.float16(50))
    narrow = net.model(net.op("Cast", x, to=onnx.TensorProto.FLOAT, out="y"))
    net = Net()
    wide = net.model(net.op("Mul", net.op("Sub", net.input(["N", 32]), 48.0), 50.0, out="y"))
    data = 48 + F32(0.02) * DATA
    result = onnxq.compare(wide, narrow, data)
    assert (result.sqnr_db, result.verdict) == (pytest.approx(true_db(wide, narrow, data), abs=0.01), "bad")


@pytest.mark.parametrize("layer_format", ["int8", "fp16"])
def test_angles_hold_far_past_the_positions_that_calibrated(layer_format):
    net = Net()
    x, positions = net.input(["N", "T", 32]), net.input(["N", "T"], "positions", np.int64)
    column = net.op("Cast", net.op("Unsqueeze", positions, [2]), to=onnx.TensorProto.FLOAT)
    angles = net.op("MatMul", column, 1e4 ** -np.linspace(0, 1, 16)[None])
    angles = net.op("Concat", angles, angles, axis=2)
    turned = [net.op("Mul", net.dense(x), net.op(op, angles)) for op in ("Cos", "Sin")]
    model = net.model(net.dense(net.op("Add", *turned)))
    near = np.tile(np.arange(16), (32, 1))
    result = quantize(model, {"x": normal(32, 16, 32), "positions": near}, format=layer_format)
    assert true_db(model, result, {"x": normal(32, 16, 32, seed=2), "positions": near + 4000}) > 33


def test_a_wide_sampling_grid():
    net, width = Net(), 3840
    image, features = net.input(["N", 1, 2, width], "image"), net.input(["N", 1, 32], "x")
    flow = net.op("Reshape", net.op("Mul", net.dense(features), 1 / width), [0, 1, 16, 2])
    grid = np.stack([np.linspace(0.6, 0.99, 16), np.zeros(16)], -1)[None, None]
    model = net.model(net.op("GridSample", image, net.op("Add", flow, grid)))
    data, unseen = ({"image": normal(32, 1, 2, width, seed=seed), "x": normal(32, 1, 32, seed=seed)} for seed in (1, 2))
    result = quantize(model, data)
    assert true_db(model, result, unseen) > 33


@pytest.mark.parametrize("options", [{}, {"format": "fp16"}, {"set_aside": True, "method": "max"}])
def test_the_one_large_sample_is_seen_though_it_is_set_aside(options):
    net = Net()
    x = net.input(["N", 32])
    model = net.model(net.op("Add", net.dense(x), net.op("Mul", net.op("Mul", x, x), 0.01)))
    data = DATA.copy()
    data[spread(128, 16)[3]] *= 300
    got = run_rounding(quantize(model, data, **options), data)[0]
    assert np.isfinite(got).all()
    assert sqnr(run(model, data)[0], got) > 10  # INT8 clips it


def test_rounding_is_measured_on_samples_that_do_not_judge_too():
    """One sample in 128 lies on a steep edge, where an error of a thousandth shows."""
    net = Net()
    x, level = net.input(["N", 32]), net.input(["N", 32], "level")
    edge = net.op("Mul", net.op("Tanh", net.op("Mul", net.op("Sub", level, 48.0), 50.0)), 10.0)
    model = net.model(value(net.op("Add", net.dense(x), edge), ["N", 32]))
    levels = np.full((128, 32), 40, F32)
    levels[min(set(range(128)) - set(spread(128, 16)))] = 48 + 0.02 * DATA[0]
    result = quantize(model, {"x": DATA, "level": levels})
    assert true_db(model, result, {"x": UNSEEN, "level": 48 + F32(0.02) * UNSEEN}) > 40
