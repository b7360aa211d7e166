"""The evaluator and `compare_models` on a backend that is no simulation: here ONNX's reference evaluator."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from onnxq.data.batch import Batch
from onnxq.errors import Error
from onnxq.evaluation.compare import compare_models
from onnxq.evaluation.criteria import Criteria
from onnxq.evaluation.evaluator import Evaluator
from onnxq.graph.load import load
from onnxq.graph.to_proto import to_proto
from onnxq.runtime.ort_backends import PlainBackend, Runtime
from tests.helpers import run, spread_db
from tests.nets import Net, mlp, normal

DATA = normal(16, 32)
BATCHES = [Batch({"x": sample[None]}, 1, index, "data") for index, sample in enumerate(DATA)]


class Device:
    """A backend and its runner. It adds an error of its own to every output."""

    is_simulation = False

    def __init__(self, offset=0.0):
        self.offset = offset

    def open(self, model):
        self.proto = to_proto(model)
        return self

    def run(self, feed, origin="a sample"):
        outputs = ReferenceEvaluator(self.proto).run(None, dict(feed))
        return {info.name: values + self.offset for info, values in zip(self.proto.graph.output, outputs, strict=True)}


def evaluated(source, other, backend):
    return Evaluator.of(load(source), BATCHES, Runtime(), Criteria(), "evaluation", backend=backend).score(load(other))


def compared(source, other, backend):
    return compare_models(load(source), load(other), BATCHES, Runtime(), Criteria(), layers=False, backend=backend)


@pytest.mark.parametrize("judge", [evaluated, compared])
def test_only_the_judged_model_runs_on_the_backend(judge):
    (want,) = run(mlp(), DATA)
    assert judge(mlp(), mlp(), Device(offset=0.01)).sqnr_db == pytest.approx(spread_db(want, want + 0.01), abs=0.01)
    assert judge(mlp(), mlp(), PlainBackend(Runtime())).sqnr_db > 100


@pytest.mark.parametrize("judge", [evaluated, compared])
def test_the_real_thing_gets_no_taps_switches_or_rounding(judge):
    net = Net()
    half = net.op("Relu", net.op("Cast", net.dense(net.input(["N", 32])), to=onnx.TensorProto.FLOAT16))
    scores = net.op("Cast", half, to=onnx.TensorProto.FLOAT)
    places = net.op("TopK", scores, [3], out=["best", "places"])[1]
    model = net.model(net.op("Gather", net.weight(32, 4), places))
    assert judge(model, model, Runtime()).choices
    device = Device()
    result = judge(model, model, device)
    assert (result.choices, np.isfinite(result.sqnr_db)) == ([], True)
    assert sorted(node.op_type for node in device.proto.graph.node) == sorted(node.op_type for node in model.graph.node)
    assert (len(device.proto.graph.input), len(device.proto.graph.output)) == (1, 1)


def test_layers_need_the_simulation():
    with pytest.raises(Error, match="--layers"):
        compare_models(load(mlp()), load(mlp()), BATCHES, Runtime(), Criteria(), layers=True, backend=Device())
