"""The tasks `ctc`, `span`, `rank` and `generate`, and `detect`'s further heads, against brute force."""

from functools import cache
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnxq
from onnxq.evaluation.tasks.base import Evidence, Example
from onnxq.evaluation.tasks.ctc import Ctc
from onnxq.evaluation.tasks.detect import Detect
from onnxq.evaluation.tasks.generate import Generate
from onnxq.evaluation.tasks.rank import Rank
from onnxq.evaluation.tasks.words import edit_distance, words_of
from onnxq.graph.load import load
from tests.helpers import run, with_constants
from tests.nets import F32, Net, normal

SEPARATOR = 2


def noisy(model, amount):
    random = np.random.default_rng(5)
    return with_constants(model, lambda _, x: x + amount * x.std() * random.normal(size=x.shape) if x.ndim == 2 else x)


def score_of(task, pairs, feed=None):
    scorer = task.scorer()
    for want, got in pairs:
        scorer.add(Example(feed or {}, want, None), got)
    return scorer.result()


@given(st.lists(st.sampled_from("abc"), max_size=7), st.lists(st.sampled_from("abc"), max_size=7))
def test_edit_distance_is_the_recursive_one(want, got):
    @cache
    def distance(i, j):
        if not i or not j:
            return i + j
        return min(distance(i - 1, j) + 1, distance(i, j - 1) + 1, distance(i - 1, j - 1) + (want[i - 1] != got[j - 1]))

    assert edit_distance(want, got) == distance(len(want), len(got))


def test_words_leave_out_case_and_punctuation():
    assert words_of("Hello, it's\t42 你好!") == ["hello", "its", "42", "你", "好"]
    assert words_of("दिल") != words_of("दाल")


@pytest.mark.parametrize(("texts", "changed_share"), [(12, 0.2), (40, 0.1), (40, 0.5)])
def test_the_bound_on_generated_texts_holds_when_errors_come_in_runs(texts, changed_share):
    random = np.random.default_rng(0)
    words = [f"w{index}" for index in range(16)]

    def pair():
        kept = random.integers(16) if random.random() < changed_share else 16
        return ({"text": [" ".join(text)]} for text in (words, words[:kept] + ["x"] * (16 - kept)))

    truth = 100 * (1 - changed_share * 8.5 / 16)
    lows = [score_of(Generate("logits"), [pair() for _ in range(texts)]).low for _ in range(60)]
    assert np.mean(np.array(lows) <= truth) >= 0.95
    assert np.median(lows) > truth - 170 / np.sqrt(3 * texts)


def test_ctc_drops_repeats_and_blanks_and_counts_words():
    task = Ctc("y", 0, {0: "<pad>", 1: "|", 2: "A", 3: "B", 4: "<unk>"})
    want, same, other = (
        {"y": np.eye(5)[[ids]]} for ids in ([2, 2, 0, 2, 1, 3], [2, 0, 2, 2, 1, 3], [2, 2, 2, 4, 1, 3])
    )
    result = score_of(task, [(want, same), (want, other)])
    assert (result.score, result.differing, result.figures) == (75, ["AA B", "A B"], {"identical_texts": 1})


@pytest.mark.parametrize(("frames_per_token", "task"), [(1, "ctc"), (10, None)])
def test_spikes_among_blanks_are_ctc_and_long_runs_are_not(frames_per_token, task):
    net = Net()
    frames = net.op("Reshape", net.input(["N", 60 * 20]), [-1, 60, 20])
    model = net.model(net.op("MatMul", frames, 5 * np.eye(20)))
    random = np.random.default_rng(0)
    tokens = random.integers(1, 20, (10, 60 // frames_per_token)) * (np.arange(60 // frames_per_token) % 2)
    feed = np.eye(20, dtype=F32)[tokens.repeat(frames_per_token, 1)].reshape(10, -1)
    result = onnxq.compare(model, model, feed).task
    assert (result and result.name) == task


def text_model(head):
    net = Net()
    tokens = net.op("Gather", net.weight(40, 16, depth=1), net.input(["N", 12], "input_ids", np.int64))
    if head == "rank":
        return net.model(net.dense(net.op("ReduceMean", tokens, axes=[1], keepdims=0), 16, 1))
    halves = net.op("Split", net.dense(tokens, 16, 2), axis=2, out=["first", "second"])
    return net.model(
        *(net.op("Squeeze", half, [2], out=name) for half, name in zip(halves, ("start", "end"), strict=True))
    )


def pairs(queries, each):
    random = np.random.default_rng(0)
    ids = np.stack([random.permutation(37)[:12] + 3 for _ in range(queries * each)])
    ids[:, :3] = ids[::each, :3].repeat(each, 0)
    ids[:, [3, -1]] = SEPARATOR
    return {"input_ids": ids}


def test_span_is_found_and_lies_in_the_passage():
    model = text_model("span")
    other = noisy(model, 0.3)
    feed = pairs(40, 1)

    def answers(one):
        spans = [(first, last) for first in range(4, 11) for last in range(first, 11)]
        return [max(spans, key=lambda x: start[x[0]] + end[x[1]]) for start, end in zip(*run(one, feed), strict=True)]

    both = list(zip(answers(model), answers(other), strict=True))
    sets = [[set(range(first, last + 1)) for first, last in pair] for pair in both]
    task = onnxq.compare(model, other, feed).task
    assert task.name == "span"
    assert 20 < task.score < 95
    assert task.score == pytest.approx(100 * np.mean([want == got for want, got in both]))
    assert task.figures["overlap"] == pytest.approx(np.mean([200 * len(a & b) / (len(a) + len(b)) for a, b in sets]))


@pytest.mark.parametrize(("queries", "each", "lists"), [(8, 6, 8), (30, 1, 1)])
def test_rank_counts_pairs_within_each_query_or_else_among_all(queries, each, lists):
    model = text_model("rank")
    other = noisy(model, 0.3)
    feed = pairs(queries, each)
    want, got = (run(one, feed)[0].reshape(lists, -1) for one in (model, other))
    kept = [
        (a[i] > a[j]) == (b[i] > b[j])
        for a, b in zip(want, got, strict=True)
        for i, j in combinations(range(len(a)), 2)
    ]
    task = onnxq.compare(model, other, feed).task
    assert task.name == "rank"
    assert task.low < task.score < 99
    assert task.score == pytest.approx(100 * np.mean(kept))
    assert task.figures["same_top_hit"] == pytest.approx(100 * np.mean(want.argmax(1) == got.argmax(1)))


@pytest.mark.parametrize("noise", [0.03, 0.2])
def test_the_bound_on_one_ranked_list_holds(noise):
    random = np.random.default_rng(0)
    truth = 100 * (1 - np.arctan(noise) / np.pi)  # Kendall's tau of two normal variables

    def low():
        scores = random.normal(size=(24, 1))
        others = scores + noise * random.normal(size=scores.shape)
        return score_of(Rank("y", None), [({"y": a}, {"y": b}) for a, b in zip(scores, others, strict=True)]).low

    assert np.mean([low() <= truth for _ in range(100)]) >= 0.95


def test_one_score_for_single_texts_is_not_taken_for_a_ranking():
    ids = pairs(12, 1)["input_ids"]
    ids[:, 3] = 1
    assert onnxq.compare(text_model("rank"), text_model("rank"), ids).task is None


def detector_rows(classes, extras):
    """Forty boxes of 10 x 10 pixels that do not overlap, of which every fourth is confident."""
    centres = np.stack([np.arange(40) % 8, np.arange(40) // 8], 1) * 16 + 8
    scores = np.full((40, classes), 0.01)
    scores[::4, 0] = 0.8
    return np.hstack([centres, np.full((40, 2), 10), scores, extras]).astype(F32)


def detections(want, got, ops=()):
    net = Net()
    result = net.input([1, 3, 128, 128])
    for op in ops:
        result = net.op("TopK", result, [1], out=["top", "indices"])[0] if op == "TopK" else net.op(op, result)
    feed = {"x": normal(1, 3, 128, 128)}
    evidence = Evidence(load(net.model(net.op("Identity", result, out="y"))), [Example(feed, want, None)])
    task = Detect.fitted(evidence)
    assert task.is_certain(evidence)
    return score_of(task, [(want, got)], feed)


def test_a_pose_head_shows_how_far_keypoints_and_confidences_moved():
    want = detector_rows(1, np.tile([50, 60, 0.9], (40, 5)))
    got = want + np.array([0, 0, 0, 0, 0.02, *[0.6, 0.8, 0] * 5], F32)
    result = detections({"y": want.T[None]}, {"y": got.T[None]})
    assert (result.score, result.figures["boxes_kept"]) == (100, 10)
    assert result.figures["confidence_shift"] == pytest.approx(2, abs=1e-3)
    assert result.figures["keypoint_shift"] == pytest.approx(100 / np.hypot(10, 10), abs=1e-2)
    assert "keypoints move" in result.concern


def test_a_mask_head_shows_how_far_its_masks_overlap():
    rows = {"y": detector_rows(3, np.tile(np.eye(8)[0], (40, 1))).T[None]}
    whole = np.ones((1, 8, 128, 128), F32)
    striped = whole * np.resize([1, -1], 128).astype(F32)
    result = detections(rows | {"masks": whole}, rows | {"masks": striped})
    assert (result.score, result.figures["mask_iou"], result.outputs) == (100, 50, ["y", "masks"])


def test_the_queries_of_rt_detr_have_no_objectness():
    want = detector_rows(3, np.zeros((40, 0))) / np.array([128] * 4 + [1] * 3, F32)
    got = want.copy()
    got[0, 4] = 0.01
    result = detections({"y": want[None]}, {"y": got[None]}, ops=["TopK", "Sigmoid"])
    assert [result.figures[f"boxes_{kind}"] for kind in ("kept", "lost", "new")] == [9, 1, 0]
