"""Other tools' tables, edits by hand, and the files that released versions wrote."""

import csv
import json
import struct
from pathlib import Path

import numpy as np
import pytest
from onnxruntime.quantization.CalTableFlatBuffers.TrtTable import TrtTable

import onnxq
from tests.helpers import PLAIN, cli, error_db, float_layers, inner_values, quantize, scales
from tests.nets import cnn, normal, oddly_named, sentences, transformer

IMAGES = normal(32, 3, 8, 8)
FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_exports_keep_names_and_scales(tmp_path):
    result = quantize(oddly_named(), normal(16, 32), **PLAIN)
    wanted = scales(result)
    for form in ("json", "csv", "tensorrt-cache", "ort-flatbuffer"):
        onnxq.table(result.table, tmp_path / form, form)
    assert json.loads((tmp_path / "json").read_text()) == result.table

    header, *lines = (tmp_path / "tensorrt-cache").read_text("utf-8").splitlines()
    assert header.startswith("TRT-")
    assert {x.rpartition(": ")[0]: struct.unpack(">f", bytes.fromhex(x[-8:]))[0] for x in lines} == wanted
    assert scales(quantize(oddly_named(), scales=tmp_path / "tensorrt-cache")) == wanted

    stored = TrtTable.GetRootAs((tmp_path / "ort-flatbuffer").read_bytes())
    entries = map(stored.Dict, range(stored.DictLength()))
    assert {one.Key().decode(): float(one.Value()) / 127 for one in entries} == pytest.approx(wanted)

    with (tmp_path / "csv").open(encoding="utf-8", newline="") as file:
        listed = {row["name"]: float(row["scale"]) for row in csv.DictReader(file) if row["kind"] == "activation"}
    assert listed == {name.replace("=", "'="): scale for name, scale in wanted.items()}


def test_all_tensors_lists_the_sources_activations():
    names = [node.output[0] for node in cnn().graph.node]
    wanted = {name: np.abs(x).max() / 127 for name, x in inner_values(cnn(), IMAGES, ["x", *names]).items()}
    assert scales(quantize(cnn(), IMAGES, all_tensors=True, **PLAIN)) == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("form", ["tensorrt-cache", "ort-flatbuffer"])
def test_smoothed_scales_are_not_exported_for_the_source(tmp_path, form):
    result = quantize(transformer(), sentences(32))
    for source in (result.table, result.model):
        with pytest.raises(onnxq.Error, match="--refine none"):
            onnxq.table(source, tmp_path / "out", form)
    assert not list(tmp_path.iterdir())


def test_a_cache_edited_by_hand(folder):
    cli("quantize m.onnx --data d.npy --method max --remainder fp32 --all-tensors")
    cli("table m.int8.scales.json --format tensorrt-cache -o c.cache")
    lines = Path("c.cache").read_text().splitlines()
    Path("edited.cache").write_bytes("\r\n\r\n".join(line[:-8] + line[-8:].upper() for line in lines).encode())
    for name in ("c", "edited"):
        cli(f"quantize m.onnx --scales {name}.cache -o {name}.onnx")
    assert Path("c.onnx").read_bytes() == Path("edited.onnx").read_bytes()
    assert error_db("m.int8.onnx", "c.onnx", IMAGES) > 100
    Path("c.cache").write_text("\n".join([*lines[:2], "skip: 3c01zz", *lines[2:]]))
    assert "c.cache, line 3: got 'skip: 3c01zz'" in cli("quantize m.onnx --scales c.cache", status=2)


def test_a_table_edited_by_hand(folder):
    cli("quantize m.onnx --data d.npy --method max -o first.onnx")
    lines = Path("first.scales.json").read_text().splitlines()
    number = next(index for index, line in enumerate(lines) if '"name": "skip"' in line)

    def edit(scale):
        row = json.dumps(json.loads(lines[number].rstrip(",")) | {"scale": scale})
        Path("t.json").write_bytes("\r\n".join(["", *lines[:number], row + ",", *lines[number + 1 :]]).encode())

    edit(0.125)
    assert scales(quantize("m.onnx", scales="t.json"))["skip"] == 0.125
    for bad in (-1, "big", None, [1, 2]):
        edit(bad)
        assert f"t.json, line {number + 2}: " in cli("quantize m.onnx --scales t.json", status=2)


def test_version_1_files_still_open():
    """They were written for `fixtures/model.onnx`, and are never written again."""
    model, feed = FIXTURES / "model.onnx", sentences(16, 5)
    saved = json.loads((FIXTURES / "v1.scales.json").read_text())
    assert onnxq.table(FIXTURES / "v1.scales.json") == saved
    frozen = quantize(model, scales=FIXTURES / "v1.scales.json")
    assert (scales(frozen), frozen.table["rewrites"]) == (scales(saved), saved["rewrites"])
    assert error_db(model, frozen, feed) > 30

    recipe = onnxq.Recipe.load(FIXTURES / "v1.recipe.toml")
    result = onnxq.quantize(model, None, recipe, stats=FIXTURES / "v1.stats")
    assert set(float_layers(result)) == {"query", "key", "value", "scores", "mixing"}
    assert scales(result) == pytest.approx(
        scales(quantize(model, sentences(32), exclude=["query", "key", "value"], **PLAIN)), rel=1e-4
    )


def test_a_cache_that_is_cut_off(tmp_path):
    path, head = tmp_path / "c", "TRT-8601-EntropyCalibration2\nx: 3c010a14\n"
    last = "relu:0: 3d4ccccd"
    for length in range(1, len(last)):
        for end in ("", "\r\n"):
            path.write_text(head + last[:length] + end)
            with pytest.raises(onnxq.Error, match="c, line 3: got "):
                onnxq.table(path)
    # TensorRT writes no leading zeros, as for an empty tensor, or a constant of float32's least normal number.
    path.write_text(f"{head}tiny: 10204\n{last}\nempty: 0")
    assert scales(onnxq.table(path)) == pytest.approx({"x": 1 / 127, "relu:0": 0.05}, rel=1e-3)
