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
        if image.mode == "F":
            pixels = pixels.round().astype(np.uint8)
        return _letterbox(np.atleast_3d(pixels), width, height)
    if preprocess == "imagenet":
        return np.asarray(_centre_crop(image, width, height))
    return np.asarray(image.resize((width, height), _BILINEAR))


def _centre_crop(image: Image.Image, width: int, height: int) -> Image.Image:
    """torchvision's `Resize`, which rounds the long side down, and then its `CenterCrop`."""
    least_width = round(width * _IMAGENET_MARGIN)
    least_height = round(height * _IMAGENET_MARGIN)
    full_width = max(least_width, least_height * image.width // image.height)
    full_height = max(least_height, least_width * image.height // image.width)
    left = round((full_width - width) / 2)
    top = round((full_height - height) / 2)
    right = left + width
    bottom = top + height
    if full_width * full_height <= _MOST_UNCROPPED_PIXELS:
        return image.resize((full_width, full_height), _BILINEAR).crop((left, top, right, bottom))
    # A thin strip would grow to gigabytes. Resizing only the crop differs by rounding alone.
    x_scale = image.width / full_width
    y_scale = image.height / full_height
    box = (left * x_scale, top * y_scale, min(right * x_scale, image.width), min(bottom * y_scale, image.height))
    return image.resize((width, height), _BILINEAR, box)


def _letterbox(pixels: Array, width: int, height: int) -> Array:
    """Ultralytics' `LetterBox`. An odd row or column of padding goes to the bottom or the right."""
    old_height, old_width, channels = pixels.shape
    ratio = min(height / old_height, width / old_width)
    new_height = max(round(old_height * ratio), 1)
    new_width = max(round(old_width * ratio), 1)
    top = (height - new_height) // 2
    left = (width - new_width) // 2
    padded = np.full((height, width, channels), _LETTERBOX_GREY, np.uint8)
    padded[top : top + new_height, left : left + new_width] = _opencv_linear(pixels, new_width, new_height)
    return padded


def _opencv_linear(pixels: Array, width: int, height: int) -> Array:
    """`cv2.resize` with `INTER_LINEAR`, in its integer arithmetic. Pillow's bilinear filter blurs as it shrinks."""
    old_height, old_width, channels = pixels.shape
    columns = _neighbours(old_width, width)
    rows = _neighbours(old_height, height)
    # The two weights add 22 bits, which OpenCV shifts out as 4, 16 and 2.
    total = np.full((height, width, channels), 2, np.int32)  # half of the last shift, to round
    for row, row_weight in rows:
        lines = pixels[row]
        left, right = (lines.take(column, axis=1) * weight[:, None] for column, weight in columns)
        across = (left + right) >> 4
        total += (across * row_weight[:, None, None]) >> 16
    return (total >> 2).astype(np.uint8)


def _neighbours(old: int, new: int) -> list[tuple[Array, Array]]:
    """For each new position along an axis: the old one before it and the one after, each with its weight."""
    scale = 1 / (new / old)  # as OpenCV computes it: `old / new` may round another way
    centres = ((np.arange(new) + 0.5) * scale - 0.5).astype(np.float32)
    before = np.floor(centres)
    fraction = centres - before
    neighbours = []
    for position, weight in ((before, 1 - fraction), (before + 1, fraction)):
        index = position.clip(0, old - 1).astype(np.intp)
        fixed_point_weight = np.rint(weight * _WEIGHT_ONE).astype(np.int32)
        neighbours.append((index, fixed_point_weight))
    return neighbours
