"""Which format a quantizer belongs to, and what becomes of one that belongs to none."""

import ml_dtypes
import numpy as np
import pytest

import onnxq
from onnxq.graph.encodings import ENCODINGS, encoding_of, require_supported
from onnxq.graph.load import load
from onnxq.graph.quantizers import fused_encoding, model_encodings
from onnxq.storage.exports import export_table
from onnxq.storage.table import table_of
from onnxq.targets import TARGETS, target_named
from tests.helpers import error_db, ops
from tests.nets import F32, Net, normal, pair


def product(activation=None, weight=None):
    """A MatMul with pairs of these types on its operands, or a float one."""
    net = Net(21)
    x, w = net.input(["N", 32]), net.weight(32, 32)
    if activation is not None:
        x = pair(net, x, F32(0.03), np.zeros((), activation), name="dx")
        w = pair(net, w, F32(0.02), np.zeros((), weight), name="dw")
    return net.model(net.op("MatMul", x, w, name="fc"), ir_version=10)


@pytest.mark.parametrize(
    ("level_type", "has_blocks", "name"),
    [
        ("int8", False, "int8"),
        ("int8", True, "int8"),
        ("uint8", False, "int8"),
        ("int32", False, "int8"),
        ("int4", False, "int8"),
        ("int4", True, "int4"),
        ("uint4", True, "int4"),
        ("float8_e4m3fn", False, "fp8"),
        ("float8_e5m2", False, "fp8"),
    ],
)
def test_each_format_owns_its_levels(level_type, has_blocks, name):
    encoding = encoding_of(level_type, has_blocks=has_blocks)
    assert (encoding.name, encoding.is_supported) == (name, True)


@pytest.mark.parametrize("level_type", ["int16", "uint16", "int2", "float4_e2m1fn"])
@pytest.mark.parametrize("has_blocks", [False, True])
def test_any_other_type_goes_by_its_own_name_and_can_be_refused(level_type, has_blocks):
    encoding = encoding_of(level_type, has_blocks=has_blocks)
    assert (encoding.name, encoding.is_supported) == (level_type, False)
    with pytest.raises(onnxq.Error, match=f"m.onnx: got {level_type} quantizers, .* FP8, INT4, INT8. Strip it"):
        require_supported([*ENCODINGS, encoding], "m.onnx", "Strip it")


@pytest.mark.parametrize("encoding", ENCODINGS, ids=lambda encoding: encoding.name)
def test_the_largest_level_is_that_of_the_type(encoding):
    dtype = np.dtype(encoding.level_types[0])
    limits = ml_dtypes.finfo(dtype) if encoding.has_float_levels else ml_dtypes.iinfo(dtype)
    assert encoding.largest_level == -float(limits.min)


def test_every_layer_format_that_quantizes_has_the_encoding_of_its_name():
    by_name = {encoding.name: encoding for encoding in ENCODINGS}
    for target in TARGETS:
        for name, layer_format in target_named(target).formats.items():
            assert layer_format.encoding == (by_name[name] if layer_format.quantizes_weights else None)


@pytest.mark.parametrize(
    ("op", "attrs", "name"),
    [
        ("MatMulInteger", {}, "int8"),
        ("MatMulNBits", {}, "int4"),
        ("MatMulNBits", {"bits": 4}, "int4"),
        ("MatMulNBits", {"bits": 8}, "int8"),
        ("MatMulNBits", {"bits": 2}, "uint2"),
    ],
)
def test_a_fused_op_has_the_format_of_its_weight(op, attrs, name):
    (node,) = load(product()).nodes()
    assert fused_encoding(node) is None
    node.op, node.attrs = op, attrs
    assert fused_encoding(node).name == name


def test_a_quantizer_with_no_zero_point_is_uint8():
    net = Net(19)
    model = load(net.model(pair(net, net.input([4]), zero=None)))
    assert [encoding.name for encoding in model_encodings(model)] == ["int8"]


@pytest.mark.parametrize(("activation", "weight"), [(np.int16, np.int8), (np.int8, np.int16)])
def test_check_names_a_layer_with_a_16_bit_operand(activation, weight):
    model = product(activation, weight)
    for target, severity in (("tensorrt", "error"), ("onnxruntime", "warning")):
        result = onnxq.check(model, target)
        assert (result.layer_formats, result.int8_layers) == ({"int16": 1}, 0)
        assert "1 of 1 weighted layers are INT16" in str(result)
        assert {x.severity for x in result.findings if x.rule == "type" and "int16" in x.message} == {severity}


def test_a_16_bit_model_can_be_compared_stripped_and_read_out():
    source, model, x = product(), product(np.int16, np.int16), normal(16, 32)
    comparison = onnxq.compare(source, model, x)
    assert (comparison.layer_formats, comparison.int8_layers) == ({"int16": 1}, 0)
    stripped = onnxq.strip(model)
    assert "QuantizeLinear" not in ops(stripped)
    assert error_db(source, stripped, x) > 25
    document = onnxq.table(model)
    table = table_of(document, "t.json")
    assert (document["version"], [row.format for row in table.rows]) == (1, ["int16", "int16"])
    with pytest.raises(onnxq.Error, match="got INT16 scales"):
        export_table(table, "tensorrt-cache")


def test_quantize_keeps_quantizers_of_another_type_and_names_them():
    source, data = product(np.int16, np.int16), normal(16, 32)
    result = onnxq.quantize(source, data, onnxq.Recipe(target="onnxruntime"))
    assert [(layer.format, layer.int8) for layer in result.summary.layers] == [("int16", False)]
    assert error_db(source, result, data) > 100


def test_a_table_of_another_type_is_refused():
    with pytest.raises(onnxq.Error, match=r"got int16 quantizers, expected .* no --scales"):
        onnxq.quantize(
            product(), None, onnxq.Recipe(target="onnxruntime"), scales=onnxq.table(product(np.int16, np.int16))
        )
