"""Images of every depth, and resizing to the same pixels as torchvision and Ultralytics."""

import itertools
import math
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import onnxq
from tests.data.test_data import fed_images
from tests.nets import F32

RAMP = np.linspace(0, 1, 48).reshape(6, 8)


def save(folder, name, pixels):
    if pixels.ndim == 2:
        Image.fromarray(pixels).save(folder / name)
        return

    def chunk(content):  # Pillow writes no 16-bit colour
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header = b"IHDR" + struct.pack(">IIBBBBB", *pixels.shape[1::-1], 16, 2, 0, 0, 0)
    lines = b"IDAT" + zlib.compress(b"".join(b"\0" + line.astype(">u2").tobytes() for line in pixels))
    (folder / name).write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(lines) + chunk(b"IEND"))


def ramp(white, dtype, colour=False):
    return (np.dstack([RAMP] * 3) * white if colour else RAMP * white).astype(dtype)


@pytest.mark.parametrize(
    ("name", "pixels", "error"),
    [
        ("a.tif", ramp(1, F32), 1e-6),
        ("a.tif", ramp(255, F32), 1e-6),
        ("a.tif", ramp(65535, np.int32), 2e-5),
        ("a.tif", ramp(65535, ">u2"), 2e-5),
        ("a.png", ramp(65535, np.uint16), 2e-5),
        ("a.pgm", ramp(65535, np.uint16), 2e-5),
        ("a.png", ramp(65535, np.uint16, colour=True), 1 / 255),
    ],
)
def test_deep_images_are_read_from_0_to_1(tmp_path, name, pixels, error):
    save(tmp_path, name, pixels)
    np.testing.assert_allclose(fed_images(tmp_path, [1, 3, 6, 8])[0], [RAMP] * 3, atol=error)
    np.testing.assert_allclose(fed_images(tmp_path, [1, 1, 6, 8], preprocess="yolo")[0, 0], RAMP, atol=1 / 255)


def test_a_tiff_that_declares_12_bits(tmp_path):
    values = ramp(4095, int)
    bits = int("".join(f"{value:012b}" for value in values.flat), 2).to_bytes(72, "big")
    tags = {256: 8, 257: 6, 258: 12, 259: 1, 262: 1, 273: 8, 278: 6, 279: len(bits)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    (tmp_path / "a.tif").write_bytes(b"II*\0" + struct.pack("<I72sH", 80, bits, len(tags)) + entries + bytes(4))
    np.testing.assert_allclose(fed_images(tmp_path, [1, 1, 6, 8])[0, 0], values / 4095, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "pixels", "message"),
    [
        ("a.png", ramp(4095, np.uint16), "16-bit integers from 0 to 4095, expected 0 to 65535. No such image"),
        ("a.png", ramp(4095, np.uint16, colour=True), "16-bit colours from 0 to 4095, expected 0 to 65535. No such"),
        ("a.png", ramp(8191, np.uint16), "16-bit integers from 0 to 8191, .* seem to use only 13 bits"),
        ("a.png", ramp(16383, np.uint16), "16-bit integers from 0 to 16383, .* seem to use only 14 bits"),
        ("a.tif", ramp(32767, np.uint16), "16-bit integers from 0 to 32767, .* seem to use only 15 bits"),
        ("a.png", ramp(16383, np.uint16, colour=True), "16-bit colours from 0 to 16383, .* only 14 bits"),
        ("a.tif", ramp(255, np.int32), "32-bit integers from 0 to 255, expected 0 to 65535. No such image"),
        ("a.tif", ramp(100_000, np.int32), "32-bit integers from 0 to 100000, expected 0 to 65535. Rescale"),
        ("a.tif", ramp(9000, np.int32) - 1000, "32-bit integers from -1000 to 8000"),
        ("a.tif", ramp(2, F32) - 1, "floats from -1 to 1, expected 0 to 1, or 0 to 255"),
        ("a.tif", ramp(4, F32), "floats from 0 to 4, expected 0 to 1, or 0 to 255"),
        ("a.tif", ramp(np.nan, F32), "floats from nan"),
    ],
)
def test_an_unknown_range_is_refused(tmp_path, name, pixels, message):
    save(tmp_path, name, pixels)
    with pytest.raises(onnxq.Error, match=f"{name}: got {message}"):
        fed_images(tmp_path, [1, 3, 6, 8])


@pytest.mark.parametrize("whites", [(0, 1000, 65535), (65535, 1000, 0)])
def test_a_dark_image_among_bright_ones_stays_dark(tmp_path, whites):
    for index, white in enumerate(whites):
        save(tmp_path, f"{index}.png", ramp(white, np.uint16))
    wanted = [ramp(white, int) / 65535 for white in whites]
    np.testing.assert_allclose(fed_images(tmp_path, ["N", 1, 6, 8])[:, 0], wanted, atol=1e-6)


def photo(folder, width, height):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))
    image.save(folder / "a.bmp")
    return image


def fed_pixels(folder, side, preprocess):
    return np.rint(255 * fed_images(folder, [1, side, side, 3], preprocess=preprocess, mean=0, std=1)[0])


@pytest.mark.parametrize(
    ("stored", "resized", "left", "top"),
    [((640, 427), (383, 256), 80, 16), ((427, 640), (256, 383), 16, 80), ((500, 375), (341, 256), 58, 16)],
)
def test_imagenet_crops_as_torchvision_does(tmp_path, stored, resized, left, top):
    wanted = np.asarray(photo(tmp_path, *stored).resize(resized, Image.Resampling.BILINEAR))
    np.testing.assert_array_equal(fed_pixels(tmp_path, 224, "imagenet"), wanted[top : top + 224, left : left + 224])


def test_imagenet_on_a_thin_strip(tmp_path):
    middle = photo(tmp_path, 3000, 2).crop((1498, 0, 1502, 2)).resize((512, 256), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(fed_pixels(tmp_path, 224, "imagenet"), np.asarray(middle)[16:240, 144:368], atol=1)


def four_neighbours(pixels, width, height):
    """Bilinear resizing with no antialiasing, pixel by pixel."""
    result = np.zeros((height, width, 3))
    for y, x in np.ndindex(height, width):
        row, column = (y + 0.5) * pixels.shape[0] / height - 0.5, (x + 0.5) * pixels.shape[1] / width - 0.5
        for i, j in itertools.product(*((math.floor(at), math.floor(at) + 1) for at in (row, column))):
            value = pixels[min(max(i, 0), pixels.shape[0] - 1), min(max(j, 0), pixels.shape[1] - 1)]
            result[y, x] += value * (1 - abs(row - i)) * (1 - abs(column - j))
    return result


@pytest.mark.parametrize(
    ("stored", "resized", "left", "top"),
    [
        ((1920, 1080), (32, 18), 0, 7),
        ((70, 97), (23, 32), 4, 0),
        ((13, 7), (32, 17), 0, 7),
        ((3000, 2), (32, 1), 0, 15),
    ],
)
def test_yolo_letterboxes_as_ultralytics_does(tmp_path, stored, resized, left, top):
    wanted = np.full((32, 32, 3), 114.0)
    inside = four_neighbours(np.asarray(photo(tmp_path, *stored)), *resized)
    wanted[top : top + resized[1], left : left + resized[0]] = inside
    np.testing.assert_allclose(fed_pixels(tmp_path, 32, "yolo"), wanted, atol=0.9)


def test_yolo_rounds_as_opencv_does(tmp_path):
    save(tmp_path, "a.png", (np.arange(9).reshape(3, 3) * 97 % 256).astype(np.uint8))
    from_opencv = [
        [0, 39, 97, 155, 194],
        [14, 53, 111, 169, 208],
        [35, 74, 132, 190, 229],
        [56, 95, 153, 119, 96],
        [70, 109, 167, 71, 8],
    ]
    np.testing.assert_array_equal(fed_pixels(tmp_path, 5, "yolo")[..., 0], from_opencv)


def test_options_may_be_numpy_numbers(tmp_path):
    for index in range(3):
        save(tmp_path, f"{index}.png", np.full((4, 4), 51, np.uint8))
    options = {"max_samples": np.int64(2), "batch_size": np.int32(2), "size": (np.int64(2), np.uint8(3))}
    options |= {"mean": [F32(0.1), F32(0.2), F32(0.3)], "std": F32(0.5), "bgr": np.True_}
    fed = fed_images(tmp_path, ["N", "H", "W", 3], **options)
    np.testing.assert_allclose(fed, np.broadcast_to([-0.2, 0, 0.2], (2, 2, 3, 3)), atol=1e-6)
