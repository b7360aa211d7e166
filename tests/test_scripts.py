"""The example, the benchmarks' own scorer, and the links in the docs."""

import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from scipy.linalg import hadamard

import onnxq
from benchmarks import accuracy, scoring
from tests.helpers import scales

ROOT = Path(__file__).parents[1]
DEMO = Path(onnxq.__file__).with_name("demo")


def test_the_benchmarks_scorer_agrees_with_compare(tmp_path):
    shutil.copy(DEMO / "digits.onnx", tmp_path / "model.onnx")
    shutil.copy(DEMO / "evaluation.npz", tmp_path / "eval.npz")
    np.save(tmp_path / "labels.npy", np.loadtxt(DEMO / "labels.txt", int))
    quantized = tmp_path / "int8.onnx"
    onnxq.quantize(DEMO / "digits.onnx", DEMO / "calibration.npz", onnxq.Recipe(remainder="fp32")).save(quantized)
    theirs = scoring.score(tmp_path, quantized)
    ours = onnxq.compare(DEMO / "digits.onnx", quantized, DEMO / "evaluation.npz", labels=DEMO / "labels.txt")
    assert (theirs["int8"], theirs["layers"]) == (ours.int8_layers, ours.weighted_layers) == (5, 6)
    logits = scoring.outputs(tmp_path, tmp_path / "model.onnx", False, 1)
    offset_db = 10 * np.log10(np.square(logits).mean() / logits.var(0, ddof=1).mean())  # the scorer counts it as signal
    assert theirs["sqnr"] - offset_db == pytest.approx(ours.sqnr_db, abs=0.05)
    assert theirs["top1"] == pytest.approx(ours.accuracy.quantized)


def write_model(path, text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> model {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32(x), name) for name, x in weights.items())
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path)
    return path


def test_the_benchmarks_scorer_takes_a_language_models_divergence(tmp_path):
    text = "(int64[N, 2] ids) => (float[N, 2, 2] y) { y = Gather(table, ids) }"
    folder = tmp_path / "smollm2"
    write_model(folder / "model.onnx", text, table=np.log([[0.75, 0.25], [0.5, 0.5]]))
    other = write_model(tmp_path / "other.onnx", text, table=np.log([[0.4, 0.6], [0.5, 0.5]]) + 3)
    np.savez(folder / "eval.npz", ids=np.int64([[0, 1], [1, 1]]))
    figures = scoring.score(folder, other)
    assert figures["kl"] == pytest.approx(250 * (0.75 * np.log(0.75 / 0.4) + 0.25 * np.log(0.25 / 0.6)), rel=1e-4)
    assert figures["agreement"] == 75


def test_the_benchmarks_scorer_takes_a_detectors_scores_one_sample_at_a_time(tmp_path):
    text = "(float[1, 5, 2] x) => (float[1, 5, 2] y) { y = Mul(x, gain) }"
    folder = tmp_path / "yolox"
    write_model(folder / "model.onnx", text, gain=1)
    other = write_model(tmp_path / "other.onnx", text, gain=[[9], [9], [9], [9], [1.1]])
    np.savez(folder / "eval.npz", x=np.ones((3, 5, 2), np.float32))
    assert scoring.score(folder, other)["sqnr"] == pytest.approx(20, abs=0.01)


@pytest.mark.parametrize("size", [16, 64])
def test_the_benchmarks_scorer_does_not_count_rotations_as_layers(tmp_path, size):
    text = f"(float[N, {size}] x) => (float[N, {size}] y) {{ turned = MatMul(x, turn) y = MatMul(turned, weight) }}"
    model = write_model(tmp_path / "model.onnx", text, turn=hadamard(size) / size**0.5, weight=np.eye(size))
    assert scoring.layer_counts(model) == {"int8": 0, "weights": 0, "layers": 1}


@pytest.mark.parametrize(("value", "largest"), [(3.3, 2052), (64_000, np.inf)])
def test_the_benchmarks_scorer_computes_fp16_as_numpy_does(tmp_path, value, largest):
    text = """<ir_version: 8, opset_import: ["": 17]> model (float[N] x) => (float[N] y) {
        half = Cast<to=10>(x) raised = Add(half, offset) lowered = Sub(raised, offset) y = Cast<to=1>(lowered) }"""
    model = onnx.parser.parse_model(text)
    offset = np.float16(2048)
    x = np.float32([0.7, value])
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(offset), "offset"))
    onnx.save(model, tmp_path / "half.onnx")
    np.savez(tmp_path / "eval.npz", x=x)
    scoring.write_rounded(tmp_path / "half.onnx", rounded := tmp_path / "rounded.onnx")
    with np.errstate(over="ignore"):
        assert scoring.outputs(tmp_path, rounded, False, 1).tolist() == (np.float16(x) + offset - offset).tolist()
    assert scoring.largest_half(tmp_path, rounded, 1) == largest


@pytest.mark.parametrize(
    ("tried", "best"),
    [
        ([{"sqnr": -0.8}, {"sqnr": 15.3}], {"sqnr": 15.3}),
        ([{"kl": 32540.0}, {"kl": 900.0}], {"kl": 900.0}),
        ([{"kl": np.nan}, "failed", {"kl": 900.0}], {"kl": 900.0}),
        (["failed"], "failed"),
    ],
)
def test_the_benchmarks_show_a_peer_at_its_best(tried, best):
    assert accuracy.best_of(tried) == best


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_in_the_docs_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {path}#{anchor}"


@pytest.mark.parametrize("bits", [8, 4])
def test_the_qat_example_deploys_what_it_trained(bits):
    torch = pytest.importorskip("torch")
    pytest.importorskip("sklearn")
    from examples import qat

    source = onnx.load(DEMO / "digits.onnx")
    table = qat.calibrated(source, bits)
    network = qat.Digits(source, table)
    qat.train(network, "never", 1e-3, epochs=1, seed=0)
    result = qat.deployed(network, table["recipe"]["target"])
    assert all(layer.int8 for layer in result.summary.layers)
    assert set(scales(result).values()) <= set(scales(table).values())
    assert all(steps in scales(table, "weight").values() for steps in scales(result, "weight").values())
    logits = network(torch.tensor(np.load(DEMO / "evaluation.npz")["image"]))
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(np.loadtxt(DEMO / "labels.txt", int))).item()
    assert qat.evaluated(result.model)[1] == pytest.approx(loss, rel=0.05)
