"""Models that are already quantized, and saved scales applied to new weights."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime import quantization as ort_quantization

import onnxq
from tests.helpers import (
    PLAIN,
    all_nodes,
    cli,
    constants,
    error_db,
    float_layers,
    inner_values,
    makers,
    ops,
    quantize,
    rows,
    run,
    scales,
    sqnr,
    with_constants,
)
from tests.nets import F32, Net, cnn, mlp, mobile_block, normal, pair, sentences, transformer

IMAGES, UNSEEN = normal(32, 3, 8, 8), normal(16, 3, 8, 8, seed=2)
DQ = "DequantizeLinear"


def stored_scales(model):
    """Of all but the biases."""
    values = constants(model)
    values |= {
        x.output[0]: onnx.numpy_helper.to_array(x.attribute[0].t) for x in all_nodes(model) if x.op_type == "Constant"
    }
    nodes = [node for node in all_nodes(model) if node.op_type == DQ]
    return {
        values[x.input[1]].tobytes() for x in nodes if x.input[0] not in values or values[x.input[0]].dtype != np.int32
    }


def by_onnxruntime(folder, **options):
    class Reader(ort_quantization.CalibrationDataReader):
        rest = iter(IMAGES)

        def get_next(self):
            return next(({"x": image[None]} for image in self.rest), None)

    ort_quantization.quantize_static(folder / "m.onnx", folder / "theirs.onnx", Reader(), per_channel=True, **options)
    return onnx.load(folder / "theirs.onnx")


def test_onnxruntimes_symmetric_output_is_mended(folder):
    theirs = by_onnxruntime(folder, extra_options={"ActivationSymmetric": True}, op_types_to_quantize=["Conv", "Gemm"])
    assert "bias" in [finding.rule for finding in onnxq.check(theirs).findings]
    result = quantize(theirs)
    assert stored_scales(result.model) == stored_scales(theirs)
    assert error_db(theirs, result, UNSEEN) > 50
    assert error_db(cnn(), onnxq.strip(theirs), UNSEEN) > 35
    assert len(onnxq.compare(cnn(), theirs, UNSEEN, layers=True).layers) == 4


def test_onnxruntimes_asymmetric_output_is_refused_by_tensorrt_alone(folder):
    theirs = by_onnxruntime(folder, reduce_range=True)
    with pytest.raises(onnxq.Error, match="zero point is not 0"):
        quantize(theirs)
    assert stored_scales(quantize(theirs, target="onnxruntime").model) == stored_scales(theirs)
    assert error_db(cnn(), onnxq.strip(theirs), UNSEEN) > 30


def test_pytorchs_fake_quantization(tmp_path):
    torch = pytest.importorskip("torch")

    class Trained(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm, self.linear = (
                torch.nn.Conv2d(3, 16, 3),
                torch.nn.BatchNorm2d(16),
                torch.nn.Linear(36, 16),
            )

        def forward(self, x):
            def data(values):
                return torch.fake_quantize_per_tensor_affine(values, 0.0313, 0, -128, 127)

            def weight(layer):
                steps = layer.weight.detach().abs().flatten(1).amax(1) / 119
                zeros = torch.zeros(16, dtype=torch.int32)
                return torch.fake_quantize_per_channel_affine(layer.weight, steps, zeros, 0, -128, 127)

            x = self.norm(torch.nn.functional.conv2d(data(x), weight(self.conv), self.conv.bias)).relu()
            return torch.nn.functional.linear(data(x.flatten(2)), weight(self.linear), self.linear.bias)

    torch.manual_seed(0)
    path, axes = tmp_path / "qat.onnx", {"x": {0: "N"}}
    torch.onnx.export(Trained().eval(), torch.tensor(IMAGES), path, input_names=["x"], dynamic_axes=axes, dynamo=False)
    theirs = onnx.load(path)
    assert "Transpose" in ops(theirs)
    for data in (None, IMAGES):
        result = quantize(theirs, data)
        assert "Transpose" not in ops(result.model)
        assert not float_layers(result)
        assert list(scales(result).values()) == [float(F32(0.0313))] * 2
        assert error_db(theirs, result, UNSEEN) > 60


def test_a_partly_quantized_model_is_completed():
    net = Net()
    weight = pair(net, net.weight(32, 32), F32(0.00511), name="w")
    x = net.op("MatMul", pair(net, net.input(["N", 32]), F32(0.0317)), weight, name="trained")
    model = net.model(net.dense(net.op("Relu", net.op("Mul", x, np.geomspace(0.1, 2, 32))), name="rest"))
    with pytest.raises(onnxq.Error, match="got no samples"):
        quantize(model)
    result = quantize(model, normal(64, 32))
    assert stored_scales(result.model) > stored_scales(model)
    assert makers(result.model, "rest") == [DQ, DQ]
    assert error_db(model, result, normal(16, 32, seed=3)) > 30


@pytest.mark.parametrize(
    "options", [{}, PLAIN, {"exclude": "first"}, {"target": "tensorrt8"}, {"target": "onnxruntime"}], ids=str
)
def test_quantizing_twice_changes_nothing(options):
    once = quantize(cnn(), IMAGES, **options)
    for data in (None, UNSEEN):
        assert quantize(once.model, data, target=options.get("target", "tensorrt")).model == once.model
    assert sorted(scales(onnxq.table(once.model)).values()) == sorted(scales(once).values())


def test_strip():
    stripped = onnxq.strip(quantize(cnn(), IMAGES, method="max", weights="pair", remainder="fp32").model)
    onnx.checker.check_model(stripped, full_check=True)
    assert DQ not in ops(stripped)
    assert error_db(cnn(), stripped, UNSEEN) > 100
    stripped = onnxq.strip(quantize(transformer(), sentences(32)).model)
    assert {values.dtype.name for values in constants(stripped).values()} == {"float32", "int64"}
    assert error_db(transformer(), stripped, sentences(4, 3)) > 35


@pytest.mark.parametrize(
    "options", [PLAIN, PLAIN | {"exclude": "first"}, {"method": "kl", "target": "onnxruntime"}], ids=str
)
def test_a_table_gives_the_same_model_with_no_data(options):
    first = quantize(cnn(), IMAGES, **options)
    assert quantize(cnn(), scales=first.table).model.graph == first.model.graph


@pytest.mark.parametrize(
    ("model", "data"), [(cnn(), IMAGES), (transformer(), sentences(64))], ids=["cnn", "transformer"]
)
def test_scales_stay_frozen_on_new_weights(model, data):
    first = quantize(model, data)
    tuned = with_constants(model, lambda _, x: x * (1 + 0.02 * normal(*x.shape)) if x.ndim > 1 else x)
    frozen = quantize(tuned, scales=first.table)
    assert frozen.table["rewrites"] == first.table["rewrites"] != []
    assert [row["scale"] for row in frozen.table["tensors"]] == [row["scale"] for row in first.table["tensors"]]
    assert error_db(tuned, frozen, data) > 30

    refined = quantize(tuned, data, scales=first.table, refine="full")
    assert [row["scale"] for row in refined.table["tensors"]] == [row["scale"] for row in first.table["tensors"]]
    assert refined.model.graph != frozen.model.graph
    assert error_db(tuned, refined, data) > error_db(tuned, frozen, data)


@pytest.mark.parametrize("options", [{}, {"format": "fp8"}, {"format": "int4"}, {"target": "onnxruntime"}], ids=str)
def test_samples_redo_what_a_table_cannot_hold(options):
    """The channels move together, which compensated rounding makes use of."""
    model = mlp(1, width=64)
    data, unseen = (normal(256, 4, seed=seed) @ normal(4, 64) + 3 for seed in (2, 3))
    first = quantize(model, data, remainder="fp32", **options)
    again, without = quantize(model, data, scales=first.table), quantize(model, scales=first.table)
    assert error_db(model, again, unseen) > error_db(model, first, unseen) - 0.3 > error_db(model, without, unseen)
    assert again.table["tensors"] == first.table["tensors"]
    assert "bias correction and compensated rounding" in without.summary.warnings[0]
    assert not quantize(model, scales=first.table, refine="none").summary.warnings


@pytest.mark.parametrize("name", ["my_integer_step", "my_hard_gate", "my_quantized"])
def test_a_tensors_name_means_nothing(name):
    def model(inner):
        net = Net()
        x = net.op("Relu", net.dense(net.input(["N", 32]), name="first"), out=inner)
        return net.model(net.op("MatMul", x, net.const(net.weight(32, 32), f"{inner}_weight"), name="second"))

    first = quantize(model(name), normal(8, 32), **PLAIN)
    assert quantize(model(name), scales=first.table).model.graph == first.model.graph
    with pytest.raises(onnxq.Error, match=f"only in the table: '{name}'"):
        quantize(model("other"), scales=first.table)


@pytest.mark.parametrize("activation", ["HardSwish", "HardSigmoid", "Clip"])
def test_the_steps_inside_integer_ops_are_not_looked_for_in_the_source(activation):
    model, data = mobile_block(activation), normal(8, 16, 8, 8)
    first = quantize(model, data, target="onnxruntime", **PLAIN)
    for table in (first.table, onnxq.table(first.model)):
        assert error_db(first.model, quantize(model, scales=table), data) > 100


def test_drift_is_reported_and_refreshing_mends_it(folder):
    onnx.save(mlp(), "m.onnx")
    np.save("d.npy", normal(64, 32))
    cli("quantize m.onnx --data d.npy --method max -o first.onnx")
    grown = with_constants(mlp(), lambda name, values: values * {"w1": 0.25, "w2": 2}.get(name, 1))
    onnx.save(grown, "grown.onnx")
    assert "WARNING" not in cli("quantize m.onnx --scales first.scales.json")
    assert "WARNING: 2 weight(s)" in cli("quantize grown.onnx --scales first.scales.json --json s.json")
    drifts = {one["layer"]: one for one in json.loads(Path("s.json").read_text())["drifts"]}
    first = json.loads(Path("first.scales.json").read_text())
    beyond = np.abs(constants(grown)["w2"]) > 127.5 * np.array(scales(first, "weight")["w2"])[:, None]
    assert drifts["fc2"]["clipped_percent"] == pytest.approx(100 * beyond.mean())
    assert drifts["fc1"]["unused_percent"] == pytest.approx(75, abs=0.1)
    refreshed = quantize(grown, scales=first, refresh_weight_scales=True)
    assert scales(refreshed) == scales(first)
    np.testing.assert_allclose(
        rows(refreshed, "weight")["w2"]["scale"], np.abs(constants(grown)["w2"]).max(1) / 127, 1e-6
    )


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (mlp(4), "only in the model: 'relu3_out'"),
        (mlp(2), "only in the table: 'relu2_out'"),
        (mlp(width=48), "'w0' is"),
    ],
    ids=["deeper", "shallower", "wider"],
)
def test_a_table_of_another_architecture(other, message):
    with pytest.raises(onnxq.Error, match=f"another architecture.*{message}"):
        quantize(other, scales=quantize(mlp(), normal(8, 32), **PLAIN).table)


@pytest.mark.parametrize(("bits", "high"), [(5, 15), (8, 127)])
def test_a_pair_stays_within_the_frozen_levels(bits, high):
    data = normal(32, 32)
    table = quantize(mlp(), data, weight_bits=bits, **PLAIN).table
    grown = with_constants(mlp(), lambda _, values: 1.5 * values)
    stored, paired = (quantize(grown, scales=table, weights=form) for form in ("int8", "pair"))
    step = F32(scales(table, "weight")["w0"])[:, None]
    levels = inner_values(paired.model, data, ["w0_quantized"])["w0_quantized"]
    np.testing.assert_array_equal(levels, np.rint(constants(grown)["w0"] / step).clip(-high, high))
    assert error_db(stored.model, paired, data) > 100


@pytest.mark.parametrize("options", [{}, {"asymmetric": True}, {"per_tensor_weights": True}], ids=str)
def test_drifted_weights_are_clipped_for_onnxruntime(options):
    data = normal(32, 32)
    first = quantize(mlp(), data, target="onnxruntime", **options, **PLAIN)
    assert not any(drift.matters for drift in quantize(mlp(), scales=first.table).summary.drifts)
    row = rows(first, "weight")["w0"]
    for growth, table in ((1.01, first.table), (1.01, onnxq.table(first.model)), (1.5, first.table)):
        tuned = with_constants(mlp(), lambda _, values, growth=growth: growth * values)
        result = quantize(tuned, scales=table)
        wanted = np.rint(constants(tuned)["w0"] / F32(row["scale"]).reshape(-1, 1)) + np.c_[row["zero_point"]]
        np.testing.assert_array_equal(constants(result.model)["w0_quantized"], wanted.clip(-64, 64))
        assert result.summary.drifts[0].clipped_percent == pytest.approx(100 * np.mean(np.abs(wanted) > 64))
        assert sqnr(run(result.model, data)[0], run(result.model, data, exact=False)[0]) > 40


@pytest.mark.parametrize("options", [{}, {"weights": "pair"}, {"target": "onnxruntime"}], ids=str)
def test_strip_undoes_the_correction_for_an_inputs_rounding(options):
    """Nearly every input is one value between two levels, so its rounding error is nearly all bias."""
    net = Net()
    model = net.model(net.dense(net.input(["N", 32]), name="fc"))
    data, recipe = 1.25 + 0.01 * normal(256, 32), {"overrides": [{"tensor": "x", "amax": 127.0}], "refine": "fast"}
    result = quantize(model, data, **recipe, **options)
    stripped = onnxq.strip(result.model)
    assert error_db(model, stripped, data) >= error_db(model, result, data) > 35
    assert not stripped.metadata_props


@pytest.mark.parametrize("refine", ["fast", "full"])
def test_strip_undoes_the_correction_for_a_pairs_rounding(refine):
    """Far from zero, the inputs are centred, and the bias then makes up for much of the weight's rounding."""
    net = Net()
    model = net.model(net.conv(net.op("Relu", net.conv(net.input(["N", 16, 4, 4]), 16, 16, 1)), 16, 16, 1))
    data = normal(48, 16, 4, 4) + 3
    result = quantize(model, data, target="tensorrt8", refine=refine)
    least = 100 if refine == "fast" else error_db(model, result, data)  # `fast` leaves the float weights whole
    assert error_db(model, onnxq.strip(result.model), data) > least
