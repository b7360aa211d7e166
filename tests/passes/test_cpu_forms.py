"""For onnxruntime, the file does no work that the outputs do not need."""

from itertools import pairwise

import numpy as np
import pytest

import onnxq
from onnxq.data.batch import Batch
from onnxq.graph.load import load
from onnxq.speed.batches import decoding_steps_among
from tests.helpers import (
    constants,
    error_db,
    float_layers,
    inner_values,
    named,
    ops,
    optimized_ops,
    quantize,
    rows,
    run,
)
from tests.nets import F32, Net, feed_forward, mobile_block, normal, uneven_tokens

CPU = {"target": "onnxruntime", "max_float": 0}
SEEN, UNSEEN = normal(32, 12, 32), normal(8, 12, 32, seed=2)


def post_norm_blocks(token=None, reads_shape=False):
    """Each norm has large offsets, which centring removes, and a skip connection reads it too."""
    net = Net()
    x = net.input(["N", "T", 32])
    for index in range(2):
        x = net.op("LayerNormalization", x, np.ones(32), 9 * net.weight(32, depth=1), out=f"norm{index}")
        inner = net.op("Add", net.dense(x, name=f"dense{index}"), net.weight(32))
        x = net.op("Add", inner, x, out=f"sum{index}")
    outputs = [x if token is None else net.op("Gather", x, token, axis=1)]
    if reads_shape:
        outputs.append(net.op("Cast", net.op("Shape", inner), to=1))
    return net.model(*outputs)


def test_centring_adds_no_node_beside_a_skip_connection():
    source = post_norm_blocks()
    result = quantize(source, SEEN, **CPU)
    assert [rewrite["shifts"] is not None for rewrite in result.table["rewrites"]] == [True, True]
    assert ops(result.model).count("Add") == ops(source).count("Add")
    assert error_db(source, result, UNSEEN) > error_db(source, quantize(source, SEEN, method="mse", **CPU), UNSEEN) + 3
    assert error_db(source, onnxq.strip(result.model), UNSEEN) > 30
    assert rows(quantize(source, scales=result.table)) == rows(result)
    assert min(layer.sqnr_db for layer in onnxq.compare(source, result.model, UNSEEN, layers=True).layers) > 15


@pytest.mark.parametrize("token", [0, -1])
def test_only_the_token_that_is_read_is_computed(token):
    whole = quantize(post_norm_blocks(), SEEN, method="max", **CPU)
    result = quantize(post_norm_blocks(token), SEEN, method="max", **CPU)
    assert inner_values(result.model, UNSEEN, ["sum1"])["sum1"].shape == (8, 1, 32)
    assert rows(result).keys() == rows(whole).keys()
    np.testing.assert_allclose(run(result.model, UNSEEN)[0], run(whole.model, UNSEEN)[0][:, token], atol=1e-4)


def test_a_tensor_whose_shape_is_read_keeps_its_tokens():
    source = post_norm_blocks(0, reads_shape=True)
    first_token, shape = run(quantize(source, SEEN, method="max", **CPU).model, UNSEEN)
    assert shape.tolist() == [8, 12, 32]
    np.testing.assert_allclose(first_token, run(source, UNSEEN)[0], atol=1)


def products():
    net = Net()
    hidden = net.op("Gemm", net.input(["N", 32]), net.weight(64, 32), net.weight(64), transB=1)
    return net.model(net.dense(net.op("Relu", hidden), 64, 32))


@pytest.mark.parametrize("options", [{}, {"asymmetric": True}, {"per_tensor_weights": True}])
def test_unsigned_weights_compute_what_full_range_ones_do_and_cannot_saturate(options, tmp_path):
    source, seen, unseen = products(), normal(32, 32), normal(8, 32, seed=2)
    unsigned = quantize(source, seen, method="max", prefer="accuracy", **options, **CPU)
    signed = quantize(source, seen, method="max", full_range_weights=True, **options, **CPU)
    stored = [values for values in constants(unsigned.model).values() if values.ndim == 2]
    assert [values.dtype for values in stored] == [np.uint8] * 2
    assert min(np.ptp(values) for values in stored) > 200
    np.testing.assert_allclose(run(unsigned.model, unseen, exact=False)[0], run(signed.model, unseen)[0], atol=1e-4)
    assert not {"Gemm", "MatMul"} & set(optimized_ops(unsigned.model, tmp_path))
    assert onnxq.table(unsigned.model)["tensors"][1]["zero_point"] == unsigned.table["tensors"][1]["zero_point"]
    assert {row["dtype"] for row in unsigned.table["tensors"]} == {"uint8", "int32"}
    assert quantize(source, scales=unsigned.table).model.graph == unsigned.model.graph


def test_preferring_accuracy_gives_per_token_scales():
    source, seen, unseen = feed_forward(), uneven_tokens(32), uneven_tokens(8, seed=2)
    fast, accurate = (quantize(source, seen, prefer=prefer, **CPU) for prefer in ("speed", "accuracy"))
    kinds = [{rewrite["kind"] for rewrite in result.table["rewrites"]} for result in (fast, accurate)]
    assert ["per-token" in found for found in kinds] == [False, True]
    assert error_db(source, accurate, unseen) > error_db(source, fast, unseen) + 3


def test_a_frozen_table_keeps_its_preference():
    fast = quantize(products(), normal(32, 32), **CPU)
    again = quantize(products(), normal(32, 32), scales=fast.table, prefer="accuracy")
    assert any("--prefer accuracy" in warning for warning in again.summary.warnings)
    assert max(np.abs(values).max() for values in constants(again.model).values() if values.dtype == np.int8) == 64


def test_a_shift_that_is_added_back_to_its_own_input_stays():
    net = Net()
    biased = net.op("Add", net.dense(net.input(["N", 12, 32])), net.weight(32))
    source = net.model(net.op("Add", biased, net.op("Add", biased, np.full(32, 5.0))))
    assert error_db(source, quantize(source, SEEN, method="max", **CPU), UNSEEN) > 30


def convolutions(*widths):
    """They are 1 x 1, or depthwise between equal widths under 100."""
    net = Net()
    x = net.input(["N", widths[0], 4, 4])
    for index, (inputs, outputs) in enumerate(pairwise(widths)):
        shape = {"group": inputs} if inputs == outputs < 100 else {"kernel": 1}
        x = net.op("Relu", net.conv(x, inputs, outputs, name=f"conv{index}", **shape))
    return net.model(net.op("Tanh", x))


@pytest.mark.parametrize(
    ("widths", "in_float"),
    [
        ((3, 16, 16, 128, 128, 16, 16), ["conv0", "conv1", "conv2"]),
        ((3, 16, 128, 128, 16, 16), []),
        ((128, 128, 16, 16, 128, 128), []),
        ((3, 16, 16, 32), []),
    ],
)
def test_only_the_front_of_a_mobile_cnn_stays_float(widths, in_float):
    assert list(float_layers(onnxq.plan(convolutions(*widths), onnxq.Recipe(target="onnxruntime")))) == in_float


def test_a_hard_swish_of_even_channels_needs_no_mul_by_its_slope(tmp_path, monkeypatch):
    monkeypatch.setattr("onnxq.refine.techniques.textbook_fallback._ALLOWED_LOSS_DB", 3)  # it is already as good
    source = mobile_block("HardSwish", spread=2)
    seen = normal(64, 16, 8, 8)
    refined = quantize(source, seen, **CPU)
    textbook = quantize(source, seen, method="max", **CPU)
    counts = [optimized_ops(result.model, tmp_path).count("QLinearMul") for result in (refined, textbook)]
    assert counts[0] == counts[1] - ops(source).count("HardSwish")
    assert error_db(source, refined, seen) > 24


def test_a_float_gate_leaves_its_mul_in_integers(tmp_path):
    source = mobile_block("HardSwish")
    gate = next(node for node in source.graph.node if node.op_type == "HardSigmoid")
    excite = next(node.name for node in source.graph.node if node.output[0] == gate.input[0])
    model = quantize(source, normal(16, 16, 8, 8), method="max", exclude=excite, **CPU).model
    assert named(model, excite).input[1] in {stored.name for stored in model.graph.initializer}
    assert "Mul" not in optimized_ops(model, tmp_path)


def test_a_decoder_is_timed_by_its_steps_with_a_cache():
    net = Net()
    keys = net.op("Concat", net.input([1, 2, "past", 4], "past_key"), net.input([1, 2, "new", 4]), axis=2)
    lengths = [0, 5, 6, 0, 9]
    batches = [Batch({"past_key": np.zeros((1, 2, length, 4), F32)}, 1, 0, "") for length in lengths]
    timed = decoding_steps_among(batches, load(net.model(keys)))
    assert [batch.feed["past_key"].shape[2] for batch in timed] == [5, 6, 9]
