"""Whether the lower bound on SQNR, and budgets that were met, hold on fresh data."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

import onnxq

SAMPLES, FRESH_SAMPLES, GRAPHS = 128, 1000, 400
Shape = tuple[int, ...]


def _each_sample(values: np.ndarray, shape: Shape) -> np.ndarray:
    return values.reshape(-1, *[1] * (len(shape) - 1))


LIGHT_TAILS: dict[str, Callable[[np.random.Generator, Shape], np.ndarray]] = {
    "normal": lambda random, shape: random.normal(size=shape),
    "uniform": lambda random, shape: random.random(shape),
    "Laplace": lambda random, shape: random.laplace(size=shape),
    "sparse": lambda random, shape: random.normal(size=shape) * (random.random(shape) < 0.2),
}
HEAVY_TAILS: dict[str, Callable[[np.random.Generator, Shape], np.ndarray]] = {
    "Student's t, 3": lambda random, shape: random.standard_t(3, shape),
    "Student's t, 5": lambda random, shape: random.standard_t(5, shape),
    "log-normal": lambda random, shape: random.lognormal(size=shape),
    "log-normal gain": lambda random, shape: (
        random.normal(size=shape) * _each_sample(random.lognormal(0, 0.6, shape[0]), shape)
    ),
}
DISTRIBUTIONS = LIGHT_TAILS | HEAVY_TAILS


@dataclass(frozen=True)
class Case:
    """One random graph's figures, in dB."""

    distribution: str
    measured: float
    bound: float
    fresh: float
    budget: float
    fresh_under_budget: float | None
    """None where onnxq refused the budget."""


def random_graph(random: np.random.Generator) -> tuple[onnx.ModelProto, Shape]:
    """Two to six dense or convolutional layers, with random activations, gains, norms and residual connections."""
    is_conv, width, nodes, constants = random.random() < 0.5, int(random.choice([16, 32])), [], []
    shape = (width, 4, 4) if is_conv else (width,) if random.random() < 0.5 else (6, width)

    def op(kind: str, *inputs: str | np.ndarray, **attributes: object) -> str:
        names = [x if isinstance(x, str) else f"c{len(nodes)}_{index}" for index, x in enumerate(inputs)]
        for name, values in zip(names, inputs, strict=True):
            constants.extend([] if isinstance(values, str) else [numpy_helper.from_array(np.float32(values), name)])
        nodes.append(helper.make_node(kind, names, [f"t{len(nodes)}"], f"{kind}{len(nodes)}", **attributes))
        return nodes[-1].output[0]

    def layer(x: str) -> str:
        gain, bias = random.lognormal(0, random.choice([0, 0.7]), width), random.normal(0, 0.3, width)
        if not is_conv:
            return op("Add", op("MatMul", x, random.normal(size=(width, width)) * gain / width**0.5), bias)
        side = int(random.choice([1, 3]))
        weight = random.normal(size=(width, width, side, side)) * gain[:, None, None, None] / side / width**0.5
        return op("Conv", x, weight, bias, pads=[side // 2] * 4)

    x = "x"
    for _ in range(random.integers(1, 6)):
        y, kind = layer(x), random.choice(["Relu", "Relu", "LeakyRelu", "Tanh", "SiLU", "gate"])
        y = op("Mul", y, op("Sigmoid", y if kind == "SiLU" else layer(x))) if kind in ("SiLU", "gate") else op(kind, y)
        x = op("Add", x, y) if random.random() < 0.3 else y
        if not is_conv and random.random() < 0.2:
            x = op("LayerNormalization", x, np.ones(width))
    ends = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["N", *shape])] for name in ("x", layer(x))]
    graph = helper.make_graph(nodes, "random", *ends, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), shape


def case(seed: int) -> Case:
    """Quantize one graph by default and under a budget 1 dB over its bound, and score both without onnxq."""
    random, name = np.random.default_rng(seed), list(DISTRIBUTIONS)[seed % len(DISTRIBUTIONS)]
    model, shape = random_graph(random)
    data, fresh = (np.float32(DISTRIBUTIONS[name](random, (count, *shape))) for count in (SAMPLES, FRESH_SAMPLES))
    result = onnxq.quantize(model, data)
    said = result.summary.comparison
    budget = round(said.sqnr_low_db + 1, 1)
    try:
        under_budget = fresh_sqnr(model, onnxq.quantize(model, data, min_sqnr=budget).model, fresh)
    except onnxq.BudgetNotMet:
        under_budget = None
    return Case(name, said.sqnr_db, said.sqnr_low_db, fresh_sqnr(model, result.model, fresh), budget, under_budget)


def fresh_sqnr(fp32: onnx.ModelProto, quantized: onnx.ModelProto, samples: np.ndarray) -> float:
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    sessions = (ort.InferenceSession(model.SerializeToString(), options) for model in (fp32, quantized))
    want, got = (np.float64(session.run(None, {"x": samples})[0]) for session in sessions)
    return float(10 * np.log10(np.square(want).sum() / np.square(want - got).sum()))


def bounds(_: object = None) -> Iterator[dict[str, object]]:
    """400 random graphs, each calibrated on 128 samples and scored on 1,000 fresh ones. Gaps are medians."""
    cases = [case(seed) for seed in range(GRAPHS)]
    for label, names in (("light tails", LIGHT_TAILS), ("heavy tails", HEAVY_TAILS), ("all", DISTRIBUTIONS)):
        some = [one for one in cases if one.distribution in names]
        met = [one for one in some if one.fresh_under_budget is not None]
        yield {
            "data": label,
            "measured figure over 3 dB too high": _count(one.measured > one.fresh + 3 for one in some),
            "bound holds": _count(one.fresh >= one.bound for one in some),
            "fresh over bound": f"{np.median([one.fresh - one.bound for one in some]):.1f} dB",
            "met budget holds": _count(one.fresh_under_budget >= one.budget for one in met),
            "fresh over budget": f"{np.median([one.fresh_under_budget - one.budget for one in met]):.1f} dB",
        }


def _count(flags: Iterable[bool]) -> str:
    listed = list(flags)
    return f"{sum(listed)} of {len(listed)}"
