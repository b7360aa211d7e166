"""Folders of images, turned into what a vision model takes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from onnxq.data.batch import RawFeed
from onnxq.data.image_files import ImageFiles
from onnxq.data.numpy_files import StoredArray
from onnxq.data.options import Data, as_tuple
from onnxq.data.resizing import resized
from onnxq.errors import Error, quoted
from onnxq.graph.ir import Tensor
from onnxq.graph.shapes import shape_text
from onnxq.numerics.arrays import Array

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".gif", ".avif")
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def read_images(paths: Sequence[Path], data: Data, inputs: Sequence[Tensor]) -> Iterator[RawFeed]:
    """A raw feed for each image, resized and normalized for the model's one input."""
    tensor, channel_axis = _image_input(inputs)
    channels = tensor.dim(channel_axis) or 3
    height, width = _size(tensor, channel_axis, data)
    imagenet = data.preprocess == "imagenet"
    mean = np.array(as_tuple(data.mean) or (_IMAGENET_MEAN if imagenet else 0), np.float32)
    std = np.array(as_tuple(data.std) or (_IMAGENET_STD if imagenet else 1), np.float32)
    takes_bytes = tensor.dtype == np.uint8
    if takes_bytes and (data.mean is not None or data.std is not None):
        raise Error(f"input {tensor.name!r} takes uint8 pixels, which cannot be normalized. Drop --mean and --std")
    if channels == 1 and not takes_bytes and max(mean.size, std.size) > 1:
        raise Error(f"input {tensor.name!r} has one channel: got a mean or std of three, expected one number each")
    files = ImageFiles(paths, "L" if channels == 1 else "RGB")

    def decode(path: Path) -> Array:
        pixels = resized(files.read(path), width, height, data.preprocess)
        pixels = np.broadcast_to(np.atleast_3d(pixels), (height, width, channels))
        pixels = pixels.round().astype(np.uint8) if takes_bytes else (pixels / np.float32(255) - mean) / std
        return np.moveaxis(pixels[..., ::-1] if data.bgr else pixels, -1, channel_axis)[None]

    shape = (1, channels, height, width) if channel_axis == -3 else (1, height, width, channels)
    for path in paths:
        lazy = _Undecoded(partial(decode, path), shape, np.uint8 if takes_bytes else np.float32)
        yield RawFeed({tensor.name: lazy}, str(path))


class _Undecoded(StoredArray):
    """An image that is decoded only when read, so that one of another shard costs nothing."""

    def __init__(self, decode: Callable[[], Array], shape: tuple[int, ...], dtype: type) -> None:
        self._decode, self.shape, self.dtype = decode, shape, np.dtype(dtype)

    def __getitem__(self, rows: slice) -> Array:
        return self._decode()[rows]

    def whole(self) -> Array:
        return self._decode()


def _image_input(inputs: Sequence[Tensor]) -> tuple[Tensor, int]:
    """The model's one input, and its channel axis counted from the end."""
    if len(inputs) != 1:
        raise Error(
            f"data: got images, which fill one input; the model has {quoted(tensor.name for tensor in inputs)}. "
            "Give .npz files or a script that fill them all"
        )
    tensor = inputs[0]
    if tensor.rank in (3, 4):
        for axis in (-3, -1):
            if tensor.dim(axis) in (1, 3):
                return tensor, axis
    if tensor.rank not in (4, None) or tensor.dim(-3) is not None:
        raise Error(
            f"data: got images, but input {tensor.name!r} is {shape_text(tensor.shape)}; expected NCHW or NHWC with "
            "1 or 3 channels. Give the samples as .npy or .npz"
        )
    return tensor, -3


def _size(tensor: Tensor, channel_axis: int, data: Data) -> tuple[int, int]:
    if sides := as_tuple(data.size):
        return sides[0], sides[-1]
    height, width = (tensor.dim(axis) for axis in (-3, -2, -1) if axis != channel_axis)
    if height is None or width is None:
        raise Error(f"input {tensor.name!r} is {shape_text(tensor.shape)}, which fixes no image size. Give --size")
    return height, width
