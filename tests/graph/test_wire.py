"""Files are read around protobuf's copies of the weights, and must give what protobuf gives."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import numpy_helper

import onnxq
from onnxq.graph.load import load
from onnxq.graph.to_proto import to_proto
from tests.helpers import constants
from tests.nets import Net, mlp, normal

TYPES = [np.float32, np.float16, np.int64, np.bool_, ml_dtypes.bfloat16, ml_dtypes.int4]


@given(
    st.lists(st.tuples(st.sampled_from(TYPES), st.integers(1, 200_000), st.integers(0, 200)), min_size=1, max_size=4)
)
def test_weights_read_as_protobuf_reads_them(tmp_path_factory, tensors):
    net, path = Net(21), tmp_path_factory.getbasetemp() / "wire.onnx"
    names = [net.const((2 * normal(size, seed=size)).astype(kind)) for kind, size, _ in tensors]
    for stored, (_, _, padding) in zip(net.constants, tensors, strict=True):
        stored.doc_string, stored.data_location = "x" * padding, onnx.TensorProto.DEFAULT  # both follow the values
    model = net.model(*(net.op("Cast", name, to=onnx.TensorProto.FLOAT) for name in names))
    onnx.save(model, path)
    loaded = load(path)
    path.write_bytes(b"replaced")
    assert loaded.files == [path]
    got = constants(to_proto(loaded))
    for stored in model.graph.initializer:
        np.testing.assert_array_equal(got[stored.name], numpy_helper.to_array(stored), strict=True)


@given(st.floats(0, 0.999))
def test_a_large_file_cut_anywhere_is_refused(tmp_path_factory, share):
    content, path = mlp(width=256).SerializeToString(), tmp_path_factory.getbasetemp() / "cut.onnx"
    path.write_bytes(content[: int(share * len(content))])
    with pytest.raises(onnxq.Error, match="expected an ONNX model"):
        onnxq.plan(path)


def test_a_large_weight_with_too_few_values(tmp_path):
    model = mlp(width=256)
    model.graph.initializer[0].raw_data = model.graph.initializer[0].raw_data[:-4]
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(onnxq.Error, match="tensor 'w0' cannot be read"):
        onnxq.plan(tmp_path / "m.onnx")
