"""Every command with every format, recipes that mix them, and the options that do not apply."""

import csv
import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxq
from tests.helpers import cli, error_db, float_layers, layer_formats, quantize, rows, run, scales, sqnr, true_db
from tests.nets import attention_block, mlp, normal, sentences

FIXTURES = Path(__file__).parents[1] / "fixtures"
MIXED = [{"nodes": f"fc{index}", "format": name} for index, name in enumerate(("fp8", "int4", "fp16"))]


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(mlp(width=64), "m.onnx")
    np.save("d.npy", normal(32, 64))


@pytest.mark.parametrize(("name", "gpu"), [("fp8", "sm89"), ("int4", "sm80")])
def test_the_commands_name_the_format_and_its_gpus(files, name, gpu):
    texts = [
        cli(
            f"quantize m.onnx --data d.npy --format {name} --max-float 0 --min-verdict bad --json s.json --html r.html"
        ),
        cli(f"plan m.onnx --format {name}"),
        cli(f"check m.{name}.onnx"),
        Path("r.html").read_text(),
    ]
    assert all(f"{name.upper()} needs a GPU of {gpu}" in text for text in texts)
    texts += [
        cli(f"compare m.onnx m.{name}.onnx --data d.npy --layers --min-verdict bad --html c.html"),
        Path("c.html").read_text(),
    ]
    texts += [cli(f"sensitivity m.onnx --data d.npy --format {name}")]
    assert all(name.upper() in text and "INT8" not in text for text in texts)
    summary = json.loads(Path("s.json").read_text())
    assert (summary["format"], summary["shares"], summary["int8_share"]) == (name, {name: 100}, 0)
    assert (summary["comparison"]["layer_formats"], summary["comparison"]["int8_layers"]) == ({name: 3}, 0)


@pytest.mark.parametrize("name", ["fp8", "int4"])
def test_a_table_gives_the_same_model_whether_it_was_saved_or_read_out(files, name):
    cli(f"quantize m.onnx --data d.npy --format {name} --refine none --remainder fp32 --min-verdict bad -o first.onnx")
    cli("table first.onnx -o read.json")
    x = normal(8, 64, seed=2)
    for table in ("first.scales.json", "read.json"):
        assert "WARNING" not in cli(f"quantize m.onnx --scales {table}")
        np.testing.assert_array_equal(run(f"m.{name}.onnx", x)[0], run("first.onnx", x)[0])
    assert f"is for {name}" in cli("quantize m.onnx --scales read.json --format int8", status=2)
    assert "holds only INT8's" in cli("table first.onnx --format tensorrt-cache -o c", status=2)
    cli("table first.scales.json --format csv -o t.csv")
    listed = [
        float(line["scale"]) for line in csv.DictReader(Path("t.csv").read_text().splitlines()) if line["name"] == "w1"
    ]
    assert listed == np.ravel(scales(onnxq.table("first.scales.json"), "weight")["w1"]).tolist()
    cli("quantize first.onnx -o again.onnx")
    assert Path("again.onnx").read_bytes() == Path("first.onnx").read_bytes()
    cli("strip first.onnx -o bare.onnx")
    assert onnxq.check("bare.onnx").layer_formats == {}
    assert error_db("first.onnx", "bare.onnx", x) > (100 if name == "int4" else 22)


@pytest.mark.parametrize("name", ["fp8", "int4"])
def test_sensitivity_is_that_of_each_layer_alone_and_a_budget_is_met(name):
    model, data, x = mlp(width=64), normal(32, 64), normal(64, 64, seed=2)
    options = {"format": name, "refine": "none", "remainder": "fp32"}
    ranking = onnxq.sensitivity(model, data, onnxq.Recipe(**options), eval_data=x)
    for layer in ranking.layers:
        alone = quantize(model, data, exclude=["fc*"], include=[layer.name], **options)
        assert layer.sqnr_db == pytest.approx(true_db(model, alone, x), abs=0.05)
        assert (layer.activation_sqnr_db is None) == (name == "int4")
    least = ranking.together.sqnr_db + 0.5
    met = quantize(model, data, eval_data=x, min_sqnr=least, **options)
    assert (true_db(model, met, x) >= least, 0 < len(float_layers(met)) < 3) == (True, True)
    assert onnxq.quantize(model, data, met.recipe).model == met.model


def test_a_recipe_mixes_formats_and_its_table_keeps_them():
    model, data, x = mlp(4, batch=8, width=128), normal(64, 128), normal(8, 128, seed=2)
    result = quantize(model, data, overrides=MIXED, max_float=0)
    assert layer_formats(result) == {"fc0": "fp8", "fc1": "int4", "fc2": "fp16", "fc3": "int8"}
    assert error_db(model, result, x) > 17
    assert all(f"{name}: 1 of 4 weighted layers, 25.0%" in str(result) for name in ("INT8", "FP8", "INT4", "FP16"))
    assert layer_formats(quantize(model, data, scales=result.table)) == layer_formats(result)
    with pytest.raises(onnxq.Error, match="has fp8 scales for it"):
        quantize(model, data, scales=result.table, overrides=[{"nodes": "fc0", "format": "int8"}])
    pytest.importorskip("tensorrt_rtx")
    assert onnxq.check(result.model, build=True).kernels.layers == layer_formats(result)


def test_one_tensor_may_feed_an_int4_layer_but_not_two_kinds_of_quantizer():
    model, data = attention_block(), normal(16, 16, 64)
    result = quantize(model, data, overrides=[{"nodes": x, "format": "int4"} for x in ("query", "project")])
    assert layer_formats(result) == {
        **dict.fromkeys(("query", "project"), "int4"),
        **dict.fromkeys(("key", "value"), "int8"),
        **dict.fromkeys(("scores", "mixing")),  # fused in INT8, its result would reach an INT4 layer
    }
    with pytest.raises(onnxq.Error, match="'query' is FP8 and 'value' is INT8"):
        onnxq.plan(model, onnxq.Recipe(overrides=[{"nodes": "query", "format": "fp8"}]))
    with pytest.raises(onnxq.Error, match="INT4 weight and a quantized input, which TensorRT cannot build"):
        onnxq.plan(model, onnxq.Recipe(quantize_tensor=["x"], overrides=[{"nodes": "query", "format": "int4"}]))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--format fp8 --target onnxruntime", "runs: 'int8', 'int4'. For FP8, use --target tensorrt"),
        ("--format fp16 --target tensorrt8", "runs: 'int8'."),
        ("--format int4 --block-size 48", "expected one of 16, 32, 64, 128"),
        ("--block-size 64", "--block-size does not apply to INT8"),
        ("--format int4 --method max", "These apply: --refine, --weight-scale, --block-size"),
        ("--format int4 --weights pair", "--weights does not apply to INT4"),
        ("--format int4 --asymmetric", "Use --target onnxruntime"),
        ("--format fp8 --method kl", "applies to FP8: 'auto', 'percentile', 'mse', 'max', 'global'"),
        ("--format fp8 --weight-bits 6", "--weight-bits does not apply to FP8"),
        ("--format fp16 --refine full", "applies to FP16: 'none'"),
        ("--format fp16 --remainder fp32", "applies to FP16: 'fp16'"),
        ("--weight-bits 4", "or --format int4"),
    ],
)
def test_what_does_not_apply_is_refused_with_what_does(files, flags, message):
    assert message in cli(f"quantize m.onnx --data d.npy {flags}", status=2)
    assert sorted(path.name for path in Path().iterdir()) == ["d.npy", "m.onnx"]


def test_an_override_is_held_to_its_own_format():
    with pytest.raises(onnxq.Error, match="activation_bits in the override for nodes = 'fc0' does not apply to INT4"):
        onnxq.plan(mlp(), onnxq.Recipe(overrides=[{"nodes": "fc0", "format": "int4", "activation_bits": 8}]))
    (warning,) = onnxq.plan(mlp(), onnxq.Recipe(overrides=[{"nodes": "relu1", "format": "fp8"}])).warnings
    assert "it matches no layer" in warning


def test_the_defaults_that_a_written_recipe_lists_do_not_stand_in_another_formats_way(files):
    cli("quantize m.onnx --data d.npy --min-sqnr 5")
    assert "INT4 for tensorrt: 3 of 3" in cli("plan m.onnx --recipe m.int8.recipe.toml --format int4")
    assert "FP16 for tensorrt: 3 of 3" in cli("plan m.onnx --recipe m.int8.recipe.toml --format fp16")


def test_a_saved_table_of_fp8_and_int4_still_opens():
    """It was written for `fixtures/model.onnx`, and is never written again."""
    path, model, feed = FIXTURES / "v2.formats.scales.json", FIXTURES / "model.onnx", sentences(16, 5)
    saved = json.loads(path.read_text())
    assert (onnxq.table(path), saved["version"]) == (saved, 2)
    frozen = quantize(model, scales=path)
    assert (rows(frozen), rows(frozen, "weight")) == (rows(saved), rows(saved, "weight"))
    assert {"fp8", "int4"} <= set(layer_formats(frozen).values())
    assert sqnr(run(model, feed)[0], run(frozen.model, feed)[0]) > 18


@pytest.mark.parametrize(
    "change", [{"block_size": 0}, {"block_size": "64"}, {"axis": 2}, {"scale": [1.0, 2.0], "axis": 1}]
)
def test_a_damaged_row_of_blocks_is_refused(change):
    table = quantize(mlp(1), format="int4").table
    table["tensors"][0] |= change
    with pytest.raises(onnxq.Error, match='entry 0 of "tensors"'):
        quantize(mlp(1), scales=table)
