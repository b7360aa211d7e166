"""A poor result leaves its few most harmful layers in float, and a good one pays nothing for that."""

import numpy as np
import pytest

import onnxq
from onnxq.evaluation.criteria import Criteria
from onnxq.evaluation.evaluator import Evaluator
from onnxq.graph.load import load
from onnxq.passes.perturb import InputError
from onnxq.passes.plan import Site
from onnxq.refine.measuring.harm import HarmMeter
from onnxq.runtime.opening import open_samples
from onnxq.runtime.ort_backends import Runtime
from onnxq.runtime.ort_session import Session
from tests.helpers import error_db, float_layers, quantize
from tests.nets import F32, Net, cnn, normal

FRAGILE = {"narrow3", "narrow9"}


def necked_cnn():
    """Twelve blocks. Two of the cheap layers read a huge channel that they ignore, where no factor can go."""
    net = Net()
    x = net.input(["N", 32, 6, 6])
    for index in range(12):
        weight = np.linalg.qr(net.weight(32, 32))[0]
        if f"narrow{index}" in FRAGILE:
            x = net.op("Concat", x, net.op("Mul", net.op("Slice", x, [0], [1], [1]), 60.0), net.op("Relu", x), axis=1)
            weight = np.hstack([weight, np.zeros((32, 33), F32)])
        x = net.op("Conv", x, weight[:, :, None, None], name=f"narrow{index}")
        wide = net.weight(32, 32, 3, 3, depth=9000)
        wide[:, :, 1, 1] += np.eye(32, dtype=F32)
        x = net.op("Conv", x, wide, pads=[1] * 4, name=f"wide{index}")
    return net.model(x)


def images(count, seed=1):
    return normal(count, 32, 6, 6, seed=seed)


@pytest.fixture(scope="module")
def rescued():
    return quantize(necked_cnn(), images(64))


def test_the_harmful_layers_are_found_and_named(rescued):
    model, unseen = necked_cnn(), images(64, seed=2)
    plain = quantize(model, images(64), max_float=0)
    assert not float_layers(plain)
    assert float_layers(rescued).keys() >= FRAGILE
    assert error_db(model, rescued, unseen) > error_db(model, plain, unseen) + 7
    share = sum(65 if name in FRAGILE else 32 for name in float_layers(rescued)) / (12 * 32 * 10 + 2 * 33)
    assert rescued.summary.to_json()["rescued_share"] == pytest.approx(100 * share)
    assert 100 * share <= 5
    assert all(name in str(rescued.summary) for name in [*FRAGILE, "--max-float"])


def test_the_limit_holds():
    result = quantize(necked_cnn(), images(64), max_float=1.7)
    assert len(float_layers(result)) == 1
    assert float_layers(result).keys() < FRAGILE


def test_an_included_layer_stays_int8():
    assert float_layers(quantize(necked_cnn(), images(64), include=["narrow3"])).keys() & FRAGILE == {"narrow9"}


def test_the_table_keeps_the_choice(rescued):
    assert float_layers(quantize(necked_cnn(), scales=rescued.table)) == float_layers(rescued)


def test_a_budget_decides_alone_and_sensitivity_ranks_every_layer():
    loose = quantize(necked_cnn(), images(64), min_sqnr=1)
    assert not float_layers(loose)
    assert loose.table["recipe"]["max_float"] == 0
    assert float_layers(quantize(necked_cnn(), images(64), min_sqnr=1, max_float=5)).keys() >= FRAGILE
    assert {layer.name for layer in onnxq.sensitivity(necked_cnn(), images(64)).layers[:2]} == FRAGILE


@pytest.fixture
def runs(monkeypatch):
    """A list that grows by one for each run of any model."""
    counted, real = [], Session.run
    monkeypatch.setattr(Session, "run", lambda *arguments: counted.append(1) or real(*arguments))
    return counted


def test_a_good_model_pays_nothing(runs):
    data, counts, models = normal(64, 3, 8, 8), [], []
    for limit in (0, 100):
        runs.clear()
        models.append(quantize(cnn(), data, max_float=limit).model)
        counts.append(len(runs))
    assert counts[0] == counts[1]
    assert models[0] == models[1]


@pytest.mark.parametrize("count", [3, 60, 300])
def test_harms_match_one_layer_at_a_time_from_far_fewer_runs(count, runs):
    """Orthogonal layers pass noise on unchanged, so each source's is its step squared over 12."""
    net = Net()
    x = net.input(["N", 64, 32])
    for index in range(count):
        x = net.op("MatMul", x, np.linalg.qr(net.weight(32, 32))[0], name=f"layer{index}")
    model, steps = load(net.model(x)), np.full(count, 0.02)
    steps[[1, count - 1]] = 0.3, 0.15
    samples = open_samples(normal(8, 64, 32), model, Runtime(), False)
    evaluator = Evaluator.of(model, samples, Runtime(), Criteria(), "evaluation")
    sources = [[InputError([Site(f"layer{index}", 0)], step)] for index, step in enumerate(steps)]
    runs.clear()
    noises = HarmMeter(model, sources, evaluator).measure(8).noises
    assert len(runs) < max(8 * count / 4, 40)
    true = steps**2 / 12
    assert noises.sum() == pytest.approx(true.sum(), rel=0.15)
    for start in (0, count - 2):  # past 256 sources, neighbours are measured together
        assert noises[start : start + 3].sum() == pytest.approx(true[start : start + 3].sum(), rel=0.2)


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"refine": "none", "max_float": 2}, "--max-float 2 does nothing"),
        ({"method": "max", "static_scales": True}, "--static-scales does nothing"),
        ({"target": "onnxruntime", "static_scales": True}, "--static-scales does nothing"),
    ],
)
def test_an_idle_option_is_not_silent(options, warning):
    assert any(one.startswith(warning) for one in quantize(cnn(), normal(16, 3, 8, 8), **options).summary.warnings)


@pytest.mark.parametrize("limit", [-1, 101, float("nan"), "5", True])
def test_a_limit_that_is_no_percentage_is_refused(limit):
    with pytest.raises(onnxq.Error, match="expected a percentage from 0 to 100"):
        onnxq.Recipe(max_float=limit)
