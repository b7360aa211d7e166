"""`compare`'s figures against numpy's, and its gates."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxq
from tests.helpers import PLAIN, cli, inner_values, quantize, run, spread_db, with_constants
from tests.nets import Net, cnn, detector, mlp, normal, sentences, transformer

DATA = normal(200, 32)
NOISY = with_constants(mlp(), lambda name, values: values + 0.03 * normal(*values.shape) * (name == "w1"))


@pytest.mark.parametrize("batch_size", [1, 64])
def test_figures(batch_size):
    want, got = run(mlp(), DATA)[0], run(NOISY, DATA)[0]
    labels = np.where(np.arange(200) < 150, want.argmax(1), 0)
    result = onnxq.compare(mlp(), NOISY, onnxq.Data(DATA, batch_size=batch_size), labels=labels, layers=True)
    (output,) = result.outputs
    assert result.samples == 200
    assert output.sqnr_db == pytest.approx(spread_db(want, got), abs=1e-3)
    assert output.cosine == pytest.approx((want * got).sum() / np.linalg.norm(want) / np.linalg.norm(got), abs=1e-5)
    assert output.max_abs_error == pytest.approx(np.abs(want - got).max(), abs=1e-5)
    assert output.agreement == pytest.approx(100 * (want.argmax(1) == got.argmax(1)).mean())
    assert result.accuracy.quantized == pytest.approx(100 * (got.argmax(1) == labels).mean())
    middle = spread_db(*(inner_values(model, DATA, ["fc1_out"])["fc1_out"] for model in (mlp(), NOISY)))
    assert [layer.sqnr_db for layer in result.layers] == pytest.approx([200, middle, output.sqnr_db], abs=1e-3)


def test_layers_are_matched_across_folding_and_smoothing():
    for model, data, count in ((cnn(), normal(32, 3, 8, 8), 4), (transformer(), sentences(32), 8)):
        result = quantize(model, data)
        assert result.table["rewrites"]
        layers = onnxq.compare(
            model, result.model, data, layers=True, output_mask="mask" if count == 8 else None
        ).layers
        assert [layer.name for layer in layers] == [layer.name for layer in result.summary.layers]
        assert min(layer.sqnr_db for layer in layers) > 20


def test_ruined_scores_fail_the_gate_though_the_boxes_drown_them():
    result = onnxq.compare(detector(), detector(ruined=True), normal(4, 3, 8, 8), min_sqnr=30)
    assert result.outputs[0].sqnr_db > 40
    boxes, scores = result.outputs[0].parts
    assert (boxes.name, boxes.sqnr_db, scores.name, scores.sqnr_db < 0) == ("boxes", 200, "scores", True)
    assert not result.passed


def test_an_output_mask():
    feed = sentences(8)
    other = quantize(transformer(), feed, **PLAIN).model
    want, got = (run(model, feed)[0][feed["mask"] == 1] for model in (transformer(), other))
    assert onnxq.compare(transformer(), other, feed, output_mask="mask").sqnr_db == pytest.approx(
        spread_db(want, got), abs=0.05
    )


def test_nan_in_an_output_fails_and_is_null_in_json():
    result = onnxq.compare(mlp(), with_constants(mlp(), lambda _, values: values * np.nan), DATA[:2], min_sqnr=-99)
    assert not result.passed
    assert json.loads(json.dumps(result.to_json(), allow_nan=False))["outputs"][0]["sqnr_db"] is None


def test_gates_set_the_exit_status(folder):
    onnx.save(mlp(), "m.onnx")
    onnx.save(NOISY, "q.onnx")
    np.save("d.npy", DATA)
    Path("labels.txt").write_bytes(
        b"\r\n".join(b"%d " % label for label in run(mlp(), DATA)[0].argmax(1)) + b"\r\n\r\n"
    )
    command = "compare m.onnx q.onnx --data d.npy --labels labels.txt --json c.json"
    assert "100.00% in FP32" in cli(command, "--min-sqnr 10 --min-agreement 50 --max-drop 50")
    for gate in ("--min-sqnr 40", "--min-agreement 99", "--max-drop 1"):
        assert "FAILED" in cli(command, gate, status=1)
    assert json.loads(Path("c.json").read_text())["samples"] == 200
    Path("labels.txt").write_text("1\ncat\n")
    assert "labels.txt, line 2: got 'cat'" in cli(command, status=2)
    Path("labels.txt").write_text("1\n" * 201)
    assert "got 201, expected 200" in cli(command, status=2)


def test_padding_does_not_count_in_the_layers_of_attention():
    def attention(padding_gain):
        net = Net()
        x, mask = net.input(["N", 6, 32]), net.input(["N", 6], "mask")
        gain = net.op("Add", net.op("Mul", net.op("Sub", 1.0, mask), padding_gain - 1.0), 1.0)
        heads = net.op("Reshape", net.op("Mul", x, net.op("Unsqueeze", gain, [2])), [0, 0, 2, 16])
        queries, keys = (net.op("Transpose", heads, perm=order) for order in ([0, 2, 1, 3], [0, 2, 3, 1]))
        return net.model(net.op("Relu", net.op("MatMul", queries, keys, name="scores")))

    data = {"x": normal(4, 6, 32), "mask": np.tile(np.float32([1, 1, 1, 1, 0, 0]), (4, 1))}
    masked, whole = (
        onnxq.compare(attention(1), attention(9), data, layers=True, output_mask=x) for x in ("mask", None)
    )
    assert whole.layers[0].sqnr_db < 0
    assert masked.layers[0].sqnr_db > 100
