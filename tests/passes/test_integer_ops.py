"""For onnxruntime, hard-swish, SiLU and squeeze-and-excite run on integers, with no pair or layout change between."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnxq
from tests.helpers import constants, error_db, inner_values, ops, optimized_ops, quantize, rows, run, sqnr
from tests.nets import F32, Net, mobile_block, normal

SEEN, UNSEEN = normal(64, 16, 8, 8), normal(16, 16, 8, 8, seed=2)
CPU = {"target": "onnxruntime"}


@pytest.mark.parametrize("method", ["max", "auto"])
@pytest.mark.parametrize("activation", ["HardSwish", "HardSigmoid", "Sigmoid", "Clip"])
def test_a_mobile_block_has_no_stranded_pair(activation, method, tmp_path):
    source = mobile_block(activation, spread=3)
    model = quantize(source, SEEN, method=method, max_float=0, **CPU).model
    fused = optimized_ops(model, tmp_path)
    counts = [fused.count(op) for op in ("QuantizeLinear", "DequantizeLinear", "Transpose", "QLinearConv")]
    assert counts == [1, 1, 2, 5]
    assert error_db(source, model, UNSEEN) > 24
    assert sqnr(run(source, UNSEEN)[0], run(model, UNSEEN, exact=False)[0]) > 24


@settings(max_examples=12)
@given(st.sampled_from(["HardSwish", "HardSigmoid"]), st.sampled_from([0.1, 0.2, 1.0]), st.floats(0.2, 0.8))
def test_a_gate_gives_what_the_op_gives_for_the_same_levels(op, slope, intercept):
    net, line = Net(), {"alpha": slope, "beta": intercept} if op == "HardSigmoid" else {}
    x = net.op(op, net.conv(net.input(["N", 16, 8, 8]), 16, 16, out="before"), out="after", **line)
    model = quantize(net.model(net.op("Tanh", net.conv(x, 16, 16))), SEEN, method="max", **CPU).model
    before, after = inner_values(model, UNSEEN, ["before_dequantized", "after"]).values()
    gate = np.clip(before / 6 + 0.5 if op == "HardSwish" else slope * before + intercept, 0, 1)
    factor = before if op == "HardSwish" else 1
    assert op not in ops(model)
    assert (np.abs(after - factor * gate) <= np.abs(factor) / 500 + 1e-6).all()


@pytest.fixture(scope="module", params=["HardSwish", "HardSigmoid"])
def equalized(request):
    source = mobile_block(request.param, spread=100)
    return source, quantize(source, SEEN, max_float=0, **CPU)


def test_channels_are_equalized_through_a_hard_swish(equalized):
    source, result = equalized
    assert "gated-equalization" in {one["kind"] for one in result.table["rewrites"]}
    assert result.table["version"] == 2
    assert error_db(source, result, UNSEEN) > error_db(source, quantize(source, SEEN, method="mse", **CPU), UNSEEN) + 8


def test_the_table_strip_and_compare_know_the_integer_forms(equalized):
    source, result = equalized
    again = quantize(source, scales=result.table)
    assert rows(again) == rows(result)
    assert error_db(source, again, UNSEEN) > 22
    assert error_db(source, onnxq.strip(result.model), UNSEEN) > error_db(source, result, UNSEEN)
    assert min(layer.sqnr_db for layer in onnxq.compare(source, result.model, UNSEEN, layers=True).layers) > 15


def test_a_table_read_from_the_model_gives_the_same_outputs():
    model = quantize(mobile_block(), SEEN, method="max", **CPU).model
    assert error_db(model, quantize(mobile_block(), scales=onnxq.table(model)), UNSEEN) > 100


def test_statistics_that_lack_the_tensors_between_kernels_still_serve():
    source = mobile_block()
    saved, gates = onnxq.calibrate(source, SEEN), {x.output[0] for x in source.graph.node if x.op_type == "HardSigmoid"}
    fewer = {name: one for name, one in saved.statistics.histograms.items() if name not in gates}
    assert len(fewer) < len(saved.statistics.histograms)
    result = quantize(source, stats=replace(saved, statistics=replace(saved.statistics, histograms=fewer)), **CPU)
    assert all(layer.int8 for layer in result.summary.layers)
    assert error_db(source, result, UNSEEN) > 24


def test_an_excluded_gate_is_left_as_it_is():
    assert (
        ops(quantize(mobile_block(), SEEN, method="max", exclude_op="HardSwish", **CPU).model).count("HardSwish") == 2
    )


@pytest.mark.parametrize(("full_range", "largest"), [(False, 64), (True, 127)])
def test_full_range_weights(full_range, largest):
    result = quantize(mobile_block(), SEEN, method="max", full_range_weights=full_range, **CPU)
    levels = [x for x in constants(result.model).values() if x.dtype == np.int8 and x.ndim == 4]
    assert {np.abs(x.astype(F32)).max() for x in levels} == {largest}
