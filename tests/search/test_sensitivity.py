"""Ranking layers, and meeting a budget."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxq
from tests.helpers import PLAIN, cli, error_db, float_layers, quantize, run
from tests.nets import Net, cnn, fragile_chain, mlp, normal, sentences, transformer, with_control_flow

DATA, UNSEEN = normal(128, 32), normal(64, 32, seed=2)
MORE_DATA = normal(256, 32)  # with fewer, one clipped sample among those set aside widens a budget's margin
MAX = onnxq.Recipe(**PLAIN)


@pytest.mark.parametrize("fragile", [1, 4, 7])
def test_the_fragile_layer_ranks_first_and_is_reverted_alone(fragile):
    model = fragile_chain(fragile)
    first = onnxq.sensitivity(model, DATA, MAX).layers[0]
    assert first.name == f"layer{fragile}"
    assert first.activation_sqnr_db < 20 < 40 < first.weight_sqnr_db
    assert first.multiply_add_percent == pytest.approx(100 * 33 / (33 + 7 * 32))
    result = quantize(model, MORE_DATA, min_sqnr=25, **PLAIN)
    assert list(float_layers(result)) == [first.name]
    assert error_db(model, result, UNSEEN) > 25


@pytest.mark.parametrize(
    ("model", "data"),
    [(fragile_chain(), DATA), (transformer(), sentences(16)), (with_control_flow("Loop"), normal(16, 4, 32))],
    ids=["chain", "transformer", "loop"],
)
def test_each_figure_is_that_of_quantizing_only_that_layer(model, data):
    ranking = onnxq.sensitivity(model, data, MAX, eval_data=data).layers
    assert [one.sqnr_db for one in ranking] == sorted(one.sqnr_db for one in ranking)
    for layer in ranking:
        alone = quantize(model, data, exclude="*", include=layer.members, eval_data=data, **PLAIN)
        assert layer.sqnr_db == pytest.approx(alone.summary.comparison.sqnr_db, abs=0.05)


def test_layers_that_share_a_quantizer_are_one_group():
    ranking = onnxq.sensitivity(transformer(), sentences(32)).layers
    assert sorted(one.members for one in ranking) == [["down"], ["project"], ["query", "key", "value"], ["up"]]


def test_other_rankings():
    model, labels = fragile_chain(), run(fragile_chain(), UNSEEN)[0].argmax(1)

    def closeness(want, got):
        return -max(np.abs(a["y"] - b["y"]).max() for a, b in zip(want, got, strict=True))

    for how in ({"rank_by": "agreement"}, {"rank_by": "accuracy", "labels": labels}, {"metric": closeness}):
        assert onnxq.sensitivity(model, DATA, MAX, eval_data=UNSEEN, **how).layers[0].name == "layer4"
    result = quantize(model, DATA, eval_data=UNSEEN, metric=closeness, min_metric=-1, **PLAIN)
    assert np.abs(run(model, UNSEEN)[0] - run(result.model, UNSEEN)[0]).max() <= 1
    result = quantize(model, MORE_DATA, labels=run(model, MORE_DATA)[0].argmax(1), max_drop=10, **PLAIN)
    assert list(float_layers(result)) == ["layer4"]
    result = quantize(model, DATA, eval_data=UNSEEN, labels=labels, max_drop=10, **PLAIN)
    assert (run(result.model, UNSEEN)[0].argmax(1) == labels).mean() >= 0.9


@pytest.mark.parametrize(
    "options", ["", "--method kl", "--eval-data d.npy", "--include s* --exclude second", "--target onnxruntime"]
)
def test_the_recipe_rebuilds_the_same_file(folder, options):
    np.save("d.npy", normal(64, 3, 8, 8))
    cli("quantize m.onnx --data d.npy --json first.json --min-sqnr 1", options)
    first = json.loads(Path("first.json").read_text())
    budget = first["comparison"]["outputs"][0]["sqnr_low_db"] + 1
    cli("quantize m.onnx --data d.npy -o met.onnx --json met.json --min-sqnr", budget, options)
    met = json.loads(Path("met.json").read_text())
    assert met["comparison"]["outputs"][0]["sqnr_low_db"] >= budget
    assert 0 < met["int8_share"] < first["int8_share"]
    cli("quantize m.onnx --data d.npy -o again.onnx --recipe met.recipe.toml")
    assert Path("again.onnx").read_bytes() == Path("met.onnx").read_bytes()


def test_a_budget_is_judged_on_samples_set_aside():
    summary = quantize(cnn(), normal(64, 3, 8, 8), min_sqnr=10, **PLAIN).summary
    assert (summary.judged_on, summary.calibration_samples, summary.comparison.samples) == ("set aside", 56, 8)


@pytest.mark.parametrize(("gain_db", "most_in_float"), [(0.7, 7), (1.2, 8)])
def test_a_budget_holds_where_the_samples_set_aside_flatter(gain_db, most_in_float):
    """Eight small layers make a unit of noise each, and a large one makes five."""
    net = Net()
    wide, narrow = net.input(["N", 256], "wide"), [net.input(["N", 32], f"x{index}") for index in range(8)]
    branches = [net.op("Mul", net.dense(wide, 256, name="large"), 1.9), *(net.dense(x) for x in narrow)]
    model = net.model(net.op("Sum", net.op("Mul", net.input(["N", 32], "signal"), 20.0), *branches))
    data, unseen = (
        {x.name: normal(256, 256 if x.name == wide else 32, seed=seed + i) for i, x in enumerate(model.graph.input)}
        for seed in (0, 20)
    )
    data["signal"][7::8] *= 1.2
    unseen = {name: np.clip(values, -3.5, 3.5) for name, values in unseen.items()}
    budget = quantize(model, data, min_sqnr=1, **PLAIN).summary.comparison.sqnr_db + gain_db
    result = quantize(model, data, min_sqnr=budget, **PLAIN)
    assert error_db(model, result, unseen) > budget - 0.3
    assert "large" not in float_layers(result)
    assert len(float_layers(result)) <= most_in_float


@pytest.mark.parametrize("seed", [0, 40, 80])
def test_a_budget_has_a_margin_where_samples_differ(seed):
    """Thirty-two small layers make a unit of noise each, so the search could stop within 0.2 dB of any limit."""
    net = Net()
    wide, narrow = net.input(["N", 1024], "wide"), net.input(["N", 32], "narrow")
    branches = [net.op("Mul", net.dense(wide, 1024, name="large"), 1.9)]
    branches += [net.dense(net.op("Mul", narrow, 1 + index / 997)) for index in range(32)]
    model = net.model(net.op("Sum", net.op("Mul", net.input(["N", 32], "signal"), 200.0), *branches))
    data = {x.name: normal(128, 1024 if x.name == wide else 32, seed=seed + i) for i, x in enumerate(model.graph.input)}
    data["signal"][::4] *= 2
    data["signal"][7::8] *= 1.6
    confirming = {name: values[::2] for name, values in data.items()}
    budget = error_db(model, quantize(model, data, min_sqnr=1, **PLAIN), confirming) + 0.5
    assert error_db(model, quantize(model, data, min_sqnr=budget, **PLAIN), confirming) > budget + 0.3


def test_a_budget_that_cannot_be_met(folder):
    onnx.save(fragile_chain(), "m.onnx")
    np.save("d.npy", DATA)
    assert "At best, with 1 layer(s) in INT8, SQNR of 'y' is" in cli(
        "quantize m.onnx --data d.npy --min-sqnr 90", status=1
    )
    assert sorted(path.name for path in folder.iterdir()) == ["d.npy", "m.onnx"]


def test_the_weights_part_counts_the_bias_that_offsets_it():
    """Inputs far from zero magnify a weight's rounding, and bias correction takes that out again."""
    recipe = onnxq.Recipe(method="max", refine="fast", weight_bits=5)
    (layer,) = onnxq.sensitivity(mlp(1), normal(256, 32) + 20, recipe).layers
    assert layer.weight_sqnr_db == pytest.approx(layer.own_sqnr_db, abs=3)


@pytest.mark.parametrize("seed", range(3))
def test_the_weights_and_the_inputs_parts_add_up_under_bias_correction(seed):
    """An input that mostly holds one value is rounded the same way each time. That is no fault of the weight's."""
    random = np.random.default_rng(seed)
    data = np.where(random.random((512, 32)) < 0.9, 0.4, random.uniform(-127, 127, (512, 32))).astype(np.float32)
    data[:8] = 127 * random.choice([-1, 1], (8, 32))
    recipe = onnxq.Recipe(method="max", refine="fast", remainder="fp32")
    net = Net(seed=seed)
    levels = random.integers(-127, 128, (32, 32)) + random.uniform(-0.05, 0.05, (32, 32))
    levels[0] = 127
    model = net.model(net.op("MatMul", net.input(["N", 32]), levels / 127))
    (layer,) = onnxq.sensitivity(model, data, recipe).layers
    own, weight, activation = (
        10 ** (-db / 10) for db in (layer.own_sqnr_db, layer.weight_sqnr_db, layer.activation_sqnr_db)
    )
    assert weight + activation == pytest.approx(own, rel=0.15)


def test_padding_does_not_count_in_the_own_error_of_attention():
    net = Net()
    x, _ = net.input(["N", 6, 32]), net.input(["N", 6], "mask")
    heads = net.op("Reshape", x, [0, 0, 2, 16])
    queries, keys = (net.op("Transpose", heads, perm=order) for order in ([0, 2, 1, 3], [0, 2, 3, 1]))
    model = net.model(net.op("Relu", net.op("MatMul", queries, keys, name="scores")))
    mask = np.tile(np.float32([1, 1, 1, 1, 0, 0]), (16, 1))
    data, recipe = {"x": normal(16, 6, 32), "mask": mask}, onnxq.Recipe(include=["scores"], **PLAIN)
    unseen = data | {"x": data["x"] * (50 - 49 * mask[..., None])}  # the padding is clipped, and nothing else
    masked, whole = (
        onnxq.sensitivity(model, data, recipe, eval_data=unseen, output_mask=name).layers[0] for name in ("mask", None)
    )
    assert whole.own_sqnr_db < 3 < 30 < masked.own_sqnr_db
