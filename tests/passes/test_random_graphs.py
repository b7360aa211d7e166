"""Any valid graph gives a valid model that passes `check`, stays near FP32, and is the same every time."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import error_db, quantize, run, sqnr
from tests.nets import F32, Net, normal

# Each keeps the shape [N, 16, 4, 4]. `a` and `b` are earlier tensors, perhaps the same one.
STEPS = {
    "conv": lambda n, a, b: n.conv(a, 16, 16),
    "pointwise": lambda n, a, b: n.conv(a, 16, 16, 1),
    "depthwise": lambda n, a, b: n.conv(a, 16, 16, group=16),
    "block": lambda n, a, b: n.op("Relu", n.batch_norm(n.conv(a, 16, 16), 16, spread=4)),
    "residual": lambda n, a, b: n.op("Add", n.conv(a, 16, 16), b),
    "padded": lambda n, a, b: n.conv(n.op("Pad", a, [0, 0, 1, 1] * 2), 16, 16, pads=[0] * 4),
    "concat": lambda n, a, b: n.conv(n.op("Concat", a, b, axis=1), 32, 16, 1),
    "upsample": lambda n, a, b: n.op(
        "ConvTranspose", n.op("MaxPool", a, kernel_shape=[2, 2], strides=[2, 2]), n.weight(16, 16, 2, 2), strides=[2, 2]
    ),
    "resize": lambda n, a, b: n.op("Resize", n.op("AveragePool", a, kernel_shape=[3, 3]), "", F32([1, 1, 2, 2])),
    "gate": lambda n, a, b: n.op("Mul", a, n.op("Sigmoid", n.conv(n.op("GlobalAveragePool", b), 16, 16, 1))),
    "dense": lambda n, a, b: n.op(
        "Transpose",
        n.op("Add", n.dense(n.op("Transpose", a, perm=[0, 2, 3, 1]), 16, 16), n.weight(16)),
        perm=[0, 3, 1, 2],
    ),
    "tokens": lambda n, a, b: n.op(
        "Reshape",
        n.dense(n.op("LayerNormalization", n.op("Reshape", a, [0, 16, 16]), 1 + n.weight(16), n.weight(16)), 16, 16),
        [0, 16, 4, 4],
    ),
    "norm": lambda n, a, b: n.batch_norm(a, 16),
    "scale": lambda n, a, b: n.op("Mul", a, 1 + n.weight(16, 1, 1)),
    "shift": lambda n, a, b: n.op("Add", n.weight(16, 1, 1), a),
    "add": lambda n, a, b: n.op("Add", a, b),
    "silu": lambda n, a, b: n.op("Mul", a, n.op("Sigmoid", a)),
    "clip": lambda n, a, b: n.op("Clip", a, 0.0, 6.0),
    **{op: lambda n, a, b, op=op: n.op(op, a) for op in ("Relu", "LeakyRelu", "Tanh", "Identity")},
}
RECIPES = [{}, {"method": "mse"}, {"target": "tensorrt8"}, {"target": "onnxruntime"}, {"per_tensor_weights": True}]
steps = st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(1, 3), st.integers(1, 4)), max_size=9)


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
@settings(max_examples=12)
@given(steps=steps, seed=st.integers(0, 999), opset=st.sampled_from([17, 18, 20]))
def test_random_graphs(recipe, steps, seed, opset):
    net = Net(opset, seed)
    tensors = [net.input(["N", 16, 4, 4])]
    tensors.append(net.op("Relu", net.conv(tensors[0], 16, 16)))
    for kind, *back in steps:
        tensors.append(STEPS[kind](net, *(tensors[-min(distance, len(tensors))] for distance in back)))
    unread = [name for name in tensors if all(name not in node.input for node in net.nodes)]
    model = net.model(*(net.conv(name, 16, 16, 1) if seed % 2 else net.op("Neg", name) for name in unread[:-1]),
                      net.conv(unread[-1], 16, 16, 1), net.conv(tensors[1], 16, 16, 1))  # fmt: skip
    data = normal(48, 16, 4, 4, seed=seed)
    result = quantize(model, data, **recipe)
    assert error_db(model, result, normal(16, 16, 4, 4, seed=1000)) > 20
    if seed % 4 == 0:  # each repeat doubles the time
        assert quantize(model, data[::-1], **recipe).model.SerializeToString() == result.model.SerializeToString()


@pytest.mark.parametrize("seed", range(24))
def test_a_plain_session_is_as_good_on_random_graphs(seed):
    net = Net(17, seed)
    usual = net.weight
    net.weight = lambda *shape, **depth: usual(*shape, **depth) * F32(net.random.choice([1, 0.02]) if shape[1:] else 1)
    tensors = [net.input(["N", 16, 4, 4])]
    for kind in ("conv", *net.random.choice(list(STEPS), 6), "concat", "Tanh"):
        tensors.append(STEPS[kind](net, tensors[-1], tensors[net.random.integers(len(tensors))]))
    model, data = net.model(tensors[-1]), np.abs(normal(48, 16, 4, 4, seed=seed))
    result = quantize(model, data[:32], method="max", target="tensorrt" if seed % 3 else "onnxruntime")
    plain_db = sqnr(run(model, data[32:])[0], run(result.model, data[32:], exact=False)[0])
    assert plain_db > error_db(model, result, data[32:]) - 1
