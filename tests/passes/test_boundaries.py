"""An op that onnxruntime cannot run is a boundary: all before it is quantized and judged, and it is carried through."""

import numpy as np
import onnx
import pytest

import onnxq
from tests.helpers import error_db, float_layers, named, quantize, scales
from tests.nets import Net, normal, value

SEEN, UNSEEN = normal(32, 16, 6, 6), normal(8, 16, 6, 6, seed=2)


def detector(domain=None):
    """With a domain, it ends in TensorRT's NMS plugin."""
    net = Net()
    x = net.op("Relu", net.conv(net.input(["N", 16, 6, 6]), 16, 16, name="body"))
    boxes = net.op("Reshape", net.conv(x, 16, 16, name="regress"), [0, -1, 4], out="boxes")
    scores = net.op("Reshape", net.op("Sigmoid", net.conv(x, 16, 16, name="classify")), [0, -1, 4], out="scores")
    if domain is None:
        return net.model(boxes, scores)
    settings = {"max_output_boxes": 5, "iou_threshold": 0.5, "plugin_version": "1"}
    net.op(
        "EfficientNMS_TRT",
        boxes,
        scores,
        name="nms",
        out=["count", "kept", "confidences", "classes"],
        domain=domain or None,
        **settings,
    )
    return net.model(value("count", ["N", 1], np.int32), value("kept", ["N", 5, 4]), domains=[domain] * bool(domain))


def without_plugin(model):
    front = onnx.ModelProto.FromString(model.SerializeToString())
    front.graph.node.remove(named(front, "nms"))
    front.graph.ClearField("output")
    front.graph.output.extend(value(name, None) for name in ("boxes", "scores"))
    return front


@pytest.mark.parametrize("domain", ["", "TRT"])
def test_a_plugin_at_the_end_changes_nothing_before_it(domain):
    source = detector(domain)
    result, plain = onnxq.quantize(source, SEEN), quantize(detector(), SEEN)
    assert named(result.model, "nms") == named(source, "nms")
    assert result.model.graph.output == source.graph.output
    assert scales(result) == scales(plain)
    assert error_db(plain.model, without_plugin(result.model), UNSEEN) > 200
    assert [output.name for output in result.summary.comparison.outputs] == ["boxes", "scores"]
    assert "Not counted in the share of multiply-adds: 1 EfficientNMS_TRT" in str(result)
    assert onnxq.check(result.model).passed
    compared = onnxq.compare(source, result.model, UNSEEN)
    assert compared.sqnr_db == onnxq.compare(detector(), plain.model, UNSEEN).sqnr_db > 30
    assert "up to its inputs" in str(compared)


def deformable(opset=11):
    """The plugin shares a constant with the first layer, and a softmax after it has an older meaning."""
    net = Net(opset)
    bias = net.const(net.weight(16), "shared")
    x = net.op("Conv", net.input(["N", 16, 6, 6]), net.weight(16, 16, 1, 1), bias, name="early")
    x = net.op("Deform", net.conv(x, 16, 16, name="offsets"), x, bias, name="plugin", out="deformed", domain="mmdeploy")
    x = net.op("Squeeze", net.op("GlobalMaxPool", net.conv(x, 16, 16, name="late")), axes=[2, 3], name="squeeze")
    return net.model(value(x, ["N", 16]), domains=["mmdeploy"])


def test_what_follows_a_plugin_stays_float_with_the_reason():
    source = deformable()
    result = quantize(source, SEEN)
    assert float_layers(result) == {"late": "it comes after 'mmdeploy.Deform', which onnxruntime cannot run"}
    assert result.summary.uncounted == {"Conv": 1, "Deform": 1}
    assert len(named(result.model, "squeeze").input) == 2
    stored = {x.name: onnx.numpy_helper.to_array(x) for x in result.model.graph.initializer}
    np.testing.assert_array_equal(
        stored[named(result.model, "plugin").input[2]], onnx.numpy_helper.to_array(source.graph.initializer[0])
    )


def test_tables_statistics_rankings_and_exclusions_work_across_it():
    source = deformable()
    result = quantize(source, SEEN, method="max", exclude="late")
    assert float_layers(quantize(source, scales=result.table)).keys() == {"late"}
    assert scales(quantize(source, stats=onnxq.calibrate(source, SEEN), method="max")) == scales(result)
    assert {layer.name for layer in onnxq.sensitivity(source, SEEN).layers} == {"early", "offsets"}
    assert "late does nothing" in str(quantize(source, SEEN, method="max", include="late"))
    with pytest.raises(onnxq.Error, match="matches no node"):
        quantize(source, SEEN, exclude="lates")


def test_a_plugin_before_every_layer_is_refused():
    net = Net()
    model = net.model(net.dense(net.op("Mystery", net.input(["N", 32]), domain="own")), domains=["own"])
    with pytest.raises(onnxq.Error, match=r"no layer comes before it.*--op-library"):
        onnxq.quantize(model, normal(8, 32))
