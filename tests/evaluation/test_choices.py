"""Models that make discrete choices are judged before them, and with FP32's choices after them."""

import numpy as np
import onnx
import pytest

import onnxq
from tests.helpers import PLAIN, float_layers, inner_values, quantize, run, spread_db
from tests.nets import F32, Net, normal, value

DATA, UNSEEN = normal(64, 60, 32), normal(16, 60, 32, seed=2)


def heads(net):
    x = net.op("Relu", net.dense(net.input([1, 60, 32]), name="body"))
    rows = net.op("Tanh", net.dense(x, name="rows"), out="all_rows")
    return rows, net.op("Sigmoid", net.op("ReduceMean", net.dense(x, name="scores"), axes=[2]), out="all_scores")


def top_k():
    net = Net()
    rows, scores = heads(net)
    best, order = net.op("TopK", net.op("Reshape", scores, [-1]), [40], out=["best", "order"])
    return net.model(net.op("Gather", rows, order, axis=1, out="y"), best)


def selection(net, rows, scores):
    boxes = net.op("Slice", rows, [0], [4], [2])
    kept = net.op("NonMaxSuppression", boxes, net.op("Reshape", scores, [1, 1, -1]), [99], F32([0.3]), F32([0.5]))
    return net.op("Gather", kept, 2, axis=1)


def nms():
    net = Net()
    rows, scores = heads(net)
    order = net.op("Identity", selection(net, rows, scores), out="order")
    return net.model(net.op("Gather", rows, order, axis=1, out="y"), value(order, [None], np.int64))


def nms_in_a_branch():
    net = Net()
    (rows, scores), full, empty = heads(net), net.body(), net.body()
    branches = {"then_branch": full.graph(value(selection(full, rows, scores), None, np.int64))}
    branches["else_branch"] = empty.graph(value(empty.op("Identity", np.zeros(0, np.int64)), None, np.int64))
    order = net.op("If", net.op("Greater", net.op("Size", scores), 0), out="order", **branches)
    return net.model(net.op("Gather", rows, order, axis=1, out="y"))


def threshold():
    net = Net()
    rows, scores = heads(net)
    found = net.op("NonZero", net.op("Greater", net.op("Reshape", scores, [-1]), 0.5))
    return net.model(net.op("Gather", rows, net.op("Reshape", found, [-1], out="order"), axis=1, out="y"))


def voice(noise=0.0):
    """Its length is a sum of rounded durations, and a layer comes after that."""
    net = Net()
    rows, scores = heads(net)
    length = net.op("Cast", net.op("ReduceSum", net.op("Ceil", net.op("Mul", scores, 9.0)), keepdims=0), to=7)
    order = net.op("Mod", net.op("Range", 0, length, 1), 60, out="order")
    frames = net.op("Gather", rows, order, axis=1)
    frames = net.op("Add", frames, net.op("RandomNormalLike", frames, scale=noise)) if noise else frames
    return net.model(net.dense(frames, name="vocoder", out="y"))


MODELS = {"TopK": top_k, "NonMaxSuppression": nms, "If": nms_in_a_branch, "Greater": threshold, "Ceil": voice}


@pytest.mark.parametrize("op", ["TopK", "NonMaxSuppression", "If", "Greater"])
def test_rows_are_compared_with_those_that_fp32_chose(op):
    model = MODELS[op]()
    other = quantize(model, DATA, activation_bits=6, target="onnxruntime", **PLAIN).model
    want, got = ([inner_values(one, {"x": x[None]}, ["all_rows", "order"]) for x in UNSEEN] for one in (model, other))
    assert any(not np.array_equal(a["order"], b["order"]) for a, b in zip(want, got, strict=True))
    matched = [[b["all_rows"][0, a["order"]] for a, b in zip(want, side, strict=True)] for side in (want, got)]
    is_ragged = len({len(rows) for rows in matched[0]}) > 1  # then all rows share one mean
    matched = [np.concatenate(side) if is_ragged else np.stack(side) for side in matched]
    result = onnxq.compare(model, other, UNSEEN, task="raw")
    assert result.outputs[0].sqnr_db == pytest.approx(spread_db(*matched), abs=0.01)
    (choice,) = result.choices
    assert choice.op == op
    if op == "TopK":
        same = [len(set(a["order"]) & set(b["order"])) / 40 for a, b in zip(want, got, strict=True)]
        assert choice.agreement == pytest.approx(100 * np.mean(same))


@pytest.mark.parametrize("model", [*(build() for build in MODELS.values()), voice(0.3)], ids=[*MODELS, "noise"])
def test_they_are_refined_ranked_and_given_a_budget(model):
    summary = quantize(model, DATA, task="raw").summary
    assert all(15 < trial.sqnr_db < 60 for trial in summary.trials)
    ranking = onnxq.sensitivity(model, DATA, onnxq.Recipe(**PLAIN), task="raw")
    assert all(15 < layer.sqnr_db < 80 for layer in ranking.layers)
    budget = ranking.together.sqnr_low_db + 1
    result = quantize(model, DATA, min_sqnr=budget, **PLAIN)
    assert float_layers(result)
    assert onnxq.compare(model, result.model, UNSEEN).sqnr_db > budget


def test_a_metric_gets_the_models_own_choices():
    model, lengths = voice(), []
    other = quantize(model, DATA, **PLAIN).model

    def metric(_, runs):
        lengths.extend(one["y"].shape[1] for one in runs)
        return 1

    result = onnxq.compare(model, other, UNSEEN, metric=metric)
    want, got = ([run(one, x[None])[0].shape[1] for x in UNSEEN] for one in (model, other))
    assert want != got == lengths
    assert result.sqnr_db > 30


def test_a_label_map_is_judged_as_classes():
    net = Net()
    logits = net.conv(net.op("Relu", net.conv(net.input(["N", 3, 16, 16]), 3, 16)), 16, 16, out="logits")
    model, data = (
        net.model(value(net.op("ArgMax", logits, axis=1, keepdims=0, out="y"), None, np.int64)),
        normal(16, 3, 16, 16, seed=2),
    )
    result = quantize(model, normal(64, 3, 16, 16), eval_data=data, remainder="fp32")
    before = spread_db(*(inner_values(one, data, ["logits"])["logits"] for one in (model, result.model)))
    assert result.summary.comparison.sqnr_db == pytest.approx(before, abs=0.01)
    assert result.summary.comparison.task.name == "segment"
    assert "FAR" not in str(result)


def test_choices_that_no_layer_feeds_or_that_scatter_back_are_left_alone():
    net = Net()
    x = net.input(["N", 32])
    y = net.dense(x)
    places = net.op("Transpose", net.op("NonZero", net.op("Greater", y, 0.0)))
    y = net.op("ScatterND", y, places, net.op("Mul", net.op("GatherND", y, places), 2.0))
    model = net.model(y, value(net.op("ArgMax", x, axis=1), None, np.int64))
    assert quantize(model, normal(32, 32)).summary.comparison.choices == []


def test_another_tools_file_with_other_names():
    model = top_k()
    other = quantize(model, DATA, **PLAIN).model
    renamed = onnx.compose.add_prefix(other, "other/", rename_inputs=False)
    assert onnxq.compare(model, renamed, UNSEEN).sqnr_db == onnxq.compare(model, other, UNSEEN).sqnr_db > 18


@pytest.mark.parametrize("ending", ["codebook", "Multinomial", "Greater", "NonZero"])
def test_what_is_ruined_at_or_after_a_choice_fails_the_gate(ending):
    def model(sign):
        net = Net()
        x = net.op("Mul", net.dense(net.input(["N", 32])), 1.0 if ending == "codebook" else sign)
        if ending == "codebook":
            return net.model(net.op("Gather", sign * net.weight(32, 8), net.op("ArgMax", x, axis=1)))
        kind = {"Multinomial": np.int32, "Greater": bool, "NonZero": np.int64}[ending]
        operands = {"Greater": [x, 0.0], "NonZero": [net.op("Relu", x)]}.get(ending, [x])
        return net.model(value(net.op(ending, *operands), None, kind))

    assert onnxq.compare(model(1.0), model(1.01), normal(16, 32), task="raw").sqnr_db == pytest.approx(39.3, abs=1)
    assert not onnxq.compare(model(1.0), model(-1.0), normal(16, 32), min_sqnr=10).passed
