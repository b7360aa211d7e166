"""Which file of a folder is the model, what it brings for the data, and how its copy is written."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import onnxq
from onnxq.model_folder.layout import source_layout
from tests.helpers import cli, constants, error_db, quantize
from tests.nets import cnn, mlp, normal

QUICK = onnxq.Recipe(method="max", remainder="fp32")


@pytest.fixture
def hub(folder):
    """The CNN as the Hub has it, beside a quantized and an FP16 variant."""
    root = Path("hub")
    (root / "onnx").mkdir(parents=True)
    onnx.save(cnn(), root / "onnx" / "model.onnx", save_as_external_data=True, location="model.onnx_data")
    onnx.save(quantize(cnn(), normal(4, 3, 8, 8), method="max").model, root / "onnx" / "a.onnx")
    onnx.save(quantize(cnn(), normal(4, 3, 8, 8), format="fp16").model, root / "onnx" / "b.onnx")
    (root / "onnx" / "model_O2.onnx").write_text("version https://git-lfs.github.com/spec/v1")
    (root / "preprocessor_config.json").write_text(json.dumps({"size": 8, "image_mean": 0.5, "image_std": 0.25}))
    (root / "model.safetensors").write_text("weights")
    (root / "own_code.py").write_text("raise SystemExit")
    return root


def names_in(root):
    return sorted(path.relative_to(root).as_posix() for path in Path(root).rglob("*") if path.is_file())


def test_the_float_model_is_taken_with_its_preprocessor(hub):
    Path("photos").mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (8, 8, 8, 3), np.uint8)
    for index, image in enumerate(pixels):
        Image.fromarray(image).save(f"photos/{index}.png")
    printed = cli("quantize hub/ --data photos --method max --remainder fp32")
    assert names_in("hub.int8") == [
        "onnx/model.onnx",
        "onnx/model.onnx_data",
        "onnx/model.scales.json",
        "own_code.py",
        "preprocessor_config.json",
    ]
    assert "model.safetensors" in printed
    arrays = ((pixels / 255 - 0.5) / 0.25).transpose(0, 3, 1, 2).astype(np.float32)
    assert (
        error_db(quantize(cnn(), arrays, method="max", remainder="fp32").model, "hub.int8/onnx/model.onnx", arrays) > 50
    )
    compared = onnxq.compare("hub", "hub.int8", "photos")
    assert compared.sqnr_db == pytest.approx(onnxq.compare(cnn(), "hub.int8/onnx/model.onnx", arrays).sqnr_db, abs=0.5)
    assert "Passed" in cli("check hub.int8")
    assert "would drop the normalization" in cli("quantize hub --data photos --size 8", status=2)


def test_a_folder_with_no_clear_model_is_refused_with_what_it_has(hub):
    def refusal():
        with pytest.raises(onnxq.Error) as raised:
            source_layout(hub)
        return str(raised.value)

    onnx.save(cnn(seed=1), hub / "onnx" / "other.onnx")
    assert "'onnx/model.onnx', 'onnx/other.onnx', which have the same inputs" in refusal()
    onnx.save(mlp(), hub / "onnx" / "other.onnx")
    assert "Give one file as the model" in refusal()
    for name in ("other", "model", "model_O2", "b"):
        (hub / "onnx" / f"{name}.onnx").unlink()
    assert "already quantized ('onnx/a.onnx')" in refusal()
    (hub / "onnx").rename(hub / "unet")
    assert "only in subfolders ('unet/a.onnx')" in refusal()
    (hub / "unet" / "a.onnx").unlink()
    assert "no .onnx file (its files: 'model.safetensors'" in refusal()


@pytest.mark.parametrize("name", ["../m.onnx", "/m.onnx", 3])
def test_no_path_in_the_settings_leads_outside(hub, name):
    (hub / "genai_config.json").write_text(json.dumps({"model": {"decoder": {"filename": name}}}))
    assert "expected one inside the folder" in cli("quantize hub --data d.npy", status=2)


def test_a_link_to_elsewhere_is_not_copied(hub):
    (hub / "notes.txt").symlink_to(Path("d.npy").absolute())
    saved = onnxq.quantize(hub, "d.npy", QUICK).save("out")
    assert "notes.txt" not in names_in("out")
    assert "'notes.txt'" in saved.usage[0]


def test_only_an_earlier_result_is_replaced(hub):
    result = onnxq.quantize(hub, "d.npy", QUICK)
    result.save("out")
    result.save("out")
    Path("out/mine.txt").write_text("mine")
    for place, message in (
        ("out", "it holds 'mine.txt'"),
        ("hub", "never changed"),
        ("hub/int8", "never changed"),
        (".", "it holds"),
    ):
        with pytest.raises(onnxq.Error, match=message):
            result.save(place)
    assert Path("out/mine.txt").read_text() == "mine"


def test_a_failure_leaves_the_earlier_result_and_nothing_else(hub, monkeypatch):
    onnxq.quantize(hub, "d.npy", QUICK).save("out")
    before = names_in("."), constants(onnx.load("out/onnx/model.onnx"))

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    result = onnxq.quantize(hub, 3 * normal(8, 3, 8, 8), QUICK)
    monkeypatch.setattr("shutil.copyfileobj", full_disk)
    with pytest.raises(onnxq.Error, match="No space"):
        result.save("out", json="summary.json")
    assert names_in(".") == before[0]
    np.testing.assert_equal(constants(onnx.load("out/onnx/model.onnx")), before[1])
