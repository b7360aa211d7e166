"""Plain FP16: the guarded conversion, and figures that count FP16's own rounding."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import onnxq
from tests.helpers import constants, error_db, float_layers, layer_formats, ops, quantize, run, spread_db, sqnr
from tests.nets import Net, mlp, normal, sentences, transformer


def in_true_half(model, feed):
    """The reference evaluator computes in each tensor's own type."""
    return ReferenceEvaluator(model).run(None, feed if isinstance(feed, dict) else {"x": feed})[0]


def test_a_transformer_is_converted_with_no_quantizer():
    model, feed = transformer(mask_value=-3.4e38), sentences(8, seed=2)
    result = quantize(model, sentences(16), format="fp16")
    assert ("QuantizeLinear" in ops(result.model), result.table["tensors"], float_layers(result)) == (False, [], {})
    assert sqnr(run(model, feed)[0], in_true_half(result.model, feed)) > 50
    assert "FP16: 6 of 6 weighted layers, 2 of 2 other layers, 100.0% of multiply-adds" in str(result)
    checked = onnxq.check(result.model)
    assert (checked.findings, checked.layer_formats) == ([], {"fp16": 6})
    assert error_db(model, onnxq.strip(result.model), feed) > 60
    assert set(layer_formats(quantize(result.model, sentences(16), method="max")).values()) == {"int8", None}


def test_what_would_overflow_and_what_is_excluded_stay_fp32():
    net = Net()
    x = net.dense(net.dense(net.input(["N", 32]), name="first"), name="kept")
    x = net.op("MatMul", x, 1e5 * net.weight(32, 32), name="huge")
    model, data = net.model(net.dense(net.op("Mul", x, 1e-5), name="last")), normal(16, 32)
    result = quantize(model, data, format="fp16", exclude=["kept"])
    assert layer_formats(result) == {"first": "fp16", "kept": None, "huge": None, "last": "fp16"}
    assert sqnr(run(model, data)[0], in_true_half(result.model, data)) > 55


def test_a_sum_that_cancels_stays_fp32_and_a_budget_is_a_gate():
    net = Net()
    x = net.op("Sub", net.op("Add", net.dense(net.input(["N", 32])), 1024.0), 1024.0)
    model, data = net.model(net.dense(x)), normal(16, 32)
    result = quantize(model, data, format="fp16", eval_data=data)
    true_db = spread_db(run(model, data)[0], in_true_half(result.model, data))
    assert 55 < true_db < 75
    assert result.summary.comparison.sqnr_db == pytest.approx(true_db, abs=0.3)
    assert onnxq.compare(model, result.model, data, layers=True).sqnr_db == pytest.approx(true_db, abs=0.3)
    with pytest.raises(onnxq.Error, match="the budget is not met"):
        quantize(model, data, format="fp16", min_sqnr=80)


def test_a_table_that_a_spelled_out_norm_reads_is_halved_too():
    net = Net()
    rows = net.op("Gather", net.const(normal(100, 32), "table"), net.input(["N", 8], "ids", np.int64))
    mean = net.op("ReduceMean", net.op("Pow", rows, 2.0), axes=[-1])
    normed = net.op("Mul", net.op("Div", rows, net.op("Sqrt", net.op("Add", mean, 1e-6))), normal(32))
    model, feed = net.model(net.dense(normed)), {"ids": np.arange(96).reshape(12, 8)}
    result = quantize(model, feed, format="fp16")
    assert constants(result.model)["table"].dtype == np.float16
    assert sqnr(run(model, feed)[0], run(result.model, feed, exact=False)[0]) > 55


def test_it_needs_ranges_from_samples_or_statistics():
    model, data = mlp(), normal(16, 32)
    with pytest.raises(onnxq.Error, match="the format fp16 needs samples"):
        quantize(model, format="fp16")
    saved = quantize(model, format="fp16", stats=onnxq.calibrate(model, data))
    assert saved.model == quantize(model, data, format="fp16").model
    with pytest.raises(onnxq.Error, match="the format fp16 has none"):
        onnxq.sensitivity(model, data, onnxq.Recipe(format="fp16"))
