"""Folders of clips: each is mixed to mono, resampled to the model's rate, and given to its preprocessor."""

import importlib.util
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from onnxq.data.audio.features import Waveform, features_of
from onnxq.data.base import Source, SourceRequest
from onnxq.data.batch import RawFeed
from onnxq.data.file_kinds import AUDIO_SUFFIXES, IMAGE_SUFFIXES
from onnxq.data.preprocessor import Preprocessor, input_for, unpadded_feed
from onnxq.errors import Error, one_line
from onnxq.files import read_json_object
from onnxq.graph.ir import Tensor
from onnxq.numerics.arrays import Array


def open_clips(request: SourceRequest) -> Source | None:
    """The source for a folder of clips. Without a preprocessor for audio, any other samples in it come first."""
    paths = request.folder_files_with(AUDIO_SUFFIXES)
    if not paths:
        return None
    given = request.data.preprocessor
    preprocessor = None if given is None else Preprocessor(Path(given))
    is_for_audio = preprocessor is not None and preprocessor.is_for_audio
    if not is_for_audio and request.folder_files_with((*IMAGE_SUFFIXES, ".npy", ".npz", ".json")):
        return None
    if preprocessor is None:
        raise Error(
            f"{request.path}: got clips, and nothing that says how the model takes them. Give its folder as the model, "
            'or --preprocessor preprocessor_config.json. For plain waveforms, {"sampling_rate": 16000} is enough'
        )
    if importlib.util.find_spec("soundfile") is None:
        raise Error("clips need the soundfile library, which is not installed. Install onnxq with its extra `audio`")

    lengths = [tensor.dim(-1) for tensor in request.inputs if tensor.dtype is not None and tensor.dtype.kind == "f"]
    features = features_of(preprocessor, fixed_length=next(iter(lengths), None))
    return Source(
        partial(_feeds, paths, features, request.inputs),
        repeats=True,
        kind="audio",
        files=[*paths, preprocessor.path],
        notes=_notes_on_long_clips(paths[: request.data.max_samples], features.length / features.rate),
        vocabulary=_vocabulary_beside(preprocessor.path),
    )


def _feeds(paths: Sequence[Path], features: Waveform, inputs: Sequence[Tensor]) -> Iterator[RawFeed]:
    taker = input_for("clips", inputs)
    for path in paths:
        values = features.of(_read(path, features))
        yield RawFeed(unpadded_feed(inputs, taker, values), str(path))


def _read(path: Path, features: Waveform) -> Array:
    """As much of a clip as the model takes, in mono and at its rate."""
    from scipy.signal import resample_poly  # slow to import

    with _opened(path) as file:
        own_rate = file.samplerate
        seconds = features.length / features.rate + 1  # the filter reads a little past the cut
        channels = file.read(math.ceil(seconds * own_rate), always_2d=True)
    if not len(channels):
        raise Error(f"{path}: got a clip with no sound in it, expected one. Remove it")
    return np.asarray(resample_poly(channels.mean(1), features.rate, own_rate))


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import soundfile

    try:
        with path.open("rb") as content, soundfile.SoundFile(content) as file:
            yield file
    except (OSError, RuntimeError) as cause:
        reason = getattr(cause, "error_string", None) or one_line(cause)
        raise Error(f"{path}: got a file that cannot be read ({reason}), expected a clip. Mend or remove it") from cause


def _notes_on_long_clips(paths: Sequence[Path], most_seconds: float) -> list[str]:
    """This opens every clip, so that one that cannot be read is named before any work."""
    long_clips = 0
    for path in paths:
        with _opened(path) as file:
            long_clips += file.frames > most_seconds * file.samplerate
    return [f"Only the first {most_seconds:g} seconds of {long_clips} longer clip(s) were used"] if long_clips else []


def _vocabulary_beside(preprocessor: Path) -> dict[int, str]:
    """The tokens by their ids, from the vocab.json that transformers saves beside a preprocessor."""
    path = preprocessor.with_name("vocab.json")
    ids = read_json_object(path, "a vocab.json") if path.is_file() else {}
    return {index: token for token, index in ids.items() if isinstance(index, int)}
