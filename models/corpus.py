"""Photos, sentences, printed text and speech, as arrays."""

import io
import string
import subprocess
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy.io import wavfile
from scipy.signal import resample_poly

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CENTRED = 0.5, 0.5
RAW = 0, 1 / 255
CALIBRATION_PHOTOS = range(0, 1000, 8)
EVALUATION_PHOTOS = [index for index in range(1000) if index not in CALIBRATION_PHOTOS]
# The first draw is the calibration set. The photos of no draw judge them all.
DRAWS = 5
DRAWN_PHOTOS = [range(draw, 1000, 8) for draw in range(DRAWS)]
UNDRAWN_PHOTOS = [index for index in range(1000) if index % 8 >= DRAWS]
_VOICES = ("en-us", "en-gb+f3", "en-us+m3", "en-029+f2")


@dataclass(frozen=True)
class Corpus:
    folder: Path

    def photo(self, label: int) -> Image.Image:
        return Image.open(self.folder / "imagenet-sample" / f"{label:03d}.jpg").convert("RGB")

    def sentences(self, split: str) -> tuple[list[str], np.ndarray]:
        lines = (self.folder / f"sst2-{split}.tsv").read_text("utf-8").splitlines()[1:]
        labels, texts = zip(*(line.split("\t") for line in lines), strict=True)
        return list(texts), np.array(labels, int)

    def drawn_sentences(self) -> list[list[str]]:
        """For each draw, the calibration sentences in an order of its own."""
        texts, _ = self.sentences("calibration")
        return [texts, *(np.random.default_rng(draw).permutation(texts).tolist() for draw in range(1, DRAWS))]

    def poster(self, label: int) -> Image.Image:
        """A photo with five lines of text on it."""
        random = np.random.default_rng(label)
        texts, _ = self.sentences("calibration")
        image = self.photo(label).resize((320, 320))
        for line in range(5):
            place = (random.integers(50), 15 + 58 * line)
            _write(image, place, random.choice(texts)[:25], int(random.integers(15, 29)))
        return image

    def scattered_letters(self, label: int, side: int) -> Image.Image:
        """A photo with large, coloured capitals in six of its nine squares."""
        random = np.random.default_rng(label)
        image = self.photo(label).resize((side, side))
        square = side // 3
        pen = ImageDraw.Draw(image)
        for place in random.permutation(9)[:6]:
            middle = square * (np.array(divmod(place, 3)) + random.uniform(0.3, 0.7, 2))
            letter = random.choice(list(string.ascii_uppercase))
            colour = tuple(random.integers(0, 256, 3).tolist())
            font = ImageFont.load_default(int(random.integers(42, 72)))
            pen.text(tuple(middle), letter, colour, font, anchor="mm", stroke_width=2, stroke_fill="white")
        return image

    def text_line(self, label: int, width: int) -> Image.Image:
        image = self.photo(label).resize((width, 48))
        _write(image, (4, 6), self.sentences("dev")[0][label % 872][: width // 14], 28)
        return image

    def speech(self, index: int, rate: int, length: int) -> np.ndarray:
        """A sentence spoken by espeak-ng over faint noise, cut or padded to `length` samples."""
        command = ["espeak-ng", "--stdout", "--stdin", "-v", _VOICES[index % len(_VOICES)]]
        spoken = subprocess.run(
            command, input=self.sentences("dev")[0][index].encode(), capture_output=True, check=True
        )
        with warnings.catch_warnings(action="ignore"):  # a stream's header cannot know its length
            own_rate, wave = wavfile.read(io.BytesIO(spoken.stdout))
        wave = resample_poly(wave / 32768, rate, own_rate)[:length]
        noise = np.random.default_rng(index).normal(0, 0.003, length)
        return (np.pad(wave, (0, length - len(wave))) + noise).astype(np.float32)


def planes(images: list[Image.Image], mean_and_std: tuple[object, object], bgr: bool = False) -> np.ndarray:
    mean, std = (np.array(one, np.float32) for one in mean_and_std)
    pixels = (np.array(images, np.float32) / 255 - mean) / std
    return np.ascontiguousarray(np.moveaxis(pixels[..., ::-1] if bgr else pixels, -1, 1))


def _write(image: Image.Image, place: tuple[int, int], text: str, size: int) -> None:
    ImageDraw.Draw(image).text(place, text, "white", ImageFont.load_default(size), stroke_width=1, stroke_fill="black")
