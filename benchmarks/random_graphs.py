"""Small random models with their data, of the kinds on which a verdict most easily goes wrong."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

Shape = tuple[int, ...]
Feed = dict[str, np.ndarray]
HEADS = ("raw", "raw", "one value", "two outputs", "masked", "state", "classify", "classify", "masked classes", "embed")
STEPS = 4
_WIDTHS = (32, 64)
_INPUT_LEVELS = ((0, 1), (0, 1), (0, 1), (48, 0.02), (1013, 8), (2000, 10), (0, 1e-3), (0, 300))
_OUTPUT_LEVELS = ((0, 1), (0, 1), (48, 0.02), (290, 1), (-5000, 30), (0, 1e-3), (3, 0.5))
"""Each is an offset and a spread."""


def _with_sample_gains(random: np.random.Generator, shape: Shape) -> np.ndarray:
    gains = random.lognormal(0, 0.6, shape[0]).reshape(-1, *[1] * (len(shape) - 1))
    return random.normal(size=shape) * gains


LIGHT_TAILS: dict[str, Callable[[np.random.Generator, Shape], np.ndarray]] = {
    "normal": lambda random, shape: random.normal(size=shape),
    "uniform": lambda random, shape: random.uniform(-2, 2, shape),
    "positive": lambda random, shape: 2 * random.random(shape),
    "Laplace": lambda random, shape: random.laplace(size=shape),
    "sparse": lambda random, shape: 2 * random.normal(size=shape) * (random.random(shape) < 0.2),
}
HEAVY_TAILS: dict[str, Callable[[np.random.Generator, Shape], np.ndarray]] = {
    "Student's t": lambda random, shape: random.standard_t(4, shape),
    "log-normal gain": _with_sample_gains,
}
DISTRIBUTIONS = LIGHT_TAILS | HEAVY_TAILS


@dataclass(frozen=True)
class RandomModel:
    """A model whose first output is `y`. With the head "state", `next_state` feeds `state`."""

    proto: onnx.ModelProto
    head: str
    distribution: str
    draw: Callable[[int], Feed]
    """That many new samples. With state, each is a sequence of steps."""

    @property
    def task(self) -> str:
        if "class" in self.head:
            return "classify"
        return "embed" if self.head == "embed" else "raw"


class _Builder:
    def __init__(self, random: np.random.Generator) -> None:
        self.random = random
        self.width = int(random.choice(_WIDTHS))
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def op(self, kind: str, *inputs: object, out: str | None = None, **attributes: object) -> str:
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        index = len(self.nodes)
        self.nodes.append(helper.make_node(kind, names, [out or f"t{index}"], f"{kind}{index}", **attributes))
        return self.nodes[-1].output[0]

    def dense(self, x: str, outputs: int | None = None) -> str:
        outputs = outputs or self.width
        weight = self.random.normal(size=(self.width, outputs)) * self._gains(outputs) / self.width**0.5
        return self.op("Add", self.op("MatMul", x, weight), self.random.normal(0, 0.3, outputs))

    def conv(self, x: str) -> str:
        side = self.pick((1, 3))
        weight = self.random.normal(size=(self.width, self.width, side, side)) / side / self.width**0.5
        weight *= self._gains(self.width)[:, None, None, None]
        return self.op("Conv", x, weight, self.random.normal(0, 0.3, self.width), pads=[side // 2] * 4)

    def body(self, x: str, is_conv: bool) -> str:
        """One to four layers, with random activations, norms and residual connections."""
        layer = self.conv if is_conv else self.dense
        for _ in range(self.random.integers(1, 5)):
            y = layer(x)
            kind = self.pick(("Relu", "Relu", "LeakyRelu", "Tanh", "SiLU", "gate"))
            if kind in ("SiLU", "gate"):
                y = self.op("Mul", y, self.op("Sigmoid", y if kind == "SiLU" else layer(x)))
            else:
                y = self.op(kind, y)
            x = self.op("Add", x, y) if self.random.random() < 0.4 else y
            if not is_conv and self.random.random() < 0.2:
                x = self.op("LayerNormalization", x, np.ones(self.width))
        return x

    def in_units(self, x: str, out: str) -> str:
        offset, spread = self.pick(_OUTPUT_LEVELS)
        return self.op("Add", self.op("Mul", x, spread), offset, out=out)

    def masked(self, logits: str) -> str:
        """With a large negative number wherever the input `allowed` is false."""
        low = self.pick((-1e4, -1e9))
        if self.random.random() < 0.5:
            return self.op("Where", "allowed", logits, low, out="y")
        return self.op("Add", logits, self.op("Where", "allowed", 0, low), out="y")

    def _gains(self, count: int) -> np.ndarray:
        return self.random.lognormal(0, self.pick((0, 0.5)), count)

    def _constant(self, values: object) -> str:
        self.constants.append(numpy_helper.from_array(np.float32(values), f"c{len(self.constants)}"))
        return self.constants[-1].name


def random_model(random: np.random.Generator) -> RandomModel:
    net = _Builder(random)
    width = net.width
    head = net.pick(HEADS)
    distribution = net.pick(list(DISTRIBUTIONS))
    offset, spread = net.pick(_INPUT_LEVELS)
    shape = net.pick(((width,), (6, width), (width, 3, 3))) if head in ("raw", "two outputs") else (width,)
    inputs = {"x": shape}
    x = "x" if (offset, spread) == (0, 1) else net.op("Mul", net.op("Sub", "x", offset), 1 / spread)
    x = net.body(x, is_conv=len(shape) == 3)
    last = net.conv if len(shape) == 3 else net.dense
    if head == "state":
        inputs["state"] = shape
        kept = net.pick((0.5, 0.9))
        update = net.op("Tanh", net.op("Add", net.dense(x), net.dense("state")))
        x = net.op("Add", net.op("Mul", "state", kept), net.op("Mul", update, 1 - kept), out="next_state")
    if head.startswith("masked"):
        inputs["allowed"] = shape
        net.masked(last(x))
    elif head == "classify":
        net.op(net.pick(("Softmax", "Identity")), net.dense(x, net.pick((2, 10, 32))), out="y")
    elif head == "embed":
        net.op("LayerNormalization", last(x), np.ones(width), random.normal(0, net.pick((0, 3)), width), out="y")
    else:
        net.in_units(net.dense(x, 1) if head == "one value" else last(x), "y")
    if head == "two outputs":
        net.in_units(last(net.body(x, is_conv=len(shape) == 3)), "z")
    always_allowed = random.random(width) < 0.7 if random.random() < 0.5 else None

    def draw(count: int) -> Feed:
        leading = (count, STEPS) if head == "state" else (count,)
        feed = {"x": np.float32(offset + spread * DISTRIBUTIONS[distribution](random, (*leading, *shape)))}
        if "allowed" in inputs:
            allowed = random.random((count, width)) < 0.7
            feed["allowed"] = allowed if always_allowed is None else np.tile(always_allowed, (count, 1))
        return feed

    outputs = ["y", *{"two outputs": ["z"], "state": ["next_state"]}.get(head, [])]
    return RandomModel(_model(net, inputs, outputs), head, distribution, draw)


def _model(net: _Builder, inputs: dict[str, Shape], outputs: list[str]) -> onnx.ModelProto:
    given = [
        helper.make_tensor_value_info(name, TensorProto.BOOL if name == "allowed" else TensorProto.FLOAT, ["N", *shape])
        for name, shape in inputs.items()
    ]
    returned = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
    graph = helper.make_graph(net.nodes, "random", given, returned, net.constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return onnx.shape_inference.infer_shapes(model)
