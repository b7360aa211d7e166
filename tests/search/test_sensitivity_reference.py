"""Sensitivity's figures, against a numpy simulation that quantizes one layer at a time."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import onnxq
from tests.helpers import constants, named, run, spread_db, sqnr
from tests.nets import Net, mlp, normal

# The layers' own errors come from the first runs only. With a fixed batch, one run holds all the evaluation samples.
BATCH = 64


def fake_quantize(values, limit):
    """Symmetric int8, as QuantizeLinear and DequantizeLinear define it."""
    step = np.float32(limit / 127)
    return np.clip(np.rint(values / step), -128, 127) * step


def relu(values):
    return np.maximum(values, 0)


@dataclass
class Layer:
    """A Gemm with transB, or a Conv that keeps the size. The weight's first axis is the output channel."""

    weight: np.ndarray
    bias: np.ndarray

    def __call__(self, x, input_limit=None, int8_weight=False):
        x, weight = x if input_limit is None else fake_quantize(x, input_limit), self.weight
        if int8_weight:
            weight = fake_quantize(weight, np.abs(weight).max(tuple(range(1, weight.ndim)), keepdims=True))
        if weight.ndim == 2:
            return x @ weight.T + self.bias
        pad = weight.shape[2] // 2
        windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)]), weight.shape[2:], (2, 3))
        return np.einsum("nchwij,ocij->nohw", windows, weight, optimize=True) + self.bias[:, None, None]

    def multiply_adds(self, x):
        return self(x).size * self.weight[0].size


class Simulation:
    """`wiring(apply, x)` computes the model's output, and calls `apply(name, tensor)` for each layer."""

    def __init__(self, model, wiring):
        stored, self.wiring = constants(model), wiring
        names = [node.name for node in model.graph.node if node.op_type in ("Conv", "Gemm")]
        self.layers = {name: Layer(*(stored[x] for x in named(model, name).input[1:])) for name in names}

    def output(self, x, limits):
        """With the layers in `limits` quantized, each with that range for its input."""
        return self.wiring(lambda name, tensor: self.layers[name](tensor, limits.get(name), name in limits), x)

    def inputs(self, x):
        """Of each layer, in FP32."""
        seen = {}
        self.wiring(lambda name, tensor: self.layers[name](seen.setdefault(name, tensor)), x)
        return seen

    def own_sqnr(self, inputs, limits, int8_input=True, int8_weight=True):
        """At the outputs of the layers in `limits`, taken together."""
        exact = [self.layers[name](inputs[name]) for name in limits]
        got = [self.layers[name](inputs[name], limits[name] if int8_input else None, int8_weight) for name in limits]
        return sqnr(*(np.concatenate([one.ravel() for one in outputs]) for outputs in (exact, got)))


def mlp_wiring(apply, x):
    return apply("fc2", relu(apply("fc1", relu(apply("fc0", x)))))


def forked_cnn():
    """`wide` and `narrow` read one tensor, and so share a quantizer."""
    net = Net()
    x = net.op("Relu", net.conv(net.input([BATCH, 3, 8, 8]), 3, 16, name="stem"))
    x = net.op("Mul", net.conv(x, 16, 24, name="wide"), net.op("Tanh", net.conv(x, 16, 24, 1, name="narrow")))
    return net.model(net.conv(x, 24, 16, 1, name="head"))


def cnn_wiring(apply, x):
    x = relu(apply("stem", x))
    return apply("head", apply("wide", x) * np.tanh(apply("narrow", x)))


CASES = {
    "mlp": (lambda: mlp(batch=BATCH, width=64), mlp_wiring, (64,), [("fc0",), ("fc1",), ("fc2",)]),
    "cnn": (forked_cnn, cnn_wiring, (3, 8, 8), [("stem",), ("narrow", "wide"), ("head",)]),
}


# onnxq reads a percentile from a histogram, so its range is not exactly numpy's, and values round differently.
@pytest.mark.parametrize(("method", "percentile", "within_db"), [("max", 100, 0.01), ("percentile", 99, 0.05)])
@pytest.mark.parametrize("kind", CASES)
def test_every_figure_is_the_simulations(kind, method, percentile, within_db):
    build, wiring, shape, groups = CASES[kind]
    model, data, unseen = build(), normal(4 * BATCH, *shape), normal(BATCH, *shape, seed=2)
    recipe = onnxq.Recipe(method=method, percentile=percentile, remainder="fp32")
    ranking = onnxq.sensitivity(model, None, recipe, stats=onnxq.calibrate(model, data), eval_data=unseen)

    simulation = Simulation(model, wiring)
    exact, calibration, inputs = simulation.output(unseen, {}), simulation.inputs(data), simulation.inputs(unseen)
    assert sqnr(run(model, unseen)[0], exact) > 100
    limits = {name: np.percentile(np.abs(values), percentile) for name, values in calibration.items()}
    work = {name: layer.multiply_adds(inputs[name]) for name, layer in simulation.layers.items()}

    found, output_db = {tuple(sorted(row.members)): row for row in ranking.layers}, {}
    assert found.keys() == set(groups)
    for group, row in found.items():
        own = {name: limits[name] for name in group}
        output_db[group] = spread_db(exact, simulation.output(unseen, own))
        expected = {
            "sqnr_db": output_db[group],
            "own_sqnr_db": simulation.own_sqnr(inputs, own),
            "weight_sqnr_db": simulation.own_sqnr(inputs, own, int8_input=False),
            "activation_sqnr_db": simulation.own_sqnr(inputs, own, int8_weight=False),
        }
        assert {key: getattr(row, key) for key in expected} == pytest.approx(expected, abs=within_db), group
        # The grid reaches one step further below zero than above it, and the share is counted from that end.
        clipped = 100 * np.mean(np.abs(calibration[group[0]]) > limits[group[0]] * 128 / 127)
        assert row.clipped_percent == pytest.approx(clipped, abs=0.02), group
        assert row.multiply_add_percent == pytest.approx(100 * sum(map(work.get, group)) / sum(work.values())), group

    assert list(found) == sorted(groups, key=output_db.get)
    assert ranking.together.sqnr_db == pytest.approx(spread_db(exact, simulation.output(unseen, limits)), abs=0.05)
    assert ranking.samples == len(unseen)
