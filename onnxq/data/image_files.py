"""Decoding images of any bit depth. Pillow's own conversion to 8 bits clips, and leaves deep images black or white."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, TiffImagePlugin

from onnxq.errors import Error, one_line

_DIM = 1 / 16  # of white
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


class ImageFiles:
    """The images of one folder. Its other images tell a dark one from one that uses only some of its bits."""

    def __init__(self, paths: Sequence[Path], mode: str) -> None:
        self._paths, self._mode = paths, mode
        self._filled: set[_Depth] = set()

    def read(self, path: Path) -> Image.Image:
        """An upright image from 0 to 255: in the mode asked for, or as floats if it is grey and deeper than 8 bits."""
        image, depth = _decode(path)
        if depth is not None:
            self._require_range(path, image, depth)
            if len(image.getbands()) == 1:
                return Image.fromarray((np.asarray(image, np.float32) * np.float32(255 / depth.white)).clip(0, 255))
        try:
            return (image.convert("RGBA") if image.mode == "P" else image).convert(self._mode)
        except ValueError as cause:
            raise Error(f"{path}: got an image in {image.mode} ({one_line(cause)}), expected RGB or grey") from cause

    def _require_range(self, path: Path, image: Image.Image, depth: _Depth) -> None:
        least, most = _extremes(image)
        is_float = image.mode == "F"
        margin = _OVERSHOOT * depth.white if is_float else 0
        got = f"{path}: got {depth.name} from {least * depth.step:g} to {(most + 1) * depth.step - 1:g}"
        expected = "0 to 1, or 0 to 255" if is_float else f"0 to {(depth.white + 1) * depth.step - 1:g}"
        if not -margin <= least <= most <= depth.white + margin:
            raise Error(f"{got}, expected {expected}. {_FIX}")
        if depth.white == 1 or _fills(image, depth) or (most == 0 and depth.step == 1) or depth in self._filled:
            return
        peak = most
        for pixels, other in map(_decode, self._paths):
            if other == depth:
                peak = max(peak, _extremes(pixels)[1])
            if peak > depth.least_peak * depth.white:
                break
        else:
            stored = (peak + 1) * depth.step - 1
            used = "only a part of the range" if is_float else f"only {int(stored).bit_length()} bits"
            raise Error(
                f"{got}, expected {expected}. No such image in the folder goes above {stored:g}, so they seem "
                f"to use {used}, and would be read too dark. {_FIX}"
            )
        self._filled.add(depth)


def _decode(path: Path) -> tuple[Image.Image, _Depth | None]:
    try:
        with Image.open(path) as stored:
            bits = _stored_bits(stored)  # first, as decoding forgets it
            image = ImageOps.exif_transpose(stored)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as cause:
        is_tiff = path.suffix.lower() in (".tif", ".tiff")
        hint = ". Colour TIFFs of floats or 32-bit integers, and 64-bit TIFFs, cannot be read: give those as .npy"
        raise Error(
            f"{path}: got a file that cannot be read ({one_line(cause)}), expected an image{hint if is_tiff else ''}"
        ) from cause
    if image.mode == "F":
        return image, _Depth("floats", 1 if _extremes(image)[1] <= 1 + _OVERSHOOT else 255, _DIM)
    if image.mode.startswith("I") and bits == 12:
        return image, _Depth("12-bit integers", 4095, _DIM)
    if image.mode.startswith("I"):
        return image, _Depth(f"{bits or 16}-bit integers", 65535, _TOP_BIT)
    return image, _Depth("16-bit colours", 255, _TOP_BIT, 256) if bits == 16 else None


def _stored_bits(image: Image.Image) -> int | None:
    """The bits of each channel, for the formats where Pillow's mode may not tell them."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return int(np.max(image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, 1)))
    return 16 if image.format == "PNG" and ";16" in str(getattr(image, "tile", "")) else None


def _extremes(image: Image.Image) -> tuple[float, float]:
    values = np.atleast_3d(np.asarray(image))[..., :3]  # without alpha
    return float(values.min()), float(values.max())


def _fills(image: Image.Image, depth: _Depth) -> bool:
    return _extremes(image)[1] > depth.least_peak * depth.white
