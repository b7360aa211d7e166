"""One verdict everywhere, from samples that stand for all the data, with what looks wrong in them."""

import dataclasses
import html
import json
import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import onnxq
from onnxq.data.samples import spread
from tests.evaluation.test_tasks import classifier, noisy
from tests.helpers import PLAIN, cli, quantize, run, run_rounding, true_db, with_constants
from tests.nets import F32, Net, cnn, fragile_chain, mlp, normal

DATA = normal(128, 32)


def scaled_by(gain):
    """Every output is wrong by `gain - 1`."""
    net = Net()
    return net.model(net.op("Mul", net.dense(net.input(["N", 32])), gain, out="y"))


@pytest.mark.parametrize(
    ("gain", "verdict", "words"), [(1.01, "good", "1.0%"), (1.1, "doubtful", "10.0%"), (1.3, "bad", "30.0%")]
)
def test_the_verdict_is_the_same_everywhere(folder, gain, verdict, words):
    onnx.save(scaled_by(1.0), "m.onnx")
    onnx.save(scaled_by(gain), "q.onnx")
    np.save("d.npy", DATA)
    said = cli("compare m.onnx q.onnx --data d.npy --json c.json --html c.html", status=int(verdict == "bad"))
    document, page = json.loads(Path("c.json").read_text()), html.unescape(Path("c.html").read_text())
    reason, step = document["verdict_reason"], document["next_step"]
    assert document["verdict"] == verdict
    assert f"{words} of its spread" in reason
    assert said.startswith(f"Verdict: {verdict}. {reason}\nNext: {step}\n")
    assert f"<h1>{verdict.capitalize()}. {reason}</h1>" in page
    assert step in page
    assert said == f"{onnxq.compare('m.onnx', 'q.onnx', 'd.npy')}\n"


def test_a_met_budget_is_never_bad_and_lies_on_the_curve():
    loose = quantize(fragile_chain(), DATA, min_sqnr=3, **PLAIN).summary.comparison
    assert (loose.sqnr_db < 15, loose.verdict) == (True, "doubtful")
    result = quantize(fragile_chain(), DATA, min_sqnr=22, **PLAIN)
    assert f"1 in float: {result.summary.comparison.sqnr_db:.1f} dB (this model)" in result.to_html()


def test_too_few_samples():
    result = onnxq.compare(classifier(), noisy(classifier(), 0.001), DATA[:3])
    assert (result.task.score, result.verdict) == (100, "doubtful")
    assert 100 * 0.025 ** (1 / 3) < result.task.low < 95
    assert "3 samples are too few to tell" in str(result)


@pytest.mark.parametrize("as_stream", [False, True])
def test_samples_come_from_all_over_the_data(as_stream):
    def source():
        return (row[None] for row in data) if as_stream else data

    def noting(fp32, int8, indices):
        seen.append(np.ravel(indices))
        return 0

    data, seen = normal(2000, 32) * np.where(np.arange(2000) < 512, 1, F32(0.02))[:, None], []
    for options in (PLAIN, {}):
        result = quantize(mlp(), source(), metric=noting, **options)
        assert seen[-1].max() > 1000 > seen[-1].min()
    said = result.summary.comparison
    assert said.sqnr_low_db < true_db(mlp(), result, data.astype(F32)) == pytest.approx(said.sqnr_db, abs=1.5)


@given(st.integers(128, 5000), st.sampled_from([2, 3, 4, 8]))
def test_no_period_decides_what_is_set_aside(total, period):
    count = min(total // 8, 64)
    chosen = np.array(spread(total, count))
    assert len(set(chosen)) == count
    assert np.abs(chosen - (np.arange(count) + 0.5) * total / count).max() <= total / count / 2 + 1
    assert np.bincount(chosen % period).max() <= count * (1 / period + 0.3)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (np.zeros((16, 3, 8, 8), F32), "Every input is zero"),
        (np.tile(normal(1, 3, 8, 8), (16, 1, 1, 1)), "All 16 samples are alike"),
        (np.random.default_rng(0).integers(256, size=(16, 3, 8, 8)).astype(F32), "divide them by 255"),
    ],
    ids=["zero", "alike", "bytes"],
)
def test_samples_that_look_wrong(data, words):
    result = onnxq.compare(cnn(), noisy(cnn(), 0.001), data)
    assert (result.verdict, result.input_ranges) == ("doubtful", {"x": (data.min(), data.max())})
    assert words in result.verdict_reason
    assert f"x from {data.min():.5g} to {data.max():.5g}" in str(result)


def test_a_model_that_takes_bytes_gets_no_warning():
    model = with_constants(cnn(), lambda _, values: values / 255 if values.shape == (16, 3, 3, 3) else values)
    data = np.random.default_rng(0).integers(256, size=(64, 3, 8, 8)).astype(F32)
    assert quantize(model, data).summary.comparison.verdict == "good"


def test_photos_with_no_preprocessing(folder):
    Path("photos").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(16, 8, 8, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(f"photos/{index}.png")
    assert "Verdict: doubtful. The samples or labels look wrong" in cli("quantize m.onnx --data photos --format fp16")
    assert "Verdict: good" in cli("quantize m.onnx --data photos --format fp16 --std 1")


def test_labels():
    model, labels = mlp(), run(mlp(), DATA)[0].argmax(1)
    assert onnxq.compare(model, model, DATA, labels=np.eye(32)[labels]).accuracy.fp32 == 100
    some = labels < 31
    with pytest.raises(onnxq.Error, match="count from 1"):
        onnxq.compare(model, model, DATA[some], labels=labels[some] + 1, max_drop=1)
    with pytest.raises(onnxq.Error, match="count from 1"):
        onnxq.compare(model, model, DATA, labels=np.append(labels[:-1], 31) + 1)
    with pytest.raises(onnxq.Error, match="FP32 gets none of them right"):
        onnxq.compare(model, model, DATA, labels=(labels + 5) % 32, max_drop=1)


SCRIPT = """
import numpy as np

def metric(fp32, int8, inputs, indices):
    data = np.load("d.npy")
    assert all(np.array_equal(feed["x"], data[rows]) for feed, rows in zip(inputs, indices, strict=True))
    return -max(np.abs(a["y"] - b["y"]).max() for a, b in zip(fp32, int8, strict=True))

def broken(fp32, int8):
    return fp32[0]["z"]

def greedy(fp32, int8, labels):
    return 1
"""


def test_a_metric_from_a_script(folder):
    onnx.save(fragile_chain(), "m.onnx")
    np.save("d.npy", DATA)
    Path("own.py").write_text(SCRIPT)
    job = "m.onnx --data d.npy --method max --remainder fp32 --metric own.py"
    assert "Float: left in float to meet a budget: layer4\n" in cli("quantize", job, "--min-metric -0.6 --verbose")
    assert cli("sensitivity", job).splitlines()[4].startswith("layer4")
    command = "compare m.onnx m.int8.onnx --data d.npy --batch-size 50 --metric"
    said = cli(command, "own.py --html r.html --json r.json")
    figure = json.loads(Path("r.json").read_text())["metric"]
    assert figure == pytest.approx(
        -np.abs(run("m.onnx", DATA)[0] - run_rounding("m.int8.onnx", DATA)[0]).max(), abs=0.02
    )
    assert f"Your metric: {figure:.6g}" in said
    assert f"<b>{figure:.6g}</b><span>your metric" in Path("r.html").read_text()
    assert "FAILED" in cli(command, "own.py --min-metric 0", status=1)
    for wrong, words in (
        ("own.py:broken", "own.py failed with KeyError"),
        ("own.py:absent", "got no function 'absent'"),
        ("own.py:greedy", "may also take `inputs` and `indices`"),
        ("other.py", "an existing script.py"),
        ("own.py --json own.py", "it is an input of this run"),
    ):
        assert words in cli(command, wrong, status=2)


def test_results_print_and_write_their_reports(folder):
    result, recipe = onnxq.quantize("m.onnx", "d.npy"), onnxq.Recipe(**PLAIN)
    assert cli("quantize m.onnx --data d.npy --verbose").startswith(str(result))
    assert f"{onnxq.plan('m.onnx')}\n" == cli("plan m.onnx")
    assert str(onnxq.check("m.int8.onnx")).startswith("Passed for tensorrt")
    others = onnxq.compare("m.onnx", result.model, "d.npy"), onnxq.sensitivity("m.onnx", "d.npy", recipe)
    for one in (result, *others):
        assert "Verdict: " in str(one)
        assert one.to_html("r.html") == Path("r.html").read_text()
        with pytest.raises(onnxq.Error, match="it is an input of this run"):
            one.to_html("d.npy")
    for one in others:
        assert pickle.loads(pickle.dumps(one)) == one == dataclasses.replace(one)


def test_many_outputs_and_long_names_are_folded():
    net = Net()
    x = net.input(["N", 32])
    model = net.model(*(net.dense(x, out=f"start/{'middle/' * 30}end{index}") for index in range(40)))
    lines = str(quantize(model, DATA, **PLAIN)).splitlines()
    rows = [line for line in lines if line.startswith("start/")]
    assert (len(rows), len(lines) < 25) == (6, True)
    assert all("..." in row and "/end" in row and len(row) < 120 for row in rows)


def test_overflow_on_the_judged_data_is_seen():
    net = Net()
    x = net.input(["N", 32])
    model = net.model(net.op("Add", net.dense(x), net.op("Mul", net.op("Mul", x, x), 0.01)))
    data = np.random.default_rng(0).uniform(-125, 125, (64, 32)).astype(F32)
    result = quantize(model, data, eval_data=2.1 * data)
    assert (2.1 * data).max() ** 2 > np.finfo(np.float16).max
    assert result.summary.comparison.verdict == "bad"
    assert "too large for FP16" in str(result)
    assert not onnxq.compare(model, result.model, iter(2.1 * data[:, None]), min_sqnr=5).passed
    assert onnxq.compare(model, result.model, data).verdict == "good"
    with pytest.raises(onnxq.BudgetNotMet, match="--remainder fp32"):
        quantize(model, data, eval_data=2.1 * data, min_sqnr=5)


def test_a_reader_that_fills_one_array_again_and_again():
    def reader():
        row = np.zeros((1, 32), F32)
        for row[:] in data:
            yield row

    data = DATA[:24] * np.where(np.arange(24) == 0, F32(9), 1)[:, None]
    other = quantize(mlp(), DATA, **PLAIN).model
    assert onnxq.compare(mlp(), other, reader()).sqnr_db == pytest.approx(true_db(mlp(), other, data), abs=0.1)
    assert quantize(mlp(), reader(), **PLAIN).table["tensors"] == quantize(mlp(), data, **PLAIN).table["tensors"]


def test_a_mask_of_zeros():
    net = Net()
    x, _ = net.input(["N", 4, 32]), net.input(["N", 4], "mask")
    model = net.model(net.dense(x))
    with pytest.raises(onnxq.Error, match="is 0 at every position"):
        onnxq.compare(model, model, {"x": normal(8, 4, 32), "mask": np.zeros((8, 4))}, output_mask="mask")
