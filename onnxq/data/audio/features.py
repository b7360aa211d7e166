"""What a preprocessor makes of a clip: the waveform itself, or Whisper's log-mel features."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from onnxq.data.preprocessor import Preprocessor
from onnxq.errors import Error
from onnxq.numerics.arrays import Array

LONGEST_SECONDS = 30
"""A longer waveform is cut, as attention's memory grows with the square of its length."""
_WAVEFORM_KEYS = ("sampling_rate", "feature_size", "do_normalize", "padding_value")
_LOG_MEL_KEYS = ("n_fft", "hop_length", "chunk_length", "n_samples", "nb_max_frames", "mel_filters")
_HIGHEST_RATE = 384_000
_LONGEST_CHUNK_SECONDS = 120
_MOST_SPECTRUM_VALUES = 1 << 27
_HIGHEST_MEL_HZ = 8000
_DYNAMIC_RANGE = 8  # in powers of ten

# Slaney's mel scale is linear up to the knee, and logarithmic from there.
_KNEE_HZ = 1000
_KNEE_MEL = 15
_LOG_STEP = np.log(6.4) / 27


@dataclass(frozen=True)
class Waveform:
    """A clip's samples, as [1, samples]."""

    rate: int
    length: int
    """The most samples that are taken of a clip."""
    is_normalized: bool
    """Whether each clip gets a mean of 0 and a variance of 1."""
    pads: bool
    """Whether a shorter clip is filled up to `length`."""
    padding_value: float

    def of(self, clip: Array) -> Array:
        clip = clip[: self.length]
        if self.is_normalized:
            clip = (clip - clip.mean()) / np.sqrt(clip.var() + 1e-7)
        if self.pads:
            clip = np.pad(clip, (0, self.length - len(clip)), constant_values=self.padding_value)
        return clip[None].astype(np.float32)


@dataclass(frozen=True)
class LogMel(Waveform):
    """The log-mel spectrogram of that waveform, as [1, bands, frames]."""

    bands: int
    window: int
    hop: int

    def of(self, clip: Array) -> Array:
        (waveform,) = super().of(clip)
        padded = np.pad(waveform, self.window // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(padded, self.window)[:: self.hop][:-1]
        periodic_hann = np.hanning(self.window + 1)[:-1]
        power = np.abs(np.fft.rfft(frames * periodic_hann)) ** 2
        levels = np.log10(np.maximum(self._filters @ power.T, 1e-10))
        levels = np.maximum(levels, levels.max() - _DYNAMIC_RANGE)
        return ((levels + 4) / 4)[None].astype(np.float32)

    @cached_property
    def _filters(self) -> Array:
        """[bands, frequencies]: triangles of equal area, evenly spaced in mels."""
        highest_mel = _KNEE_MEL + np.log(_HIGHEST_MEL_HZ / _KNEE_HZ) / _LOG_STEP
        mels = np.linspace(0, highest_mel, self.bands + 2)[:, None]
        corners = _KNEE_HZ * np.where(mels < _KNEE_MEL, mels / _KNEE_MEL, np.exp(_LOG_STEP * (mels - _KNEE_MEL)))
        low = corners[:-2]
        middle = corners[1:-1]
        high = corners[2:]
        frequencies = np.linspace(0, self.rate // 2, self.window // 2 + 1)
        rising = (frequencies - low) / (middle - low)
        falling = (high - frequencies) / (high - middle)
        return np.maximum(np.minimum(rising, falling), 0) * 2 / (high - low)


def features_of(preprocessor: Preprocessor, fixed_length: int | None) -> Waveform:
    """What a preprocessor describes. `fixed_length` is the length of the input's last axis, if the model fixes it."""
    if not preprocessor.is_for_audio:
        raise Error(f"{preprocessor.path}: got no 'sampling_rate', expected a preprocessor for audio")
    rate = preprocessor.count("sampling_rate", _HIGHEST_RATE)
    padding_value = preprocessor.numbers("padding_value", 0).item()
    if preprocessor.has("n_fft") and preprocessor.has("chunk_length"):
        return _log_mel(preprocessor, rate, padding_value)

    preprocessor.require_only(_WAVEFORM_KEYS)
    if preprocessor.get("feature_size", 1) != 1:
        raise preprocessor.refusal("feature_size", "1 for a waveform, or Whisper's settings beside it")
    is_normalized = bool(preprocessor.get("do_normalize", False))
    length = fixed_length or LONGEST_SECONDS * rate
    return Waveform(rate, length, is_normalized, pads=fixed_length is not None, padding_value=padding_value)


def _log_mel(preprocessor: Preprocessor, rate: int, padding_value: float) -> LogMel:
    preprocessor.require_only((*_WAVEFORM_KEYS, *_LOG_MEL_KEYS))
    length = preprocessor.count("chunk_length", _LONGEST_CHUNK_SECONDS) * rate
    window = preprocessor.count("n_fft", rate)
    hop = preprocessor.count("hop_length", window)
    if length // hop * window > _MOST_SPECTRUM_VALUES:
        raise preprocessor.refusal("hop_length", "a larger share of 'n_fft'")
    return LogMel(
        rate,
        length,
        is_normalized=bool(preprocessor.get("do_normalize", False)),
        pads=True,
        padding_value=padding_value,
        bands=preprocessor.count("feature_size", window),
        window=window,
        hop=hop,
    )
