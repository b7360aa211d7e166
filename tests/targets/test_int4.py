"""INT4 weights in blocks: their levels, the techniques, and the products that they fuse into."""

import itertools

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnxq
from onnxq.numerics.clipping import least_error_scale
from onnxq.numerics.integer_format import Int4Format
from onnxq.numerics.rounding import compensated_levels, error_feedback
from onnxq.numerics.scale import Granularity, OperandSpec, Scale
from onnxq.refine import refinement
from onnxq.refine.steps import LAYER_TECHNIQUES
from tests.helpers import (
    constants,
    error_db,
    float_layers,
    layer_formats,
    ops,
    optimized_ops,
    quantize,
    reference_op,
    rows,
    run,
    sqnr,
)
from tests.nets import F32, Net, attention_block, cnn, mlp, normal, pair

INT4, LEVELS = ml_dtypes.int4, Int4Format("int4", -8, 7, 4)


def by_the_spec(values, steps, axis, block):
    operands, attrs = (F32(steps), np.zeros(np.shape(steps), INT4)), {"axis": axis, "block_size": block}
    return reference_op(
        "DequantizeLinear", reference_op("QuantizeLinear", values, *operands, **attrs), *operands, **attrs
    )


@given(st.integers(0, 99), st.integers(17, 70), st.sampled_from([0, 1]))
def test_the_cast_is_the_reference_evaluators_with_ties_saturation_and_a_short_last_block(seed, depth, axis):
    random, granularity = np.random.default_rng(seed), Granularity(axis, 16)
    shape = (depth, 3) if axis == 0 else (3, depth)
    steps = F32(2.0 ** random.integers(-3, 1, granularity.scale_shape(shape)))
    values = F32(random.integers(-160, 160, shape) / 16)
    got = Scale(steps, LEVELS, "", granularity).round_trip(values)
    np.testing.assert_array_equal(got, by_the_spec(values, steps, axis, 16))


@pytest.mark.parametrize("axis", [0, 1])
def test_the_clipping_search_finds_the_least_weighted_error_of_its_ranges(axis):
    weight, importance = normal(64, 5) ** 3, np.exp(2 * normal(64, seed=2))
    found = least_error_scale(np.moveaxis(weight, 0, axis), OperandSpec(LEVELS, Granularity(axis, 32)), importance)

    def errors(steps):
        return (np.square(by_the_spec(weight, steps, 0, 32) - weight) * importance[:, None]).reshape(2, 32, 5).sum(1)

    blocks = weight.reshape(2, 32, 5)
    covering = np.maximum(blocks.max(1) / 7, -blocks.min(1) / 8)
    least = np.min([errors(covering * shrink) for shrink in np.linspace(1.05, 0.65, 11)], 0)
    np.testing.assert_allclose(errors(np.moveaxis(found.step, axis, 0)), least, rtol=1e-3)


def test_compensation_carries_errors_between_blocks_of_very_different_steps():
    x = normal(500, 8) @ normal(8, 32, seed=2) + 0.1 * normal(500, 32, seed=3)
    steps = np.broadcast_to(np.repeat(F32([1, 0.1]), 16), (1, 20, 32))
    exact = 2 * normal(1, 20, 32, seed=4)
    levels = compensated_levels(exact, *error_feedback(np.cov(x.T)[None], 0, 0), LEVELS, steps)
    nearest, compensated = (sqnr(x @ (exact * steps)[0].T, x @ (one * steps)[0].T) for one in (np.rint(exact), levels))
    assert compensated > nearest + 8


@pytest.mark.parametrize("block", [16, 128])
def test_a_weight_is_rounded_in_blocks_with_no_data(block):
    model, x = mlp(1, width=128), normal(4, 128)
    result, (weight, bias) = quantize(model, format="int4", block_size=block), constants(model).values()
    row, blocks = rows(result, "weight")["w0"], weight.reshape(128, -1, block)
    np.testing.assert_allclose(row["scale"], np.maximum(blocks.max(2) / 7, -blocks.min(2) / 8), rtol=1e-6)
    assert (row["block_size"], rows(result), ops(result.model)) == (block, {}, ["DequantizeLinear", "Gemm"])
    want = x @ by_the_spec(weight, row["scale"], 1, block).T + bias
    np.testing.assert_allclose(run(result.model, x)[0], want, atol=1e-4)


def uneven(count, seed):
    """Correlated channels of very different sizes, which each technique can use."""
    mixed = normal(count, 8, 16, seed=seed) @ normal(16, 128, seed=9) + normal(count, 8, 128, seed=seed + 50)
    return mixed * np.exp(normal(128, seed=8))


def test_each_technique_gains_on_unseen_samples(monkeypatch):
    net = Net()
    model = net.model(net.dense(net.input(["N", 8, 128]), 128, 64))
    results = [quantize(model, uneven(128, 1), format="int4", refine="none")]
    for count in range(3):  # smoothing alone, then with the clipping search, then with compensated rounding too
        monkeypatch.setattr(refinement, "LAYER_TECHNIQUES", LAYER_TECHNIQUES[:count])
        results.append(quantize(model, uneven(128, 1), format="int4"))
    figures = [error_db(model, result, uneven(32, 2)) for result in results]
    assert all(after > before + 0.3 for before, after in itertools.pairwise(figures))
    assert figures[-1] > figures[0] + 6


def odd_sizes():
    net = Net()
    x = net.input(["N", 2, 96])
    for name, inputs, outputs in (("part", 96, 100), ("ragged", 100, 64), ("odd", 64, 33)):
        x = net.dense(x, inputs, outputs, name=name)
    return net.model(x)


def test_an_inner_size_takes_the_largest_block_that_divides_it_or_stays_float():
    result = quantize(odd_sizes(), format="int4")
    assert [row["block_size"] for row in result.table["tensors"]] == [32]
    assert float_layers(result)["ragged"] == "K is no multiple of 16, the smallest block"
    assert "N is odd" in float_layers(result)["odd"]
    assert set(float_layers(quantize(odd_sizes(), format="int4", target="onnxruntime"))) == {"ragged"}
    assert layer_formats(quantize(cnn(), format="int4")) == {
        "stem": None,
        "first": None,
        "second": None,
        "head": "int4",
    }


def shared_and_transposed():
    net = Net()
    weight, x = net.const(net.weight(128, 128), "shared"), net.input(["N", 128])
    x = net.op("MatMul", net.op("Tanh", net.op("MatMul", x, weight, name="once")), weight, name="again")
    return net.model(net.op("Gemm", x, net.weight(64, 128, depth=128), net.weight(64), name="head", transB=1))


@pytest.mark.parametrize("asymmetric", [False, True])
def test_onnxruntime_fuses_every_product_into_matmulnbits(tmp_path, asymmetric):
    model, x = shared_and_transposed(), normal(16, 128, seed=2)
    result = quantize(model, format="int4", target="onnxruntime", asymmetric=asymmetric)
    assert sorted(optimized_ops(result.model, tmp_path)) == ["MatMulNBits"] * 3 + ["Tanh"]
    assert sqnr(run(result.model, x)[0], run(result.model, x, exact=False)[0]) > 35
    assert (error_db(model, result, x) > 13, onnxq.check(result.model).findings) == (True, [])
    assert np.any(rows(result, "weight")["shared"]["zero_point"]) == asymmetric


def test_tensorrt_plans_int4_products():
    pytest.importorskip("tensorrt_rtx")
    result = onnxq.check(quantize(mlp(2, batch=8, width=128), normal(16, 128), format="int4").model, build=True)
    assert (result.kernels.layers, result.findings) == ({"fc0": "int4", "fc1": "int4"}, [])


@pytest.mark.parametrize("block_size", [16, 128])
def test_a_table_warns_of_drift_only_where_the_weights_have_changed(block_size):
    model = mlp(1, width=128)
    table = quantize(model, normal(64, 128), format="int4", block_size=block_size).table
    assert "drifted" not in str(onnxq.quantize(model, scales=table))
    weight = model.graph.initializer[0]
    weight.CopyFrom(onnx.numpy_helper.from_array(2 * onnx.numpy_helper.to_array(weight), weight.name))
    assert "1 weight(s) have drifted" in str(onnxq.quantize(model, scales=table))


def transposed_product():
    net = Net()
    x = net.op("Transpose", net.op("Tanh", net.input(["N", 128, 32])), perm=[0, 2, 1])
    return net.model(net.dense(x, 128, 128, name="project"))


@pytest.mark.parametrize("remainder", ["fp16", "fp32"])
@pytest.mark.parametrize(
    ("model", "shape"), [(attention_block(head=64, tokens=32), (32, 128)), (transposed_product(), (128, 32))]
)
def test_a_product_after_a_transpose_still_runs_in_int4(model, shape, remainder):
    pytest.importorskip("tensorrt_rtx")
    result, x = quantize(model, normal(4, *shape), format="int4", refine="none", remainder=remainder), normal(2, *shape)
    assert onnxq.check(result.model, build=True).kernels.layers["project"] == "int4"
    plain = quantize(model, x, format="int4", refine="none", target="onnxruntime")
    assert sqnr(run(plain.model, x)[0], run(result.model, x)[0]) > 30


def test_check_refuses_a_short_last_block_and_a_quantized_input():
    def findings(depth, quantizes_input, target="tensorrt", axis=0):
        net = Net(21)
        x, steps = net.input(["N", depth]), np.ones(Granularity(axis, 64).scale_shape((depth, 64)))
        weight = net.op("DequantizeLinear", np.ones((depth, 64), INT4), steps, axis=axis, block_size=64)
        y = net.op("MatMul", pair(net, x) if quantizes_input else x, weight)
        return {(x.severity, x.rule) for x in onnxq.check(net.model(y), target).findings}

    assert findings(128, False) == findings(96, False, "onnxruntime") == set()
    assert findings(96, False) == {("error", "block")}
    assert findings(128, True) == {("error", "mixture")}
    assert findings(128, False, "onnxruntime", axis=1) == {("warning", "block")}


@pytest.mark.parametrize(("name", "bytes_per_weight"), [("int4", 0.5), ("fp8", 1)])
def test_packed_levels_go_into_a_sidecar(tmp_path, name, bytes_per_weight):
    onnx.save(mlp(1, width=256), tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    result, x = quantize(tmp_path / "m.onnx", normal(8, 256), format=name, refine="none"), normal(4, 256, seed=2)
    saved = result.save(tmp_path / "q.onnx").model
    assert 1 <= (tmp_path / "q.onnx.data").stat().st_size / (bytes_per_weight * 256**2) < 1.2
    np.testing.assert_array_equal(run(saved, x)[0], run(result.model, x)[0])
    assert onnxq.compare(tmp_path / "m.onnx", saved, x).sqnr_db == pytest.approx(
        error_db(tmp_path / "m.onnx", saved, x), abs=0.2
    )
