"""Every source of samples, and what is wrong with some."""

import base64
import io
import json
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from PIL import Image

import onnxq
from onnxq.graph.load import load
from onnxq.runtime.opening import open_samples
from onnxq.runtime.ort_backends import Runtime
from tests.helpers import PLAIN, cli, error_db, inner_values, quantize, scales
from tests.nets import F32, Net, cnn, mlp, normal, sentences, transformer

DATA = normal(24, 32)


def polygraphy_feed(row):
    file = io.BytesIO()
    np.save(file, row[None])
    return {"x": {"array": base64.b64encode(file.getvalue()).decode(), "polygraphy_class": "ndarray"}}


def write_source(kind, folder):
    path = folder / kind
    if "." not in kind:
        path.mkdir()
        for junk in (".DS_Store", "Thumbs.db", "README.md", "._0.npy"):
            (path / junk).write_text("junk")
    if kind == "d.npy":
        np.save(path, DATA)
    elif kind == "fortran.npy":
        np.save(path, np.asfortranarray(DATA.astype(">f8")))
    elif kind == "d.npz":
        np.savez_compressed(path, x=DATA, labels=np.arange(24))
    elif kind == "d.py":
        np.save(folder / "beside.npy", DATA)
        path.write_text(f"import numpy\ndef load_data():\n  for x in numpy.load({str(folder / 'beside.npy')!r}):\n"
                        "    yield {'x': x[None]}")  # fmt: skip
    elif kind == "d.json":
        path.write_text(json.dumps([polygraphy_feed(row) for row in DATA]))
    elif kind == "chunks":
        for index, chunk in enumerate(np.split(DATA, [1, 10])):
            np.savez(path / f"{index}.npz", x=chunk)
    for index, row in enumerate(DATA):
        if kind == "rows":
            np.save(path / f"{index}.npy", row)
        elif kind == "polygraphy":
            (path / f"{index:010}.json").write_text(json.dumps(polygraphy_feed(row), indent=4))
        elif kind == "sets":
            (path / f"test_data_set_{index}").mkdir()
            for name, values in (("input_0.pb", row[None]), ("output_0.pb", 99 * row[None])):
                onnx.save_tensor(numpy_helper.from_array(values), path / f"test_data_set_{index}" / name)
    return path


class Reader:
    def __init__(self):
        self.rest = ({"x": row[None]} for row in DATA)

    def get_next(self):
        return next(self.rest, None)


OBJECTS = {
    "array": lambda: DATA,
    "float64": lambda: {"x": DATA.astype(float)},
    "generator": lambda: ({"x": row[None]} for row in DATA),
    "loader": lambda: [(chunk, np.zeros(len(chunk))) for chunk in np.split(DATA, 3)],
    "reader": Reader,
}


@pytest.mark.parametrize(
    "kind", [*OBJECTS, "d.npy", "fortran.npy", "d.npz", "d.py", "d.json", "chunks", "rows", "sets", "polygraphy"]
)
def test_every_source_gives_the_same_samples(kind, tmp_path):
    def source(name):
        (tmp_path / name).mkdir()
        return OBJECTS[kind]() if kind in OBJECTS else write_source(kind, tmp_path / name)

    result = quantize(mlp(), source("once"), **PLAIN)
    assert result.summary.calibration_samples == 24
    peaks = {name: np.abs(x).max() / 127 for name, x in inner_values(mlp(), DATA, ["x", "relu2_out"]).items()}
    assert {name: scales(result)[name] for name in peaks} == pytest.approx(peaks, rel=1e-5)
    assert quantize(mlp(), source("several passes")).model == quantize(mlp(), DATA).model


@pytest.mark.parametrize("method", ["max", "percentile", "kl", "mse"])
def test_order_and_batch_size_do_not_matter(method):
    data = normal(48, 3, 8, 8) * np.linspace(0, 30, 48, dtype=F32)[:, None, None, None]  # zeros first, the largest last
    wanted = scales(quantize(cnn(), data, method=method))
    assert scales(quantize(cnn(), data[::-1], method=method)) == wanted
    assert scales(quantize(cnn(), onnxq.Data(data, batch_size=7), method=method)) == pytest.approx(wanted, rel=1e-6)


def test_memory_is_flat_in_the_sample_count(tmp_path):
    model, peaks = mlp(2, width=256), []
    for count in (10, 400, 4000):
        np.savez(tmp_path / "d.npz", x=normal(count, 256))
        tracemalloc.start()
        assert (
            quantize(model, onnxq.Data(tmp_path / "d.npz", batch_size=8), **PLAIN).summary.calibration_samples == count
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 1_000_000  # of 3.7 MB more data


def test_max_samples():
    result = quantize(mlp(), onnxq.Data(DATA, max_samples=5), **PLAIN)
    assert scales(result)["x"] == pytest.approx(np.abs(DATA[:5]).max() / 127)


def test_a_negative_tensor_gets_its_range_from_the_magnitude():
    result = quantize(mlp(), -np.abs(DATA) - 5, method="percentile", percentile=99, remainder="fp32")
    assert scales(result)["x"] * 127 == pytest.approx(np.percentile(np.abs(DATA) + 5, 99), rel=0.01)


@pytest.mark.parametrize("options", [PLAIN, {}])
def test_samples_of_different_lengths(options):
    feeds = [sentences(1, seed, tokens=4 + seed) for seed in range(24)]
    result = quantize(transformer(outliers=1), feeds, **options)
    assert result.summary.dynamic_shapes["x"] == ([1, 4, 32], [1, 27, 32])
    assert error_db(transformer(outliers=1), result, sentences(8, 99)) > 30


@pytest.mark.parametrize(("batch", "used"), [(1, 100), (8, 96)])
def test_a_fixed_batch(folder, batch, used):
    onnx.save(mlp(batch=batch, width=32), "m.onnx")
    np.save("d.npy", normal(100, 32))
    output = cli("quantize m.onnx --data d.npy --method max --include fc*")
    assert f"Calibrated on {used} samples" in output
    assert ("4 more were NOT USED" in output) == (batch == 8)


def test_integers_are_widened():
    feed = sentences(8)
    narrow = feed | {"mask": feed["mask"].astype(np.int32)}
    assert quantize(transformer(), narrow, **PLAIN).model == quantize(transformer(), feed, **PLAIN).model


def test_a_scalar_and_a_state_beside_batched_inputs(tmp_path):
    net = Net()
    x, state, gain = net.input(["N", 32]), net.input([2, "N", 32], "state"), net.input([], "gain")
    model = net.model(net.dense(net.op("Mul", net.op("Add", x, state), gain, out="sum")))
    feeds = [{"x": normal(3, 32, seed=i), "state": normal(2, 3, 32, seed=-i % 99), "gain": F32(i)} for i in range(20)]
    for index, feed in enumerate(feeds):
        np.savez(tmp_path / f"{index}.npz", **feed)
    largest = max(np.abs((feed["x"] + feed["state"]) * feed["gain"]).max() for feed in feeds)
    assert scales(quantize(model, tmp_path, **PLAIN))["sum"] == pytest.approx(largest / 127)
    assert quantize(model, tmp_path).summary.comparison.sqnr_db > 30


def spoiled(value):
    data = normal(9, 3, 8, 8)
    data[6, 1, 2, 3] = value
    return data


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": spoiled(np.nan)}, "d.npz: input 'x', sample 6: got NaN, expected finite"),
        ({"x": spoiled(np.inf)}, "d.npz: input 'x', sample 6: got inf, expected finite"),
        ({"x": np.zeros((4, 3, 8, 8), np.uint8)}, "got uint8, expected float32"),
        ({"x": normal(4, 8, 8, 3)}, "got shape [4, 8, 8, 3], expected [N, 3, 8, 8]. The data looks NHWC"),
        ({"x": normal(4, 3, 9, 9)}, "got shape [4, 3, 9, 9], expected [N, 3, 8, 8]"),
        ({"X": normal(4, 3, 8, 8)}, "got 'X', expected 'x'. Rename 'X'"),
        ({"x": np.array([{}, []], object)}, "pickled Python objects, which are never loaded"),
        ({"x": normal(0, 3, 8, 8)}, "got 0 samples, expected at least 1"),
    ],
)
def test_bad_data_is_refused(folder, arrays, message):
    np.savez("d.npz", **arrays)
    said = cli("quantize m.onnx --data d.npz", status=2)
    assert message in said
    assert said.count("\n") == 1
    assert sorted(path.name for path in folder.iterdir()) == ["d.npy", "d.npz", "m.onnx"]


def test_links_are_followed_once_and_all_else_is_counted(tmp_path):
    root, elsewhere = tmp_path / "photos", tmp_path / "elsewhere"
    for place, greys in ((root / "a", (1, 2)), (elsewhere, (3, 4, 5))):
        place.mkdir(parents=True)
        for grey in greys:
            Image.new("L", (2, 2), grey).save(place / f"{grey}.png")
    for name in ("1.HEIC", "2.heic", "a/3.heic", "notes", ".DS_Store"):
        (root / name).write_text("junk")
    links = {"a/more": elsewhere, "a/more_again": elsewhere, "a/loop": root, "up": tmp_path, "gone": tmp_path / "no"}
    for name, target in links.items():
        (root / name).symlink_to(target)
    np.testing.assert_allclose(fed_images(root, [1, 1, 2, 2])[:, 0, 0, 0] * 255, [1, 2, 3, 4, 5], rtol=1e-6)
    (note,) = open_samples(root, load(cnn()), Runtime(), False).notes
    assert note.startswith(f"Read 5 file(s) in {root}, and skipped 3 .heic, 3 repeated folder(s), ")
    assert all(kind in note for kind in ("1 with no extension", "1 hidden", "1 broken link"))


@pytest.mark.parametrize(
    "command", ["quantize m.onnx", "compare m.onnx m.onnx", "sensitivity m.onnx", "calibrate m.onnx -o s.npz"]
)
def test_each_command_says_what_it_skipped(folder, command):
    Path("arrays").mkdir()
    np.save("arrays/1.npy", normal(4, 3, 8, 8))
    Path("arrays/2.heic").write_text("junk")
    assert "Read 1 file(s) in arrays, and skipped 1 .heic" in cli(command, "--data arrays")


def test_a_folder_with_no_samples_says_what_it_has(folder):
    Path("photos").mkdir()
    Path("photos/1.heic").write_text("junk")
    assert "no samples (it has 1 .heic)" in cli("quantize m.onnx --data photos", status=2)


def test_one_batch_of_ones_is_named_as_such():
    assert "'x' is always 1" in str(onnxq.compare(mlp(), mlp(), np.ones((1, 32), F32)))


@pytest.mark.parametrize("rows", [1, 8])
def test_ones_are_not_taken_for_zeros(rows):
    result = quantize(mlp(), [{"x": np.ones((rows, 32), F32)}])
    assert "'x' is always 1" in str(result.summary)
    assert "zero in every sample" not in str(result.summary)


def test_a_missing_provider_is_an_error(folder):
    assert "got 'Imaginary', expected one" in cli("quantize m.onnx --data d.npy --provider Imaginary", status=2)
    cli("quantize m.onnx --data d.npy --provider cpu --method max")


def fed_images(path, shape, **options):
    """What the model gets, seen through a metric."""
    net, seen = Net(), []
    model = net.model(net.op("Identity", net.input(shape), out="y"))
    onnxq.compare(model, model, onnxq.Data(path, **options), metric=lambda want, _: seen.extend(want) or 0)
    return np.concatenate([one["y"] for one in seen])


def test_odd_photos_read_as_the_clean_one(tmp_path):
    grey = np.add.outer(np.arange(12) * 15, np.arange(16) * 4).astype(np.uint8)
    image = Image.fromarray(grey)
    image.convert("RGB").save(tmp_path / "0.JPG", quality=100)
    image.save(tmp_path / "1.png")
    image.convert("CMYK").save(tmp_path / "2.jpeg", quality=100)
    image.convert("RGBA").save(tmp_path / "3.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "4.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "5.jpg", quality=100, exif=exif)
    Path(tmp_path, "Thumbs.db").write_text("junk")
    np.testing.assert_allclose(fed_images(tmp_path, ["N", 3, 12, 16]), np.tile(grey / 255, (6, 3, 1, 1)), atol=0.01)


def test_preprocessing(tmp_path):
    Image.new("RGB", (40, 20), (255, 0, 51)).save(tmp_path / "0.png")
    imagenet = fed_images(tmp_path, ["N", 3, 14, 14], preprocess="imagenet")[0, :, 7, 7]
    np.testing.assert_allclose(imagenet, [0.515 / 0.229, -0.456 / 0.224, -0.206 / 0.225], rtol=1e-5)
    letterbox = fed_images(tmp_path, ["N", "H", "W", 3], preprocess="yolo", size=16, bgr=True)[0, :, 8]
    np.testing.assert_allclose(letterbox * 255, [[114] * 3] * 4 + [[51, 0, 255]] * 8 + [[114] * 3] * 4, rtol=1e-5)
    np.testing.assert_allclose(fed_images(tmp_path, [1, 3, 2, 2], mean=0.5, std=0.5)[0, :, 0, 0], [1, -1, -0.6], 1e-5)
