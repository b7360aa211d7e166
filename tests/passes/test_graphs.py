"""What exporters write: wrapped weights, odd names, control flow, custom ops."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import onnxq
from tests.helpers import PLAIN, all_nodes, constants, error_db, float_layers, makers, ops, quantize, rows, run, sqnr
from tests.nets import F32, Net, detector, mlp, normal, sentences, transformer, value, with_control_flow

DATA, UNSEEN = normal(96, 32), 0.7 * normal(16, 32, seed=9)
DQ = "DequantizeLinear"
every_way = pytest.mark.parametrize(
    "options",
    [PLAIN, {}, {"target": "tensorrt8"}, {"target": "onnxruntime"}],
    ids=["plain", "default", "tensorrt8", "onnxruntime"],
)


@pytest.mark.parametrize("wrapper", ["Constant", "Cast", "Identity", "Transpose", "Reshape"])
def test_wrapped_weights(wrapper):
    net = Net()
    weight = net.weight(32, 48)
    wrapped = {
        "Constant": lambda: net.op("Constant", value=numpy_helper.from_array(weight)),
        "Cast": lambda: net.op("Cast", weight.astype(np.float16), to=TensorProto.FLOAT),
        "Identity": lambda: net.op("Identity", weight),
        "Transpose": lambda: net.op("Transpose", weight.T),
        "Reshape": lambda: net.op("Reshape", weight.reshape(-1), [32, 48]),
    }[wrapper]()
    model = net.model(net.op("MatMul", net.input(["N", 32]), wrapped))
    result = quantize(model, DATA, **PLAIN)
    (row,) = rows(result, "weight").values()
    assert row["axis"] == 1
    np.testing.assert_allclose(row["scale"], np.abs(weight).max(0) / 127, rtol=1e-3)
    assert error_db(model, result, UNSEEN) > 33


def test_initializers_listed_as_inputs_in_ir_3():
    model = mlp(opset=8)
    model.ir_version = 3
    model.graph.input.extend(value(stored.name, stored.dims) for stored in model.graph.initializer)
    result = quantize(model, DATA)
    assert [one.name for one in result.model.graph.input] == ["x"]
    assert not float_layers(result)
    assert error_db(model, result, UNSEEN) > 30


def test_clashing_and_missing_names():
    net = Net()
    x = net.dense(net.input(["N", 32]), name="", out="x_scale")
    x = net.dense(net.dense(x, name="twin", out="x_quantized"), name="twin", out="x_zero_point")
    result = quantize(net.model(x), DATA, **PLAIN)
    names = [node.name for node in result.model.graph.node]
    assert len(set(names)) == len(names)
    assert set(rows(result)) == {"x", "x_scale", "x_quantized"}
    for node in net.nodes:
        node.name = ""  # onnxruntime refuses the twins
    assert error_db(net.model(x), result, UNSEEN) > 30


@every_way
def test_a_weight_on_two_axes_and_in_an_embedding(options):
    net = Net()
    shared = net.const(net.weight(48, 32) * np.geomspace(0.2, 2, 32), "shared")
    x = net.op("Gather", shared, net.input(["N"], dtype=np.int64))
    model = net.model(net.op("MatMul", net.op("Gemm", x, shared, transB=1), shared))
    result = quantize(model, np.arange(96) % 47, **options)
    assert sorted(row["axis"] for row in result.table["tensors"] if row["name"] == "shared") == [0, 1]
    assert error_db(model, result, np.arange(47)) > 30


@every_way
def test_dead_and_tiny_filters(options):
    net = Net()
    weight, bias = net.weight(16, 16, 1, 1), net.weight(16)
    weight[0], weight[1], bias[1] = 0, 1e-12, 3
    x = net.op("Conv", net.input(["N", 16, 4, 4]), weight, bias)
    model = net.model(net.conv(x, 16, 16, 1), net.op("Neg", x))
    result = quantize(model, normal(32, 16, 4, 4), **options)
    stored = constants(result.model)
    steps = np.concatenate([stored[x.input[1]].reshape(-1) for x in all_nodes(result.model) if x.op_type == DQ])
    assert (np.isfinite(steps) & (steps > 0)).all()
    np.testing.assert_allclose(run(result.model, normal(2, 16, 4, 4))[1][:, 1], -3, rtol=0.02)


LAYERS = {
    "batched weight": ([4, 8, 32], lambda n, x: n.op("MatMul", x, n.weight(4, 32, 24))),
    "weight first": ([32, 20], lambda n, x: n.op("MatMul", n.weight(24, 32), x)),
    "row bias": ([32], lambda n, x: n.op("Gemm", x, n.weight(32, 24), n.weight(1, 24))),
    "alpha and beta": ([32], lambda n, x: n.op("Gemm", x, n.weight(32, 24), n.weight(24), alpha=0.3, beta=9.0)),
    "transA": ([32], lambda n, x: n.op("Gemm", n.op("Transpose", x), n.weight(24, 32), transA=1, transB=1)),
    "1d": ([16, 20], lambda n, x: n.op("Conv", x, n.weight(24, 16, 3), dilations=[2], strides=[2], pads=[2, 1])),
    "3d": ([16, 3, 4, 4], lambda n, x: n.op("Conv", x, n.weight(16, 16, 2, 3, 3), auto_pad="SAME_LOWER")),
    "grouped": ([32, 5, 5], lambda n, x: n.conv(x, 32, 16, group=4)),
    "depthwise": ([16, 5, 5], lambda n, x: n.conv(x, 16, 32, group=16)),
    "transposed": ([16, 4, 4], lambda n, x: n.op("ConvTranspose", x, n.weight(16, 24, 2, 2), strides=[2, 2])),
    "transposed groups": ([16, 4, 4], lambda n, x: n.op("ConvTranspose", x, n.weight(16, 8, 3, 3), group=2)),
    "reflected": ([16, 5, 5], lambda n, x: n.conv(n.op("Pad", x, [0, 0, 1, 1] * 2, mode="reflect"), 16, 16)),
}


@every_way
@pytest.mark.parametrize("kind", LAYERS)
def test_kinds_of_layer(kind, options):
    shape, layer = LAYERS[kind]
    net = Net()
    model = net.model(net.op("Neg", layer(net, net.input(["N", *shape]))))
    ranges = np.geomspace(0.3, 2, shape[0], dtype=F32).reshape(-1, *[1] * (len(shape) - 1))
    result = quantize(model, (normal(64, *shape) + 1) * ranges, include=net.nodes[-2].name, **options)
    assert makers(result.model, net.nodes[-2].name)[1] == DQ
    assert error_db(model, result, (0.8 * normal(8, *shape, seed=5) + 1) * ranges) > 30


@every_way
def test_a_quantized_tensor_that_is_also_an_output(options):
    net = Net()
    early = net.op("Tanh", net.input(["N", 32]), out="early")
    model = net.model(net.dense(early, out="late"), early)
    result = quantize(model, DATA, **options | {"remainder": "fp32"})
    assert [one.name for one in result.model.graph.output] == ["late", "early"]
    np.testing.assert_array_equal(run(result.model, UNSEEN)[1], run(model, UNSEEN)[1])


@every_way
def test_a_detectors_scores_survive(options):
    result, unseen = quantize(detector(), normal(32, 3, 8, 8), **options), normal(8, 3, 8, 8, seed=4)
    assert not float_layers(result)
    assert sqnr(run(detector(), unseen)[0][:, 16:], run(result.model, unseen)[0][:, 16:]) > 33


@every_way
@pytest.mark.parametrize("mask_value", [-1e4, -3.4e38, -np.inf])
def test_attention_masks_set_no_range(mask_value, options):
    model = transformer(mask_value=mask_value, outliers=1)
    result = quantize(model, sentences(32), **options)
    assert max(row["scale"] for row in rows(result).values()) < 1
    assert error_db(model, result, sentences(8, 5)) > 30


@pytest.mark.parametrize("options", [PLAIN, {}])
@pytest.mark.parametrize("kind", ["zero", "empty"])
def test_a_tensor_with_no_range_stays_float(kind, options):
    net = Net()
    x = net.input(["N", 32])
    odd = net.op("Mul", x, 0.0) if kind == "zero" else net.op("Slice", x, [0], [0], [0])
    result = quantize(net.model(net.dense(x), net.dense(odd, name="odd")), DATA, **options)
    assert kind in float_layers(result)["odd"]
    assert result.summary.comparison.sqnr_db > 30


@every_way
@pytest.mark.parametrize("kind", ["If", "Loop", "Scan"])
def test_layers_in_control_flow(kind, options):
    model = with_control_flow(kind)
    result = quantize(model, normal(64, 4, 32), **options)
    assert makers(result.model, "a") == makers(result.model, "b") == [DQ, DQ]
    assert result.summary.int8_share == 100
    assert min(error_db(model, result, sign * 0.7 * normal(4, 4, 32, seed=7)) for sign in (1, -1)) > 28


@every_way
def test_a_branch_never_reached_stays_float(options):
    model = with_control_flow("If")
    result = quantize(model, normal(32, 4, 32) + 1, **options)
    assert list(float_layers(result)) == ["b"]
    assert "never reached" in float_layers(result)["b"]
    assert error_db(model, result, normal(4, 4, 32) - 1) > 60


def test_local_functions():
    nodes = [helper.make_node("MatMul", ["a", "w"], ["p"]), helper.make_node("LeakyRelu", ["p"], ["b"])]
    nodes[1].attribute.add(name="alpha", ref_attr_name="slope", type=onnx.AttributeProto.FLOAT)
    block = helper.make_function("own", "Block", ["a", "w"], ["b"], nodes, [helper.make_opsetid("", 17)], ["slope"])
    net = Net()
    x = net.input(["N", 32])
    for slope in (0.2, 0.7):
        x = net.op("Block", x, net.weight(32, 32), domain="own", slope=slope)
    model = net.model(x, domains=["own"], functions=[block])
    result = quantize(model, DATA)
    assert len(rows(result, "weight")) == 2
    assert error_db(model, result, UNSEEN) > 30


def test_custom_ops_sequences_and_sparse_weights_pass_through():
    net = Net()
    x = net.op("Gelu", net.dense(net.input(["N", 32])), domain="com.microsoft", name="custom")
    x = net.dense(net.op("Add", x, "sparse"))
    sequence = helper.make_tensor_sequence_value_info(net.op("SequenceConstruct", x, x), TensorProto.FLOAT, None)
    labelled = net.op("ZipMap", x, domain="ai.onnx.ml", classlabels_int64s=range(32))
    kind = helper.make_map_type_proto(TensorProto.INT64, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    maps = helper.make_value_info(labelled, helper.make_sequence_type_proto(kind))
    model = net.model(sequence, maps, domains=["com.microsoft", "ai.onnx.ml"])
    parts = numpy_helper.from_array(F32([2, -1]), "sparse"), numpy_helper.from_array(np.array([3, 9]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [32]))
    result = quantize(model, DATA)
    assert not float_layers(result)
    assert result.model.graph.sparse_initializer == model.graph.sparse_initializer
    assert result.model.graph.output == model.graph.output
    assert sqnr(run(model, UNSEEN)[0], run(result.model, UNSEEN)[0]) > 30


def test_an_unknown_op_is_carried_through_and_its_library_is_asked_for():
    net = Net()
    model = net.model(net.op("Mystery", net.dense(net.input(["N", 32])), domain="own", gain=[1.5]), domains=["own"])
    result = onnxq.quantize(model, DATA)
    assert "--op-library" in str(result)
    assert result.model.graph.node[-1] == model.graph.node[-1]
    assert quantize(model, method="global").model.graph.node[-1] == model.graph.node[-1]


def test_wrong_stored_shapes():
    model = mlp()
    model.graph.value_info.append(value("relu1_out", [7, 7, 7]))
    model.graph.output[0].CopyFrom(value("y", ["N", 5]))
    assert error_db(mlp(), quantize(model, DATA), UNSEEN) > 30


def test_descriptions_are_kept():
    model = transformer()
    model.doc_string, model.domain, model.model_version, model.graph.doc_string = "about", "org.example", 7, "graph"
    model.graph.node[0].doc_string, model.graph.input[0].doc_string = "node", "input"
    helper.set_model_props(model, {"names": "{0: 'cat'}"})
    before = model.SerializeToString()
    got = quantize(model, sentences(16)).model
    assert model.SerializeToString() == before
    assert (got.doc_string, got.domain, got.model_version, got.graph.doc_string) == ("about", "org.example", 7, "graph")
    assert model.metadata_props[0] in got.metadata_props
    assert (got.graph.input, got.graph.output) == (model.graph.input, model.graph.output)
    assert "node" in [node.doc_string for node in got.graph.node]


def test_a_long_chain_in_reverse_order():
    net = Net()
    x = net.dense(net.input(["N", 32]))
    for _ in range(3000):
        x = net.op("Neg", x)
    model = net.model(x)
    shuffled = net.model(x)
    shuffled.graph.node.reverse()
    result = quantize(shuffled, DATA, **PLAIN)
    assert ops(result.model).count("Neg") == 3000
    assert error_db(model, result, UNSEEN) > 33


def test_nothing_to_quantize():
    net = Net()
    with pytest.raises(onnxq.Error, match="it has no Conv"):
        onnxq.quantize(net.model(net.op("Relu", net.input(["N", 32]))), DATA)
    with pytest.raises(onnxq.Error, match="K or N is under 16"):
        onnxq.quantize(mlp(width=8), normal(4, 8))
