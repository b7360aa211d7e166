"""Verdicts and budgets against fresh data."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnxq
from benchmarks.promises import case
from onnxq.numerics.hits import Hits, flip_factors
from tests.evaluation.test_tasks import classifier, noisy
from tests.helpers import PLAIN, float_layers, quantize, run, run_rounding
from tests.nets import Net, fragile_chain, mlp, normal

DATA, UNSEEN = normal(128, 32), normal(4000, 32, seed=2)


def agreement(model, other):
    return 100 * np.mean(run(model, UNSEEN)[0].argmax(1) == run_rounding(other, UNSEEN)[0].argmax(1))


@given(st.integers(0, 999))
def test_the_top_class_changes_at_the_flip_factor(seed):
    want, error = np.random.default_rng(seed).normal(size=(2, 20, 5))
    factors = flip_factors(want, want + error)[:, None]
    for share, is_same in ((0.999, True), (1.001, False)):
        both = [(want + sign * share * factors * error).argmax(1) == want.argmax(1) for sign in (1, -1)]
        assert ((both[0] & both[1]) == is_same).all()


@pytest.mark.parametrize(
    ("samples", "classes", "noise"), [(12, 2, 0.2), (12, 10, 0.05), (128, 10, 0.02), (400, 100, 0.03)]
)
def test_near_misses_give_a_bound_that_holds_and_beats_counting(samples, classes, noise):
    random = np.random.default_rng(0)
    want = random.normal(size=(100, samples, classes))
    got = want + random.normal(0, noise, want.shape)
    matches = want.argmax(-1) == got.argmax(-1)
    lows = []
    for rows, factors in zip(matches, flip_factors(want, got), strict=True):
        near, counted = Hits(), Hits()
        for match, factor in zip(rows, factors, strict=True):
            near.add(match, factors=factor)
            counted.add(match)
        lows.append([near.interval().low, counted.interval().low])
    near, counted = np.transpose(lows)
    assert np.mean(near <= matches.mean()) >= 0.95
    assert near.mean() > counted.mean()


def test_twelve_samples_call_no_poor_classifier_good_and_a_fine_one_so():
    model = classifier("Identity")
    poor, fine = noisy(model, 0.08), noisy(model, 0.003)
    assert agreement(model, poor) < 94 < 99 < agreement(model, fine)
    draws = [normal(12, 32, seed=seed) for seed in range(20)]
    assert not any(onnxq.compare(model, poor, data, task="classify").verdict == "good" for data in draws)
    assert sum(onnxq.compare(model, fine, data, task="classify").verdict == "good" for data in draws) >= 14


def test_neighbours_that_a_large_pool_loses_are_not_good_among_few():
    net = Net()
    model = net.model(net.op("LayerNormalization", net.dense(net.input(["N", 32])), np.ones(32)))
    random = np.random.default_rng(0)
    clustered = np.float32(normal(5, 32)[random.integers(5, size=2000)] + 0.1 * normal(2000, 32, seed=3))
    other = noisy(model, 0.03)
    whole, few = (onnxq.compare(model, other, clustered[:count]) for count in (2000, 16))
    assert few.task.low < whole.task.score
    assert "good" not in (few.verdict, whole.verdict) or whole.task.score >= 90


@pytest.mark.parametrize("budget", [{"min_agreement": 96}, {"min_score": 96}, {"max_drop": 4}])
def test_a_budget_on_answers_holds_on_fresh_data(budget):
    model = fragile_chain()
    data = normal(384, 32)  # 128 samples seldom prove 96%
    labels = run(model, data)[0].argmax(1)
    result = quantize(model, data, task="classify", labels=labels, **budget, **PLAIN)
    assert agreement(model, result) >= 96
    assert len(float_layers(result)) < 8


def same_classes(fp32, quantized):
    return np.mean([a["y"].argmax() == b["y"].argmax() for a, b in zip(fp32, quantized, strict=True)])


def test_a_metric_gets_a_margin():
    model = fragile_chain()
    result = quantize(model, DATA, eval_data=normal(200, 32, seed=3), metric=same_classes, min_metric=0.93, **PLAIN)
    said = result.summary.comparison
    assert 0.93 <= said.metric_low < said.metric - 0.015
    assert agreement(model, result) >= 93


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"min_agreement": 99.9}, r"--min-agreement 99.9 takes at least 231 samples .* 128 are judged.* --data"),
        ({"min_score": 99, "task": "classify", "eval_data": DATA[:9]}, r"at least 23 samples .* --eval-data"),
        ({"min_metric": 0.99, "metric": same_classes}, r"at least 369 samples .* 16 are judged.* --eval-data"),
        ({"max_drop": 0, "labels": run(mlp(), DATA)[0].argmax(1)}, "no number of samples can prove"),
    ],
)
def test_a_budget_that_the_samples_cannot_prove_is_refused_with_their_number(options, words):
    with pytest.raises(onnxq.Error, match=words) as refusal:
        quantize(mlp(), DATA, **options, **PLAIN)
    assert not isinstance(refusal.value, onnxq.BudgetNotMet)


def test_a_gate_that_is_kept_but_not_proven_is_not_good():
    model, other = classifier(), noisy(classifier(), 0.001)
    assert onnxq.compare(model, other, DATA[:20], min_agreement=95).verdict == "good"
    result = onnxq.compare(model, other, DATA[:20], min_agreement=100)
    assert (result.passed, result.verdict) == (True, "doubtful")


def test_positions_with_no_label_are_left_out():
    model, other = mlp(), noisy(mlp(), 0.04)
    labels = np.where(np.arange(128) % 3, -100, run(model, DATA)[0].argmax(1))
    drop = 100 * np.mean((run(other, DATA)[0].argmax(1) != labels)[labels >= 0])
    result = onnxq.compare(model, other, DATA, labels=labels, max_drop=drop / 2)
    assert (result.accuracy.fp32, result.accuracy.drop, result.passed) == (100, pytest.approx(drop), False)
    with pytest.raises(onnxq.Error, match="got class -1, expected one from 0 to 31, or -100"):
        onnxq.compare(model, other, DATA, labels=np.maximum(labels, -1))


def test_a_part_of_the_study():
    cases = [case(seed) for seed in (0, 2, 5, 8, 9)]
    assert not any(one.breaks_a_promise for one in cases)
    assert {one.verdict for one in cases} >= {"good", "doubtful"}
    assert any(one.budget_holds for one in cases)


def test_a_large_job_takes_more_samples_only_until_its_score_is_proven(monkeypatch):
    monkeypatch.setattr("onnxq.pipeline.judging._SMALL_JOB", 0)
    model = classifier("Identity")
    said = [quantize(model, normal(128, 32, seed=seed), task="classify").summary.comparison for seed in range(4)]
    assert all(one.verdict == "good" and one.samples == 16 for one in said)
    assert any(16 < one.task.samples < 128 for one in said)
    assert agreement(model, quantize(model, DATA)) > 95
