"""For onnxruntime, embedding tables are stored as INT8, and once where a layer has the same weights."""

import json
from pathlib import Path

import numpy as np
import pytest

import onnxq
from tests.helpers import constants, error_db, inner_values, optimized_ops, quantize, with_constants
from tests.nets import F32, Net

VOCABULARY, WIDTH = 1000, 64
SEEN, UNSEEN = ({"ids": np.random.default_rng(seed).integers(VOCABULARY, size=(64, 8))} for seed in (1, 2))
CPU = {"target": "onnxruntime"}


def language_model(head="own"):
    net = Net()
    table = net.weight(VOCABULARY, WIDTH, depth=WIDTH) * np.geomspace(0.2, 2, VOCABULARY, dtype=F32)[:, None]
    x = net.op("Gather", net.const(table, "table"), net.input(["N", 8], "ids", np.int64), name="lookup", out="rows")
    gain = np.where(np.arange(WIDTH) == 3, 8.0, 1.0)
    x = net.op("LayerNormalization", net.dense(x, WIDTH, WIDTH, name="inner"), gain, gain / 10)
    if head == "Gemm":
        return net.model(net.op("Gemm", net.op("Reshape", x, [-1, WIDTH]), "table", transB=1, name="head"))
    nearly = table.T + (np.arange(VOCABULARY) == 700).astype(F32)
    weights = {"own": net.weight(WIDTH, 32), "copied": table.T.copy(), "nearly": nearly}
    return net.model(
        net.op("MatMul", x, weights[head] if head in weights else net.op("Transpose", "table"), name="head")
    )


def large_constants(model):
    return sorted(str(x.dtype) for x in constants(model).values() if x.size == VOCABULARY * WIDTH)


def test_each_row_has_its_own_scale():
    source = language_model()
    result = quantize(source, SEEN, **CPU)
    assert large_constants(result.model) == ["int8"]
    want, got = constants(source)["table"][UNSEEN["ids"]], inner_values(result.model, UNSEEN, ["rows"])["rows"]
    assert (np.abs(got - want) <= np.abs(want).max(-1, keepdims=True) / 253).all()
    assert "Embedding tables stored as INT8: lookup" in str(result)
    assert result.summary.size == result.model.ByteSize() < 0.35 * result.summary.source_size


@pytest.mark.parametrize("method", ["max", "auto"])
@pytest.mark.parametrize("head", ["transposed", "copied", "Gemm"])
def test_a_tied_table_is_stored_once(head, method, tmp_path):
    source = language_model(head)
    result = quantize(source, SEEN, method=method, **CPU)
    assert large_constants(result.model) == ["int8"]
    least_db = error_db(source, quantize(source, SEEN, method=method, exclude="lookup", **CPU), UNSEEN) - 4
    assert error_db(source, result, UNSEEN) > least_db > 18
    assert not {"DequantizeLinear", "Transpose"} & set(optimized_ops(result.model, tmp_path))
    again = quantize(source, scales=result.table)
    assert large_constants(again.model) == ["int8"]
    assert error_db(source, again, UNSEEN) > least_db


@pytest.mark.parametrize("method", ["auto", "max"])
@pytest.mark.parametrize("head", ["copied", "Gemm"])
def test_a_table_that_is_tied_to_unsigned_levels_is_stored_once(head, method):
    source = language_model(head)
    result = quantize(source, SEEN, method=method, prefer="accuracy", **CPU)
    least_db = error_db(source, quantize(source, SEEN, method=method, **CPU), UNSEEN)
    for one in (result, quantize(source, SEEN, scales=result.table)):
        assert large_constants(one.model) == ["uint8"]
        assert error_db(source, one, UNSEEN) > least_db
    assert error_db(source, onnxq.strip(result.model), UNSEEN) > least_db


def test_a_weight_that_differs_in_one_row_is_not_tied():
    assert large_constants(quantize(language_model("nearly"), SEEN, method="max", **CPU).model) == ["int8", "int8"]


@pytest.mark.parametrize("options", [{}, CPU | {"exclude": "lookup"}, CPU | {"exclude_op": "Gather"}])
def test_it_stays_float_for_tensorrt_and_on_request(options):
    result = quantize(language_model(), SEEN, method="max", remainder="fp32", **options)
    assert large_constants(result.model) == ["float32"]
    assert large_constants(quantize(language_model(), scales=result.table).model) == ["float32"]


def uneven_model(change, is_tied=False):
    """The layer after the lookup makes up for the size of column 3."""
    net = Net()
    table = net.weight(VOCABULARY, WIDTH, depth=1)
    table[:, 3] = change(table[:, 3])
    x = net.op("Gather", net.const(table, "table"), net.input(["N", 8], "ids", np.int64), name="lookup")
    x = net.op("Tanh", net.op("Div", net.op("Sub", x, table.mean(0)), 3 * table.std(0)))
    outputs = [net.dense(x, WIDTH, 32, name="inner")]
    if is_tied:
        outputs.append(net.op("MatMul", x, table.T.copy(), name="head"))
    return net.model(*outputs)


COLUMNS = {
    "a little larger": (lambda x: 10 * x, "int8"),
    "large": (lambda x: 1000 * x, "int8"),
    "small": (lambda x: x / 1000, "int8"),
    "far from zero": (lambda x: x + 300, "float32"),
}


@pytest.mark.parametrize("method", ["max", "auto"])
@pytest.mark.parametrize("kind", COLUMNS)
def test_one_column_does_not_drown_the_others(kind, method):
    change, stored = COLUMNS[kind]
    source = uneven_model(change)
    result = quantize(source, SEEN, method=method, **CPU)
    in_float = quantize(source, SEEN, method=method, exclude="lookup", **CPU)
    assert error_db(source, result, UNSEEN) > error_db(source, in_float, UNSEEN) - 1.5 > 33
    assert large_constants(result.model) == [stored]
    assert quantize(source, SEEN, scales=result.table).model.graph == result.model.graph


def test_a_table_is_not_tied_to_levels_that_would_drown_it():
    source = uneven_model(COLUMNS["large"][0], is_tied=True)
    assert error_db(source, quantize(source, SEEN, method="max", **CPU), UNSEEN) > 33


def test_a_version_3_table_still_opens():
    """It was written for this model, and is never written again."""
    path, source = Path(__file__).parents[1] / "fixtures" / "v3.scales.json", small_uneven_model()
    saved = json.loads(path.read_text())
    result = quantize(source, scales=path)
    assert (onnxq.table(path), result.table["tensors"], saved["version"]) == (saved, saved["tensors"], 3)
    assert error_db(source, result, {"ids": np.arange(16)}) > 33


def small_uneven_model():
    net, sizes = Net(), np.where(np.arange(16) == 3, F32(100), F32(1))
    waves = np.sin(np.arange(256, dtype=F32) ** 2).reshape(16, 16)
    x = net.op("Gather", net.const(waves * sizes, "table"), net.input(["N"], "ids", np.int64), name="lookup")
    return net.model(net.op("MatMul", net.op("Div", x, sizes), waves[::-1].copy(), name="head"))


def test_fine_tuned_rows_drift_as_weights_do():
    first = quantize(language_model(), SEEN, method="max", **CPU)
    assert not any(drift.matters for drift in quantize(language_model(), scales=first.table).summary.drifts)
    table = constants(language_model())["table"]
    tuned = with_constants(language_model(), lambda name, values: values[::-1] if name == "table" else values)
    result = quantize(tuned, scales=first.table)
    (drift,) = (drift for drift in result.summary.drifts if drift.matters)
    beyond = np.abs(table[::-1]) > np.abs(table).max(1, keepdims=True) * 127.5 / 127
    assert (drift.layer, drift.clipped_percent) == ("lookup", pytest.approx(100 * beyond.mean(), abs=0.01))
    refreshed = quantize(tuned, scales=first.table, refresh_weight_scales=True)
    assert error_db(tuned, refreshed, UNSEEN) > error_db(tuned, result, UNSEEN) + 10


def test_a_table_gives_the_same_model():
    result = quantize(language_model(), SEEN, method="max", **CPU)
    assert error_db(result.model, quantize(language_model(), scales=result.table), UNSEEN) > 200


def test_a_budget_takes_the_table_back_to_float_and_its_recipe_does_too():
    source = language_model()
    reached = quantize(source, SEEN, method="max", **CPU).summary.comparison.sqnr_db
    result = quantize(source, SEEN, method="max", min_sqnr=reached, **CPU)
    assert large_constants(result.model) == ["float32"]
    assert onnxq.quantize(source, SEEN, result.recipe).model == result.model
