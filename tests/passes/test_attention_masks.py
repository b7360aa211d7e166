"""Every exporter's mask gives the same outputs in the one form, and TensorRT fuses that over a range of lengths."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnxq
from onnxq.graph.load import load
from onnxq.options.settings import default_settings
from onnxq.passes.prepare import prepare
from onnxq.runtime.ort_backends import Runtime
from tests.helpers import layer_formats, ops, quantize, rows, run, run_rounding, sqnr
from tests.nets import F32, Net, normal

LEAST = np.finfo(F32).min
HEADS, HEAD = 2, 32
WIDTH = HEADS * HEAD


def added(fill):
    return lambda net, scores, visible: net.op("Add", scores, net.op("Where", visible, F32(0), F32(fill)))


def multiplied(net, scores, visible):
    return net.op("Add", net.op("Mul", net.op("Sub", 1.0, net.op("Cast", visible, to=1)), LEAST), scores)


def filled(fill):
    return lambda net, scores, visible: net.op("Where", net.op("Not", visible), F32(fill), scores)


def twice(net, scores, visible):
    """As GPT-2 does: one mask replaces the scores, and another is added."""
    return added(LEAST)(net, net.op("Where", visible, scores, LEAST), net.op("Transpose", visible, perm=[0, 1, 3, 2]))


def clamped(net, scores, visible):
    return net.op("Max", added(-np.inf)(net, scores, visible), LEAST)


def with_positions(net, scores, visible):
    slopes = net.op("Mul", net.op("Cast", visible, to=1), F32([1, -2]).reshape(HEADS, 1, 1))
    return net.op("Add", added(LEAST)(net, scores, visible), slopes)


def heads_joined(net, scores, visible):
    """As BART does: the Softmax sees the batch and the heads as one axis."""
    masked = added(LEAST)(net, scores, visible)
    return net.op("Reshape", net.op("Reshape", masked, net.op("Shape", masked)), net.op("Shape", scores))


# How the scores are masked, and whether IsNaN and Where follow the Softmax.
FORMS = {
    "eager": (added(LEAST), False),
    "older eager": (multiplied, False),
    "a billion": (added(-1e9), False),
    "dynamo": (added(LEAST), True),
    "TorchScript's SDPA": (added(-np.inf), True),
    "filled": (filled(LEAST), False),
    "filled with less": (filled(-1e5), False),
    "filled with infinity": (filled(-np.inf), True),
    "twice": (twice, True),
    "clamped": (clamped, False),
    "with positions": (with_positions, False),
    "reshaped": (heads_joined, False),
    "no mask": (lambda net, scores, visible: scores, True),
}


def encoder(mask, is_guarded, tokens="T", blocks=2, cached=False):
    net = Net(18)
    x = net.input(["N", tokens, WIDTH])
    visible = net.input(["N", 1, tokens, "keys" if cached else tokens], "visible", bool)

    def by_head(values):
        return net.op("Transpose", net.op("Reshape", values, [0, 0, HEADS, HEAD]), perm=[0, 2, 1, 3])

    for block in range(blocks):
        query, key, value = (by_head(net.dense(x, WIDTH, WIDTH)) for _ in range(3))
        if cached:
            key, value = (
                net.op("Concat", net.input(["N", HEADS, "past", HEAD], f"{name}{block}"), new, axis=2)
                for name, new in (("keys", key), ("values", value))
            )
        columns = net.op("Transpose", key, perm=[0, 1, 3, 2])
        scores = net.op("Mul", net.op("MatMul", query, columns, name=f"scores{block}"), HEAD**-0.5)
        weights = net.op("Softmax", mask(net, scores, visible))
        if is_guarded:
            weights = net.op("Where", net.op("IsNaN", weights), F32(0), weights)
        mixed = net.op("Transpose", net.op("MatMul", weights, value, name=f"mixing{block}"), perm=[0, 2, 1, 3])
        x = net.op("Add", x, net.dense(net.op("Reshape", mixed, [0, 0, WIDTH]), WIDTH, WIDTH))
    return net.model(x)


def feed(seed, tokens=8, count=2, hides=0.5):
    """Some queries see no key at all."""
    random = np.random.default_rng(seed)
    visible = random.random((count, 1, tokens, tokens)) >= hides
    visible[:, :, random.integers(tokens)] = not hides
    return {"x": normal(count, tokens, WIDTH, seed=seed), "visible": visible}


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=4)
@given(seed=st.integers(0, 999), tokens=st.integers(1, 9))
def test_outputs_stay_the_same_also_in_rows_that_are_wholly_masked(form, seed, tokens):
    model, inputs = encoder(*FORMS[form]), feed(seed, tokens)
    prepared = prepare(load(model), default_settings("tensorrt"))
    assert "IsNaN" not in {node.op for node in prepared.nodes()}
    (got,) = Runtime().open(prepared).run(inputs).values()
    np.testing.assert_allclose(got, run(model, inputs)[0], atol=2e-5, equal_nan=False)


@pytest.mark.parametrize("form", ["eager", "dynamo", "TorchScript's SDPA", "twice"])
def test_a_mask_that_calibration_never_saw_is_right_in_fp16(form):
    model, unseen = encoder(*FORMS[form]), feed(9)
    result = quantize(model, [feed(seed, hides=0) for seed in range(4)], format="fp16")
    assert sqnr(run(model, unseen)[0], run_rounding(result, unseen)[0]) > 50


def test_a_mask_that_comes_as_an_input_may_hold_any_value():
    model = encoder(lambda net, scores, _: net.op("Add", scores, net.input(["N", 1, "T", "T"], "bias")), True, blocks=1)
    biases = [[-np.inf] * 4, [LEAST, -np.inf, LEAST, -np.inf], [-2e4, -2e4, -3e4, -2e4], [5, -np.inf, 0, -1]]
    inputs = feed(1, 4, count=1) | {"bias": F32(biases)[None, None]}
    (got,) = Runtime().open(prepare(load(model), default_settings("tensorrt"))).run(inputs).values()
    np.testing.assert_allclose(got, run(model, inputs)[0], atol=2e-3, equal_nan=False)


def test_the_layers_share_one_mask_and_the_cpus_file_keeps_its_own():
    net_mask = {}

    def shared(net, scores, visible):
        if net not in net_mask:
            net_mask[net] = net.op("Where", visible, F32(0), LEAST)
        return net.op("Add", scores, net_mask[net])

    model, data = encoder(shared, True, blocks=3), [feed(seed) for seed in range(4)]
    assert ops(quantize(model, data, method="max").model).count("ReduceMax") == 1
    assert "ReduceMax" not in ops(quantize(model, data, method="max", target="onnxruntime").model)


def planned(result):
    pytest.importorskip("tensorrt_rtx")
    return onnxq.check(result.model, build=True).kernels.attention


@pytest.mark.parametrize("form", ["older eager", "dynamo", "TorchScript's SDPA", "filled", "twice"])
def test_it_is_fused_in_fp16_over_a_range_of_lengths(form):
    data = onnxq.Data([feed(seed) for seed in range(4)], dim=["T=1:128", "N=1:8"])
    assert planned(quantize(encoder(*FORMS[form]), data, method="max")) == {"fp16": 2}


def test_it_is_fused_with_a_cache():
    def step(past, tokens):
        cache = {f"{name}0": normal(1, HEADS, past, HEAD) for name in ("keys", "values")}
        return {"x": normal(1, tokens, WIDTH), "visible": np.ones((1, 1, tokens, past + tokens), bool)} | cache

    model = encoder(*FORMS["dynamo"], blocks=1, cached=True)
    assert planned(quantize(model, [step(0, 8), step(8, 1), step(9, 1), step(0, 3)], method="max")) == {"fp16": 1}


@pytest.mark.parametrize(
    ("form", "layer_format"), [("dynamo", "int8"), ("dynamo", "fp8"), ("TorchScript's SDPA", "fp8")]
)
def test_quantized_attention_is_fused_too(form, layer_format):
    model, data = encoder(*FORMS[form], tokens=32, blocks=1), [feed(seed, 32) for seed in range(4)]
    result = quantize(model, data, method="max", format=layer_format)
    assert layer_formats(result)["scores0"] == layer_format
    assert planned(result) == {layer_format: 1}
    assert sqnr(run(model, feed(9, 32))[0], run(result.model, feed(9, 32))[0]) > 20


def test_attention_that_zeroes_rows_is_int8_only_on_request_and_then_keeps_the_tensors_that_tables_name():
    model = encoder(*FORMS["TorchScript's SDPA"], tokens=32, blocks=1)
    data = onnxq.Data([feed(seed, 32) for seed in range(4)], dim="N=1:8")
    assert planned(quantize(model, data, method="max")) == {"fp16": 1}
    forced = quantize(model, data, method="max", include=["scores0", "mixing0"])
    assert layer_formats(forced)["mixing0"] == "int8"
    assert rows(forced).keys() <= {"x", *(name for node in model.graph.node for name in node.output)}
