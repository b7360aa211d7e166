"""Folders of images, turned into what a vision model takes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from onnxq.data.base import Source, SourceRequest
from onnxq.data.batch import RawFeed
from onnxq.data.file_kinds import IMAGE_SUFFIXES
from onnxq.data.images.files import ImageFiles
from onnxq.data.images.resizing import resized
from onnxq.data.images.steps import ImageSteps
from onnxq.data.options import Data, as_tuple
from onnxq.data.preprocessor import Preprocessor, input_for, unpadded_feed
from onnxq.data.stored_array import NUMPY_SUFFIXES, StoredArray
from onnxq.errors import Error
from onnxq.graph.ir import Tensor
from onnxq.graph.shapes import shape_text
from onnxq.numerics.arrays import Array

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)
# The axis of the channels, counted from the end.
_CHANNELS_FIRST = -3
_CHANNELS_LAST = -1


def open_images(request: SourceRequest) -> Source | None:
    """The source for a folder that has images. If it has arrays too, an option for images must settle the choice."""
    paths = request.folder_files_with(IMAGE_SUFFIXES)
    if not paths:
        return None
    arrays = request.folder_files_with(NUMPY_SUFFIXES)
    if arrays and not request.data.has_image_options and request.data.preprocessor is None:
        raise Error(
            f"{request.path}: got both arrays ({arrays[0].name}) and images ({paths[0].name}), expected one kind"
        )
    if request.data.preprocessor is not None:
        preprocessor = Preprocessor(Path(request.data.preprocessor))
        feeds = partial(_preprocessed, paths, ImageSteps.of(preprocessor), request.inputs)
        return Source(feeds, repeats=True, kind="images", files=[*paths, preprocessor.path])
    return Source(partial(_read_images, paths, request.data, request.inputs), repeats=True, kind="images", files=paths)


def _preprocessed(paths: Sequence[Path], steps: ImageSteps, inputs: Sequence[Tensor]) -> Iterator[RawFeed]:
    tensor = input_for("images", inputs)
    channel_axis = _channel_axis(tensor)
    files = ImageFiles(paths, "RGB")
    for path in paths:
        values = np.moveaxis(steps.pixels(files.read(path), str(path)), -1, channel_axis)[None]
        yield RawFeed(unpadded_feed(inputs, tensor, values), str(path))


def _read_images(paths: Sequence[Path], data: Data, inputs: Sequence[Tensor]) -> Iterator[RawFeed]:
    """A raw feed for each image, resized and normalized for the model's one input."""
    tensor = input_for("images", inputs)
    channel_axis = _channel_axis(tensor)
    channels = tensor.dim(channel_axis) or 3
    height, width = _size(tensor, channel_axis, data)
    mean, std = _mean_and_std(data)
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
        if data.bgr:
            pixels = pixels[..., ::-1]
        return np.moveaxis(pixels, -1, channel_axis)[None]

    shape = (1, channels, height, width) if channel_axis == _CHANNELS_FIRST else (1, height, width, channels)
    dtype = np.uint8 if takes_bytes else np.float32
    for path in paths:
        image = _Undecoded(partial(decode, path), shape, dtype)
        yield RawFeed(unpadded_feed(inputs, tensor, image), str(path))


class _Undecoded(StoredArray):
    """An image that is decoded only when read, so that one of another shard costs nothing."""

    def __init__(self, decode: Callable[[], Array], shape: tuple[int, ...], dtype: type) -> None:
        self._decode = decode
        self.shape = shape
        self.dtype = np.dtype(dtype)

    def __getitem__(self, rows: slice) -> Array:
        return self._decode()[rows]

    def whole(self) -> Array:
        return self._decode()


def _channel_axis(tensor: Tensor) -> int:
    """Where the input has 1 or 3 channels. If its shape leaves that open, the channels come first."""
    if tensor.rank in (3, 4):
        for axis in (_CHANNELS_FIRST, _CHANNELS_LAST):
            if tensor.dim(axis) in (1, 3):
                return axis
    if tensor.rank in (4, None) and tensor.dim(_CHANNELS_FIRST) is None:
        return _CHANNELS_FIRST
    raise Error(
        f"data: got images, but input {tensor.name!r} is {shape_text(tensor.shape)}; expected NCHW or NHWC with "
        "1 or 3 channels. Give the samples as .npy or .npz"
    )


def _size(tensor: Tensor, channel_axis: int, data: Data) -> tuple[int, int]:
    """The height and the width: the user's, or else the model's."""
    if sides := as_tuple(data.size):
        return sides[0], sides[-1]
    height, width = (tensor.dim(axis) for axis in (-3, -2, -1) if axis != channel_axis)
    if height is None or width is None:
        raise Error(f"input {tensor.name!r} is {shape_text(tensor.shape)}, which fixes no image size. Give --size")
    return height, width


def _mean_and_std(data: Data) -> tuple[Array, Array]:
    """What pixels from 0 to 1 are normalized with."""
    is_imagenet = data.preprocess == "imagenet"
    default_mean = _IMAGENET_MEAN if is_imagenet else 0
    default_std = _IMAGENET_STD if is_imagenet else 1
    mean = np.array(as_tuple(data.mean) or default_mean, np.float32)
    std = np.array(as_tuple(data.std) or default_std, np.float32)
    return mean, std
