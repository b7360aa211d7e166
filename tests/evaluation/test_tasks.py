"""Each task's score against a brute-force version or pycocotools, and how `auto` chooses."""

import json
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, log_softmax, softmax
from scipy.stats import binomtest

import onnxq
from onnxq.numerics.intervals import score_interval
from tests.helpers import PLAIN, cli, float_layers, quantize, run, with_constants
from tests.nets import F32, Net, cnn, fragile_chain, mlp, normal, value


def noisy(model, size=0.05):
    def change(_, values):
        return (
            values + size * values.std() * normal(*values.shape, seed=7)
            if values.ndim > 1 and values.dtype == F32
            else values
        )

    return with_constants(model, change)


def classifier(last="Softmax"):
    net = Net()
    return net.model(net.op(last, net.dense(net.op("Relu", net.dense(net.input(["N", 32]))), 32, 16), out="y"))


@pytest.mark.parametrize("batch_size", [1, 16])
def test_classify(batch_size):
    model, data = classifier(), normal(200, 32)
    same = run(model, data)[0].argmax(1) == run(noisy(model), data)[0].argmax(1)
    task = onnxq.compare(model, noisy(model), onnxq.Data(data, batch_size=batch_size)).task
    assert (task.name, task.score) == ("classify", pytest.approx(100 * same.mean()))
    exact = binomtest(int(same.sum()), 200).proportion_ci()
    assert (task.low, task.high) == pytest.approx((100 * exact.low, 100 * exact.high), abs=1.5)
    assert 80 < task.score < 100


def segmenter(last):
    net = Net()
    x = net.conv(net.op("Relu", net.conv(net.input(["N", 3, 12, 10]), 3, 16)), 16, 5)
    if last == "ArgMax":
        return net.model(value(net.op("ArgMax", x, axis=1, keepdims=0, out="y"), None, np.int64))
    return net.model(net.op(last, x, out="y", **({"axis": 1} if last == "Softmax" else {})))


@pytest.mark.parametrize(("last", "task"), [("ArgMax", None), ("Softmax", None), ("Identity", "segment")])
def test_segment(last, task):
    model, data = segmenter(last), normal(20, 3, 12, 10)
    want, got = (x if x.ndim == 3 else x.argmax(1) for x in (run(one, data)[0] for one in (model, noisy(model))))
    ious = [((want == c) & (got == c)).sum() / ((want == c) | (got == c)).sum() for c in np.unique([want, got])]
    document = onnxq.compare(model, noisy(model), data, task=task).to_json()["task"]
    assert (document["name"], document["score"]) == ("segment", pytest.approx(100 * np.mean(ious)))
    assert document["pixels_agree"] == pytest.approx(100 * (want == got).mean())
    assert document["low"] < document["score"] < document["high"] < 100


def encoder():
    net = Net()
    ids, _ = net.input(["N", "T"], "ids", np.int64), net.input(["N", "T"], "mask", np.int64)
    x = net.dense(net.op("Gather", net.weight(50, 32, depth=1), ids))
    return net.model(net.op("LayerNormalization", x, np.ones(32), out="y"))


def tokens(count, length=12, vocabulary=50):
    random = np.random.default_rng(0)
    mask = np.arange(length) < random.integers(3, length + 1, (count, 1))
    return {"ids": random.integers(vocabulary, size=(count, length)), "mask": mask.astype(np.int64)}


def test_embed():
    model, data = encoder(), tokens(2000)
    pooled = [(run(one, data)[0] * data["mask"][..., None]).sum(1) for one in (model, noisy(model, 0.2))]
    want, got = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in pooled)
    nearest = [[set(np.argsort(-x @ row)[1:11]) for row in x] for x in (want, got)]
    result = onnxq.compare(model, noisy(model, 0.2), data)
    kept = np.mean([10 * len(a & b) for a, b in zip(*nearest, strict=True)])
    assert result.task.score == pytest.approx(kept, abs=0.05)
    for count in (16, 60, 300):  # fewer samples estimate the same figure
        task = onnxq.compare(model, noisy(model, 0.2), {name: x[:count] for name, x in data.items()}).task
        assert task.low < kept < task.high
    assert result.to_json()["task"]["cosine"] == pytest.approx((want * got).sum(1).mean(), abs=1e-6)
    assert "agreement" not in str(result)
    assert result.to_json()["outputs"][0]["agreement"] > 0
    few = onnxq.compare(model, noisy(model), tokens(5))
    assert few.task is None
    assert "need 6 judged samples" in str(few)


def decoder(vocabulary=50, caches=0):
    net = Net()
    ids, table = net.input(["N", "T"], "ids", np.int64), net.weight(vocabulary, 32, depth=1)
    x, outputs = net.op("Gather", table, ids), []
    for index in range(caches):
        past = net.input(["N", "P", 32], f"kv{index}")
        outputs.append(net.op("Concat", past, net.dense(x, name=f"cached{index}"), axis=1, out=f"grown{index}"))
        x = net.op("Add", x, net.op("Mul", net.op("ReduceMean", outputs[-1], axes=[1]), 0.01))
    return net.model(*outputs, net.op("MatMul", net.op("Tanh", net.dense(x)), table.T.copy(), out="logits"))


def test_language():
    model, ids = decoder(), tokens(10)["ids"]
    want, got = (log_softmax(run(one, {"ids": ids})[0][:, :-1], -1) for one in (model, noisy(model)))
    document = onnxq.compare(model, noisy(model), ids).to_json()["task"]
    assert (document["name"], document["score"]) == (
        "language",
        pytest.approx(100 * (want.argmax(-1) == got.argmax(-1)).mean()),
    )
    assert document["kl_millinats"] == pytest.approx(1000 * (np.exp(want) * (want - got)).sum(-1).mean(), rel=1e-4)
    loss = np.take_along_axis(want - got, ids[:, 1:, None], -1).mean()
    assert document["perplexity_rise"] == pytest.approx(100 * np.expm1(loss), rel=1e-3)


def test_a_large_vocabulary_does_not_fill_memory():
    model, peaks = decoder(50_000), []
    for count in (3, 12, 36):  # the logits of one are 3.2 MB
        tracemalloc.start()
        assert onnxq.compare(model, model, tokens(count, 16)["ids"]).task.score == 100
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 3_000_000


def test_a_cache_that_is_not_fed_back_counts():
    model = decoder(caches=9)
    data = {"ids": tokens(16)["ids"]} | {f"kv{index}": normal(16, 3, 32) for index in range(9)}
    other = with_constants(model, lambda name, x: -x if name == model.graph.node[1].input[1] else x)
    result = onnxq.compare(model, other, data, min_sqnr=20)
    assert (result.task.name, result.worst.name, result.passed) == ("language", "cached0_out", False)
    assert len(result.to_json()["outputs"]) == 10
    named = onnxq.compare(model, other, data, min_sqnr=20, judge_output=["logits"])
    assert ([output.name for output in named.outputs], named.passed) == (["logits"], True)
    with pytest.raises(onnxq.Error, match=r"'logit' is no output .* nearest: 'logits'"):
        onnxq.compare(model, other, data, judge_output="logit")


def scenes(images=12, boxes=40, classes=3):
    """For two models: boxes in a grid, so that NMS removes none, with a score for each class."""
    random, cells = np.random.default_rng(0), np.arange(boxes)
    centres = np.stack([cells % 8, cells // 8], -1) * 100 + 50 + np.zeros((images, 1, 1))
    sizes, logits = random.uniform(20, 60, (images, boxes, 2)), random.normal(-3, 2, (images, boxes, classes))
    first = np.concatenate([centres, sizes], -1), logits
    return first, (first[0] + random.normal(0, 1.5, first[0].shape), logits + random.normal(0, 0.3, logits.shape))


def corners(boxes):
    return np.concatenate([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1)


def with_background(logits):
    return np.concatenate([logits, 0 * logits[..., :1]], -1)


LAYOUTS = {
    "columns": lambda b, z: [np.concatenate([b, expit(z)], -1).transpose(0, 2, 1)],
    "objectness": lambda b, z: [np.concatenate([b, (top := expit(z).max(-1, keepdims=True)), expit(z) / top], -1)],
    "final": lambda b, z: [np.concatenate([corners(b), expit(z).max(-1)[..., None], z.argmax(-1)[..., None]], -1)],
    "separate": lambda b, z: [corners(b), expit(z)],
    "transposed": lambda b, z: [expit(z).transpose(0, 2, 1), corners(b)],
    "labelled": lambda b, z: [corners(b), z.argmax(-1), expit(z).max(-1)],
    "detr": lambda b, z: [with_background(z), b / 800],
}


def replaying(arrays):
    """A model that gives row i of each array for an image whose pixels are all i."""
    net = Net()
    index = net.op("Cast", net.op("ReduceMax", net.input([1, 3, 2, 2]), axes=[1, 2, 3], keepdims=0), to=7)
    return net.model(*(value(net.op("Gather", x, index), None, F32 if x.dtype == float else x.dtype) for x in arrays))


def coco_map(truth, found):
    coco, cocoeval = (pytest.importorskip(f"pycocotools.{name}") for name in ("coco", "cocoeval"))

    def rows(boxes, scores, least):
        return [
            {"image_id": int(i), "category_id": int(scores[i, j].argmax()), "score": float(scores[i, j].max())}
            | {"bbox": [*corners(boxes)[i, j, :2], *boxes[i, j, 2:]], "area": 1, "iscrowd": 0, "id": number}
            for number, (i, j) in enumerate(np.argwhere(scores.max(-1) >= least), 1)
        ]

    reference = coco.COCO()
    reference.dataset = {"info": {}, "annotations": rows(*truth, 0.25), "categories": [{"id": c} for c in range(3)]}
    reference.dataset["images"] = [{"id": image} for image in range(len(truth[0]))]
    reference.createIndex()
    evaluation = cocoeval.COCOeval(reference, reference.loadRes(rows(*found, 0.05)), "bbox")
    for step in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
        step()
    return 100 * evaluation.stats[0]


IMAGES = np.arange(12, dtype=F32)[:, None, None, None] * np.ones((3, 2, 2), F32)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_detect(layout):
    first, second = (replaying(LAYOUTS[layout](*scene)) for scene in scenes())
    scored = [(b, softmax(with_background(z), -1)[..., :-1] if layout == "detr" else expit(z)) for b, z in scenes()]
    document = onnxq.compare(first, second, IMAGES, task="detect" if layout == "detr" else None).to_json()["task"]
    assert (document["name"], document["score"]) == ("detect", pytest.approx(coco_map(*scored), abs=0.01))
    assert document["low"] < document["score"] < document["high"] < 95
    want, got = (np.where(scores.max(-1) >= 0.25, scores.argmax(-1), -1) for _, scores in scored)
    kept = ((want == got) & (want >= 0)).sum()
    counts = [document[f"boxes_{what}"] for what in ("kept", "lost", "new")]
    assert counts == [kept, (want >= 0).sum() - kept, (got >= 0).sum() - kept]
    assert onnxq.compare(first, first, IMAGES, task="detect").task.score == 100


def test_a_raw_head_is_suppressed_before_it_is_scored():
    (boxes, logits), _ = scenes()
    twice = np.tile(boxes, (1, 2, 1)), np.concatenate([logits, logits - 0.1], 1)
    once = twice[0], np.concatenate([logits, logits - 99], 1)
    task = onnxq.compare(*(replaying(LAYOUTS["columns"](*scene)) for scene in (twice, once)), IMAGES).task
    assert (task.score, task.figures["boxes_lost"]) == (100, 0)


def test_detect_without_its_library(monkeypatch):
    monkeypatch.setitem(sys.modules, "faster_coco_eval", None)
    model = replaying(LAYOUTS["final"](*scenes()[0]))
    assert "extra `detect`" in onnxq.compare(model, model, IMAGES).raw_because
    with pytest.raises(onnxq.Error, match="extra `detect`"):
        onnxq.compare(model, model, IMAGES, task="detect")


@pytest.mark.parametrize(
    ("model", "shape"),
    [(mlp(), (32,)), (cnn(), (3, 8, 8)), (segmenter("Identity"), (3, 12, 10)), (classifier("Sigmoid"), (32,))],
)
def test_auto_does_not_guess(model, shape):
    result = onnxq.compare(model, noisy(model), normal(16, *shape))
    assert result.to_json()["task"] is None
    assert "Task: raw" in str(result)
    with pytest.raises(onnxq.Error, match="--min-score needs a task's score"):
        quantize(model, normal(16, *shape), min_score=90)


@pytest.mark.parametrize(("task", "layout"), [("detect", "[1, N, 6]"), ("segment", "[N, classes, H, W]")])
def test_a_task_that_does_not_fit(folder, task, layout):
    said = cli("quantize m.onnx --data d.npy --task", task, status=2)
    assert "got the outputs 'y' float32 [1, 16]" in said
    assert layout in said


def test_the_score_as_a_gate_a_budget_and_a_ranking(folder):
    model, unseen = fragile_chain(), normal(1000, 32, seed=3)
    onnx.save(model, "m.onnx")
    np.save("d.npy", normal(512, 32))
    job = "m.onnx --data d.npy --method max --task classify"
    cli("quantize", job, status=1)
    assert "score is" in cli("compare m.onnx m.int8.onnx --data d.npy --task classify --min-score 80", status=1)
    cli("sensitivity", job, "--rank-by score --json s.json")
    scores = {layer["name"]: layer["score"] for layer in json.loads(Path("s.json").read_text())["layers"]}
    assert (next(iter(scores)), list(scores.values())) == ("layer4", sorted(scores.values()))
    result = quantize(model, "d.npy", task="classify", min_score=80, **PLAIN)
    assert list(float_layers(result)) == ["layer4"]
    assert (run(model, unseen)[0].argmax(1) == run(result.model, unseen)[0].argmax(1)).mean() > 0.8


@given(st.integers(0, 99), st.sampled_from([8, 30]))
def test_an_interval_holds_the_true_share_where_tokens_of_a_sample_fail_together(seed, samples):
    random, held = np.random.default_rng(seed), 0
    for _ in range(40):
        hits = random.binomial(100, random.beta(18, 2, samples)) / 100
        _, low, high, _ = score_interval(lambda kept, hits=hits: hits[kept].mean(), samples, 100 * samples, 20)
        held += low <= 0.9 <= high
        assert high - low < 0.35
    assert held >= 33


def test_outputs_whose_length_varies_are_no_boxes():
    net = Net()
    model = net.model(net.dense(net.input([1, "T", 32])))
    feeds = [normal(1, length, 32) for length in (9, 3, 40, 6)]
    assert onnxq.compare(model, noisy(model), feeds).task is None
    steps = [{"ids": tokens(1, 9)["ids"][:, : 1 + 8 * (index % 2)]} for index in range(16)]
    assert onnxq.compare(decoder(), decoder(), steps).task.name == "language"


def test_class_indices_that_are_cast_to_float():
    def model(sign):
        net = Net()
        best = net.op("ArgMax", net.op("Mul", net.dense(net.input(["N", 32])), sign), axis=1)
        return net.model(net.op("Cast", best, to=1))

    assert onnxq.compare(model(1.0), model(-1.0), normal(32, 32)).task.score == 0


def test_float_classes_before_the_scores_and_an_inverted_box():
    def model(boxes, logits):
        ends = corners(boxes)
        ends[0, 0] = ends[0, 0, [2, 3, 0, 1]]
        return replaying([ends, logits[..., :2].argmax(-1).astype(F32), expit(logits).max(-1)])

    (boxes, logits), _ = scenes()
    assert onnxq.compare(model(boxes, logits), model(boxes, logits - 99), IMAGES).task.score == 0
    shifted = boxes + [1, 0, 0, 0] * boxes[..., 2:3] / 2  # an IoU of 1/3
    assert onnxq.compare(model(boxes, logits), model(shifted, logits), IMAGES).task.score == 0


def test_the_same_tokens_with_other_probabilities_are_doubtful():
    model = decoder()
    sharper = with_constants(model, lambda _, values: 1.15 * values if values.shape == (32, 50) else values)
    flatter = onnxq.compare(
        sharper, with_constants(model, lambda _, x: x / 3 if x.shape == (32, 50) else x), tokens(16)["ids"]
    )
    assert (flatter.task.score, flatter.verdict) == (100, "doubtful")
    assert "its probabilities differ" in flatter.verdict_reason


def test_neighbours_where_too_few_samples_are_set_aside():
    comparison = quantize(encoder(), tokens(16)).summary.comparison
    assert (comparison.samples, comparison.task.samples, comparison.task.origin) == (4, 16, "calibration")


def test_ruined_padding_does_not_spoil_the_verdict():
    model, data = encoder(), tokens(60)
    data["ids"] = np.maximum(data["ids"], 1) * data["mask"]
    other = with_constants(model, lambda _, x: x * np.sign(np.arange(50) - 0.5)[:, None] if x.shape == (50, 32) else x)
    result = onnxq.compare(model, other, data)
    assert (result.sqnr_db, result.task.score, result.verdict) == (200, 100, "good")
    assert "Padding, where mask is 0, is left out" in str(result)
