"""The steps of Hugging Face's image processors: resizing, a centre crop, rescaling and normalization."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from onnxq.data.options import LARGEST_IMAGE_SIDE
from onnxq.data.preprocessor import Preprocessor, is_count
from onnxq.errors import Error
from onnxq.numerics.arrays import Array

_RESIZING_KEYS = ("do_resize", "size", "max_size", "resample", "do_center_crop", "crop_size", "crop_pct")
_VALUE_KEYS = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std", "do_flip_channel_order")
_IDLE_KEYS = ("do_convert_rgb", "do_pad", "data_format", "default_to_square")  # padding is to the batch's largest image
_CROPPING_SQUARES = ("DeiT", "Beit")  # other classes that crop take one number for the shortest edge
_UNCROPPED_SIDE = 384  # from this size up, a `crop_pct` with no `crop_size` stretches the image instead
_MOST_PIXELS = 1 << 26

Size = tuple[int, int]
"""Height and width."""


@dataclass(frozen=True)
class Resizing:
    """To one size, or with the aspect ratio kept. With neither, an image stays as it is."""

    size: Size | None = None
    shortest_edge: int | None = None
    longest_edge: int | None = None

    def size_for(self, height: int, width: int) -> Size:
        if self.shortest_edge is None:
            return self.size or (height, width)
        short, long = sorted((height, width))
        new_short: float = self.shortest_edge
        if self.longest_edge is not None and new_short * long / short > self.longest_edge:
            new_short = self.longest_edge * short / long
        new_long = int(new_short * long / short)
        sides = (max(round(new_short), 1), new_long)
        return sides if height <= width else sides[::-1]


@dataclass(frozen=True)
class ImageSteps:
    """What one preprocessor does to an image."""

    resizing: Resizing
    resampling: Image.Resampling
    crop: Size | None
    factor: Array
    mean: Array
    std: Array
    bgr: bool

    @staticmethod
    def of(preprocessor: Preprocessor) -> "ImageSteps":
        if preprocessor.is_for_audio:
            raise Error(f"{preprocessor.path}: got a preprocessor for audio, and a folder of images. Give clips")
        preprocessor.require_only((*_RESIZING_KEYS, *_VALUE_KEYS, *_IDLE_KEYS))
        resampling = preprocessor.get("resample", Image.Resampling.BILINEAR)
        if resampling not in list(Image.Resampling):
            raise preprocessor.refusal("resample", "the number of one of Pillow's filters")

        one = np.ones(1, np.float32)
        normalizes = preprocessor.get("do_normalize", preprocessor.has("image_mean"))
        if normalizes and not (preprocessor.has("image_mean") and preprocessor.has("image_std")):
            raise preprocessor.refusal("do_normalize", "'image_mean' and 'image_std' beside it")
        std = preprocessor.numbers("image_std", 1, most_count=3) if normalizes else one
        if not std.all():
            raise preprocessor.refusal("image_std", "numbers that are not zero")
        resizing, crop = _resizing_and_crop(preprocessor)
        return ImageSteps(
            resizing,
            Image.Resampling(resampling),
            crop,
            factor=preprocessor.numbers("rescale_factor", 1 / 255) if preprocessor.get("do_rescale", True) else one,
            mean=preprocessor.numbers("image_mean", 0, most_count=3) if normalizes else 0 * one,
            std=std,
            bgr=bool(preprocessor.get("do_flip_channel_order", False)),
        )

    def pixels(self, image: Image.Image, origin: str) -> Array:
        """The model's values, as [height, width, 3]."""
        height, width = self.resizing.size_for(image.height, image.width)
        if height * width > _MOST_PIXELS:
            raise Error(f"{origin}: got an image that is resized to {width}x{height}, expected less. Crop or remove it")
        image = image.resize((width, height), self.resampling)
        if self.crop is not None:
            top = (height - self.crop[0]) // 2
            left = (width - self.crop[1]) // 2
            image = image.crop((left, top, left + self.crop[1], top + self.crop[0]))
        colours = np.broadcast_to(np.atleast_3d(np.asarray(image)), (image.height, image.width, 3))
        values = (colours * self.factor - self.mean) / self.std
        return values[..., ::-1] if self.bgr else values


def _resizing_and_crop(preprocessor: Preprocessor) -> tuple[Resizing, Size | None]:
    crop = None
    if preprocessor.get("do_center_crop", preprocessor.has("crop_size")):
        crop = _resizing(preprocessor, "crop_size", is_square=True).size
        if crop is None:
            raise preprocessor.refusal("crop_size", "a side, or a height and a width")
    if not preprocessor.get("do_resize", preprocessor.has("size")):
        return Resizing(), crop

    keeps_aspect = preprocessor.has("max_size") or preprocessor.has("crop_pct")
    keeps_aspect |= crop is not None and not preprocessor.class_name.startswith(_CROPPING_SQUARES)
    resizing = _resizing(preprocessor, "size", is_square=preprocessor.get("default_to_square", not keeps_aspect))
    side = resizing.shortest_edge
    if not preprocessor.has("crop_pct"):
        return resizing, crop

    share = preprocessor.get("crop_pct", 1)
    if side is None or not isinstance(share, int | float) or not 0.1 <= share <= 1:
        raise preprocessor.refusal("crop_pct", "a share from 0.1 to 1, beside a shortest edge")
    if crop is None and side >= _UNCROPPED_SIDE:
        return Resizing(size=(side, side)), None
    return Resizing(shortest_edge=int(side / share)), crop or (side, side)


def _resizing(preprocessor: Preprocessor, key: str, *, is_square: bool) -> Resizing:
    """A size in any of its forms. One number is a square's side, or else the shortest edge."""
    given = preprocessor.get(key, None)
    if isinstance(given, list) and len(given) == 2:
        given = {"height": given[0], "width": given[1]}
    elif not isinstance(given, dict):
        edges = {"shortest_edge": given, "longest_edge": preprocessor.get("max_size", None)}
        given = {"height": given, "width": given} if is_square else edges

    sides = {name: value for name, value in given.items() if value is not None}
    if all(is_count(value, LARGEST_IMAGE_SIDE) for value in sides.values()):
        sides = {name: int(value) for name, value in sides.items()}
        if sides.keys() == {"height", "width"}:
            return Resizing(size=(sides["height"], sides["width"]))
        if sides.keys() - {"longest_edge"} == {"shortest_edge"}:
            return Resizing(None, sides["shortest_edge"], sides.get("longest_edge"))
    raise preprocessor.refusal(key, f"a height and a width, or a shortest edge, up to {LARGEST_IMAGE_SIDE}")
