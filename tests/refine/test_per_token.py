"""Per-token scales and rotations: exact in float, used only where they pay, and understood by every command."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator
from scipy.linalg import block_diag, hadamard

import onnxq
from onnxq.graph.load import load
from onnxq.graph.to_proto import to_proto
from onnxq.options.settings import Settings
from onnxq.passes.prepare import prepare
from onnxq.passes.strip import strip_quantizers
from onnxq.refine.rewrites.applying import apply_rewrites
from onnxq.storage.table import Rewrite
from tests.helpers import constants, error_db, float_layers, inner_values, named, ops, quantize, rows, run, sqnr
from tests.nets import F32, TOKENS, WIDTH, Net, feed_forward, normal, spiky_tokens, uneven_tokens


def consumers(result, kind):
    return {name for one in result.table["rewrites"] if one["kind"] == kind for name in one["consumers"]}


@pytest.fixture(scope="module")
def per_token():
    return quantize(feed_forward(), uneven_tokens(128))


@pytest.fixture(scope="module")
def rotated():
    return quantize(feed_forward(), spiky_tokens(128), refine="best")


@pytest.fixture(params=["per_token", "rotated"])
def case(request):
    return request.getfixturevalue(request.param), spiky_tokens if request.param == "rotated" else uneven_tokens


def test_per_token_scales_beat_static_ones(per_token):
    model, unseen = feed_forward(), uneven_tokens(64, seed=2)
    static = quantize(model, uneven_tokens(128), static_scales=True)
    assert consumers(per_token, "per-token") == {"up", "down"}
    assert error_db(model, per_token, unseen) > error_db(model, static, unseen) + 12
    assert "ReduceMax" not in ops(static.model)
    assert (static.table["version"], per_token.table["version"]) == (1, 2)
    assert "Per-token scales: 2 layer(s)" in str(per_token.summary)


def test_every_row_uses_the_whole_range_also_after_a_relu(per_token):
    quantizers = [node.output[0] for node in per_token.model.graph.node if node.op_type == "QuantizeLinear"]
    signed, positive = inner_values(per_token.model, uneven_tokens(8, seed=3), quantizers).values()
    assert np.abs(signed.astype(int)).max(-1).min() >= 126
    assert (positive.max(-1).astype(int) - positive.min(-1)).min() > 200
    assert {row["method"] for row in rows(per_token).values()} == {"per-token"}


def test_only_the_layer_whose_error_reaches_the_output_gets_them():
    net = Net()
    heard, muted = (net.dense(net.input(["N", TOKENS, WIDTH], x), WIDTH, WIDTH, name=f"reads {x}") for x in "ab")
    model = net.model(net.op("Add", heard, net.op("Mul", net.op("Tanh", muted), 1e-3)))
    result = quantize(model, {"a": uneven_tokens(64), "b": uneven_tokens(64, seed=5)})
    assert consumers(result, "per-token") == {"reads a"}


def test_rows_that_are_all_alike_get_none():
    net = Net()
    model = net.model(net.dense(net.input(["N", TOKENS, WIDTH]), WIDTH, WIDTH))
    assert not consumers(quantize(model, np.random.default_rng(0).uniform(-1, 1, (64, TOKENS, WIDTH))), "per-token")


@pytest.mark.parametrize("gain", [0, 1e-7, 1e-3, 200])
def test_true_fp16_arithmetic_is_safe_on_any_row(gain):
    """ONNX's reference evaluator rounds every FP16 tensor, where onnxruntime's CPU provider computes in FP32."""
    net = Net()
    x = net.op("Relu", net.dense(net.input(["N", TOKENS, WIDTH]), WIDTH, WIDTH))
    model = net.model(net.dense(x, WIDTH, WIDTH))
    result, unseen = quantize(model, uneven_tokens(64)), uneven_tokens(2, seed=2)
    types = {
        x.name: x.type.tensor_type.elem_type for x in onnx.shape_inference.infer_shapes(result.model).graph.value_info
    }
    assert [types[x.output[0]] for x in result.model.graph.node if x.op_type == "Div"] == [onnx.TensorProto.FLOAT16] * 2
    unseen[0] = gain * normal(TOKENS, WIDTH)
    (want,), (got,) = run(model, unseen), ReferenceEvaluator(result.model).run(None, {"x": unseen})
    assert sqnr(want[1], got[1]) > 33
    assert np.abs(got[0] - want[0]).max() < max(0.2 * gain, 0.02)


def test_rotations_come_only_with_best_and_are_accounted_for(rotated):
    model, unseen = feed_forward(), spiky_tokens(64, seed=2)
    full = quantize(model, spiky_tokens(128))
    assert not consumers(full, "rotation")
    assert "up" in consumers(rotated, "rotation")
    assert error_db(model, rotated, unseen) > error_db(model, full, unseen) + 2
    widths = [{"up": WIDTH, "down": 128}[name] for name in consumers(rotated, "rotation")]
    assert rotated.summary.rewrites["rotation_multiply_adds"] == TOKENS * sum(widths) * 64
    assert f"Rotations: {len(widths)}, which add {100 * sum(widths) * 64 / (2 * WIDTH * 128):.1f}%" in str(
        rotated.summary
    )
    assert [layer.name for layer in rotated.summary.layers] == ["up", "down"]
    assert (rotated.summary.comparison.int8_layers, rotated.summary.comparison.weighted_layers) == (2, 2)


@pytest.mark.parametrize("target", ["tensorrt8", "onnxruntime"])
def test_other_targets_get_rotations_and_no_per_token_scales(target):
    net, data = Net(), normal(192, TOKENS, WIDTH) / 60
    np.put_along_axis(data, data.argmin(-1)[..., None], np.sign(data[..., :1]), -1)
    model = net.model(net.op("Tanh", net.op("Mul", net.dense(net.input(["N", TOKENS, WIDTH]), WIDTH, WIDTH), 0.1)))
    full, best = (quantize(model, data[:128], target=target, refine=one) for one in ("full", "best"))
    assert not consumers(full, "per-token") | consumers(best, "per-token")
    assert consumers(best, "rotation")
    assert error_db(model, best, data[128:]) > error_db(model, full, data[128:]) + 0.5


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.sampled_from(["MatMul", "Gemm", "Gemm of a transposed weight"]),
    st.sampled_from([None, 16, 64]),
    st.sampled_from([None, 0, 80, 112]),
    st.sampled_from(["tensorrt", "tensorrt8"]),
    st.booleans(),
)
def test_rewrites_are_exact_in_float_and_strip_undoes_them(op, block, offset, target, knows_rank):
    net = Net()
    x, weight = net.input(["N", 128] if knows_rank else None), net.weight(128, 32)
    if op == "MatMul":
        y = net.op("Add", net.op("MatMul", x, weight, name="layer"), net.weight(32))
    else:
        stored = weight if op == "Gemm" else weight.T.copy()
        y = net.op("Gemm", x, stored, net.weight(32), name="layer", alpha=0.5, beta=3.0, transB=int(op != "Gemm"))
    model, data = net.model(y), normal(9, 128) * F32([0, 1e-9, 1, 1, 1, 1, 1, 1, 30])[:, None]
    rewrites = [Rewrite("rotation", "x", -1, False, ["layer"], None, None, block=block)] if block else []
    rewrites += [] if offset is None else [Rewrite("per-token", "x", -1, False, ["layer"], None, None, offset=offset)]
    rewritten, _ = apply_rewrites(prepare(load(model), Settings(target=target)), rewrites)
    proto = to_proto(rewritten)
    assert error_db(model, proto, data) > 100
    read = inner_values(proto, data, [named(proto, "layer").input[0]]).popitem()[1]
    want = data @ block_diag(*[hadamard(block) / block**0.5] * (128 // block)) if block else data
    if offset is None:
        np.testing.assert_allclose(read, want, atol=1e-4)
    else:
        np.testing.assert_allclose(np.abs(read[2:]).max(1), 127 / (127 + offset), atol=4e-3)
    stripped = to_proto(strip_quantizers(rewritten))
    assert error_db(model, stripped, data) > 100
    assert set(ops(stripped)) <= {"MatMul", "Gemm", "Add"}


def test_the_table_applies_again_with_no_data(case, tmp_path):
    (result, draw), model = case, feed_forward()
    result.save(tmp_path / "first.onnx")
    again = quantize(model, scales=tmp_path / "first.scales.json")
    assert again.table["rewrites"] == result.table["rewrites"]
    assert again.table["tensors"] == result.table["tensors"]
    assert error_db(model, again, draw(64, seed=2)) > error_db(model, result, draw(64, seed=2)) - 2
    with pytest.raises(onnxq.Error, match=r"got --static-scales, and .* has per-token scales"):
        quantize(model, scales=result.table, static_scales=True)


def test_strip_leaves_a_plain_model_that_is_no_worse(case):
    (result, draw), model = case, feed_forward()
    stripped = onnxq.strip(result.model)
    assert not {"Div", "ReduceMax", "Reshape"} & set(ops(stripped))
    assert ops(stripped).count("MatMul") == 2
    assert error_db(model, stripped, draw(64, seed=2)) > error_db(model, result, draw(64, seed=2))


def test_quantizing_the_result_again_changes_nothing(case):
    result, draw = case
    assert quantize(result.model, draw(16)).model == result.model


def test_other_tools_tables_are_refused_and_csv_is_written(per_token, tmp_path):
    for source in (per_token.table, per_token.model):
        with pytest.raises(onnxq.Error, match="refinement rewrote"):
            onnxq.table(source, tmp_path / "t.cache", "tensorrt-cache")
    onnxq.table(per_token.table, tmp_path / "t.csv", "csv")
    assert (tmp_path / "t.csv").read_text().count("per-token") == 2


def test_compare_measures_each_layer_at_its_true_size(case):
    result, draw = case
    layers = onnxq.compare(feed_forward(), result.model, draw(16, seed=2), layers=True).layers
    assert [layer.name for layer in layers] == ["up", "down"]
    assert min(layer.sqnr_db for layer in layers) > 30


def test_sensitivity_adds_up_to_the_whole(case):
    result, draw = case
    ranking = onnxq.sensitivity(feed_forward(), draw(128), onnxq.Recipe(refine=result.table["recipe"]["refine"]))
    summed = -10 * np.log10(sum(10 ** (-layer.sqnr_db / 10) for layer in ranking.layers))
    assert summed == pytest.approx(result.summary.comparison.sqnr_db, abs=1)


def test_a_layer_that_goes_back_to_float_loses_its_added_nodes(case):
    result, draw = case
    reverted = {"nodes": "up", "quantize": False, "after_calibration": True}
    partly = quantize(feed_forward(), draw(128), refine=result.table["recipe"]["refine"], overrides=[reverted])
    assert float_layers(partly).keys() == {"up"}
    assert consumers(partly, "per-token") == {"down"}
    assert ops(partly.model).count("ReduceMax") == 1
    assert error_db(feed_forward(), partly, draw(64, seed=2)) > error_db(feed_forward(), result, draw(64, seed=2)) + 1


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("rotation", {"block": 48}, "got the block 48"),
        ("rotation", {"block": None}, "got the block None"),
        ("per-token", {"offset": 127}, "got the offset 127"),
        ("per-token", {"factors": [1.0]}, "no factors"),
        ("per-token", {"consumers": ["norm"]}, "does not fit"),
    ],
)
def test_a_damaged_entry_is_refused(rotated, kind, change, message):
    table = json.loads(json.dumps(rotated.table))
    next(one for one in table["rewrites"] if one["kind"] == kind).update(change)
    with pytest.raises(onnxq.Error, match=message):
        quantize(feed_forward(), scales=table)


def test_a_table_of_version_2_still_applies():
    fixture = Path(__file__).parents[1] / "fixtures" / "v2.scales.json"
    result = quantize(feed_forward(), scales=fixture)
    assert result.table["rewrites"] == json.loads(fixture.read_text())["rewrites"]
    assert error_db(feed_forward(), result, spiky_tokens(64, seed=2)) > 33


def test_tensorrt_builds_them(case):
    pytest.importorskip("tensorrt_rtx")
    assert onnxq.check(case[0].model, build=True).passed


def test_an_offset_puts_zero_exactly_on_a_level(per_token):
    """Most inputs after an activation are zero. Were it between two levels, all of them would err the same way."""
    stored, model = constants(per_token.model), per_token.model
    (shift,) = (node for node in model.graph.node if node.op_type == "Add" and node.output[0].endswith("_offset"))
    (quantizer,) = (node for node in model.graph.node if shift.output[0] in node.input)
    assert stored[shift.input[1]].dtype == np.float16
    assert float(stored[shift.input[1]]) / float(stored[quantizer.input[1]]) in (-48, -80, -112)
