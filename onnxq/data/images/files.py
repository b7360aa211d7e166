"""Decoding images of any bit depth. Pillow's own conversion to 8 bits clips, and leaves deep images black or white."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, TiffImagePlugin

from onnxq.errors import Error, one_line

_DIM = 1 / 16  # of white: a folder with nothing brighter is taken to be scaled wrongly
_TOP_BIT = 1 / 2  # of white: a file that may hold fewer bits than it stores must use the highest
_OVERSHOOT = 0.1  # of white: resampling leaves floats a little outside their range
_FIX = "Rescale the images, or apply the model's preprocessing and give the result as .npy"


@dataclass(frozen=True)
class _Depth:
    """How a file stores pixels of more than 8 bits."""

    name: str
    white: float
    """The decoded value of full brightness."""
    least_peak: float
    """The share of white that some image of the folder must exceed."""
    step: int = 1
    """Stored values for each decoded one. Of 16-bit colour, Pillow keeps the high byte."""

    def is_bright(self, peak: float) -> bool:
        """Whether an image with this decoded peak shows that its folder uses the whole range."""
        return peak > self.least_peak * self.white

    def stored(self, decoded: float) -> float:
        """The greatest stored value that decodes to this one."""
        return (decoded + 1) * self.step - 1


class ImageFiles:
    """The images of one folder. Its other images tell a dark one from one that uses only some of its bits."""

    def __init__(self, paths: Sequence[Path], mode: str) -> None:
        self._paths = paths
        self._mode = mode
        self._known_bright: set[_Depth] = set()

    def read(self, path: Path) -> Image.Image:
        """An upright image from 0 to 255: in the mode asked for, or as floats if it is grey and deeper than 8 bits."""
        image, depth = _decode(path)
        if depth is not None:
            self._require_range(path, image, depth)
            if len(image.getbands()) == 1:
                pixels = np.asarray(image, np.float32) * np.float32(255 / depth.white)
                return Image.fromarray(pixels.clip(0, 255))
        try:
            unpaletted = image.convert("RGBA") if image.mode == "P" else image
            return unpaletted.convert(self._mode)
        except ValueError as cause:
            raise Error(f"{path}: got an image in {image.mode} ({one_line(cause)}), expected RGB or grey") from cause

    def _require_range(self, path: Path, image: Image.Image, depth: _Depth) -> None:
        """Refuse values outside the depth's range, and a folder that uses only the bottom of it."""
        least, most = _extremes(image)
        is_float = image.mode == "F"
        margin = _OVERSHOOT * depth.white if is_float else 0
        got = f"{path}: got {depth.name} from {least * depth.step:g} to {depth.stored(most):g}"
        expected = "0 to 1, or 0 to 255" if is_float else f"0 to {depth.stored(depth.white):g}"
        if not -margin <= least <= most <= depth.white + margin:
            raise Error(f"{got}, expected {expected}. {_FIX}")

        is_black = most == 0 and depth.step == 1
        if depth.white == 1 or is_black or depth.is_bright(most) or depth in self._known_bright:
            return
        peak = self._peak_of_folder(depth, most)
        if not depth.is_bright(peak):
            stored = depth.stored(peak)
            used = "only a part of the range" if is_float else f"only {int(stored).bit_length()} bits"
            raise Error(
                f"{got}, expected {expected}. No such image in the folder goes above {stored:g}, so they seem "
                f"to use {used}, and would be read too dark. {_FIX}"
            )
        self._known_bright.add(depth)

    def _peak_of_folder(self, depth: _Depth, peak: float) -> float:
        """The greatest value in the images of one depth, from `peak` up. It stops at the first bright one."""
        for path in self._paths:
            image, own_depth = _decode(path)
            if own_depth == depth:
                _, most = _extremes(image)
                peak = max(peak, most)
            if depth.is_bright(peak):
                break
        return peak


def _decode(path: Path) -> tuple[Image.Image, _Depth | None]:
    """An upright image, with its depth if that is over 8 bits."""
    try:
        with Image.open(path) as stored:
            bits = _stored_bits(stored)  # first, as decoding forgets it
            image = ImageOps.exif_transpose(stored)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as cause:
        message = f"{path}: got a file that cannot be read ({one_line(cause)}), expected an image"
        if path.suffix.lower() in (".tif", ".tiff"):
            message += (
                ". Colour TIFFs of floats or 32-bit integers, and 64-bit TIFFs, cannot be read: give those as .npy"
            )
        raise Error(message) from cause
    return image, _depth_of(image, bits)


def _depth_of(image: Image.Image, bits: int | None) -> _Depth | None:
    if image.mode == "F":
        _, most = _extremes(image)
        white = 1 if most <= 1 + _OVERSHOOT else 255
        return _Depth("floats", white=white, least_peak=_DIM)
    if image.mode.startswith("I") and bits == 12:
        return _Depth("12-bit integers", white=4095, least_peak=_DIM)
    if image.mode.startswith("I"):
        return _Depth(f"{bits or 16}-bit integers", white=65535, least_peak=_TOP_BIT)
    if bits == 16:
        return _Depth("16-bit colours", white=255, least_peak=_TOP_BIT, step=256)
    return None


def _stored_bits(image: Image.Image) -> int | None:
    """The bits of each channel, for the formats where Pillow's mode may not tell them."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return int(np.max(image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, 1)))
    return 16 if image.format == "PNG" and ";16" in str(getattr(image, "tile", "")) else None


def _extremes(image: Image.Image) -> tuple[float, float]:
    values = np.atleast_3d(np.asarray(image))[..., :3]  # without alpha
    return float(values.min()), float(values.max())
