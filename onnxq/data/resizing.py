"""Resizing an image to the same pixels as the library that the model was trained with."""

import numpy as np
from PIL import Image

from onnxq.numerics.arrays import Array

_BILINEAR = Image.Resampling.BILINEAR
_IMAGENET_MARGIN = 256 / 224
_MOST_UNCROPPED_PIXELS = 1 << 24
_LETTERBOX_GREY = 114
_WEIGHT_ONE = 1 << 11  # OpenCV's fixed point


def resized(image: Image.Image, width: int, height: int, preprocess: str | None) -> Array:
    """The pixels at the model's size, from 0 to 255."""
    if preprocess == "yolo":
        pixels = np.asarray(image)
        return _letterbox(
            np.atleast_3d(pixels.round().astype(np.uint8) if image.mode == "F" else pixels), width, height
        )
    if preprocess == "imagenet":
        return np.asarray(_centre_crop(image, width, height))
    return np.asarray(image.resize((width, height), _BILINEAR))


def _centre_crop(image: Image.Image, width: int, height: int) -> Image.Image:
    """torchvision's `Resize`, which rounds the long side down, and then its `CenterCrop`."""
    wide, high = round(width * _IMAGENET_MARGIN), round(height * _IMAGENET_MARGIN)
    wide, high = max(wide, high * image.width // image.height), max(high, wide * image.height // image.width)
    left, top = round((wide - width) / 2), round((high - height) / 2)
    if wide * high <= _MOST_UNCROPPED_PIXELS:
        return image.resize((wide, high), _BILINEAR).crop((left, top, left + width, top + height))
    # A thin strip would grow to gigabytes. Resizing only the crop differs by rounding alone.
    across, down = image.width / wide, image.height / high
    box = left * across, top * down, min((left + width) * across, image.width), min((top + height) * down, image.height)
    return image.resize((width, height), _BILINEAR, box)


def _letterbox(pixels: Array, width: int, height: int) -> Array:
    """Ultralytics' `LetterBox`. An odd row or column of padding goes to the bottom or the right."""
    ratio = min(height / pixels.shape[0], width / pixels.shape[1])
    high, wide = (max(round(side * ratio), 1) for side in pixels.shape[:2])
    top, left = (height - high) // 2, (width - wide) // 2
    padded = np.full((height, width, pixels.shape[2]), _LETTERBOX_GREY, np.uint8)
    padded[top : top + high, left : left + wide] = _opencv_linear(pixels, wide, high)
    return padded


def _opencv_linear(pixels: Array, width: int, height: int) -> Array:
    """`cv2.resize` with `INTER_LINEAR`, in its integer arithmetic. Pillow's bilinear filter blurs as it shrinks."""
    columns, rows = _neighbours(pixels.shape[1], width), _neighbours(pixels.shape[0], height)
    total = np.full((height, width, pixels.shape[2]), 2, np.int32)  # half of the last shift, to round
    for row, row_weight in rows:
        lines = pixels[row]
        left, right = (lines.take(column, axis=1) * weight[:, None] for column, weight in columns)
        total += (((left + right) >> 4) * row_weight[:, None, None]) >> 16
    return (total >> 2).astype(np.uint8)


def _neighbours(old: int, new: int) -> list[tuple[Array, Array]]:
    """For each new position along an axis: the old one before it and the one after, each with its weight."""
    centres = ((np.arange(new) + 0.5) * (1 / (new / old)) - 0.5).astype(np.float32)
    before = np.floor(centres)
    share = centres - before
    return [
        (index.clip(0, old - 1).astype(np.intp), np.rint(weight * _WEIGHT_ONE).astype(np.int32))
        for index, weight in ((before, 1 - share), (before + 1, share))
    ]
