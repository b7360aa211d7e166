"""Folders of clips, and preprocessors that cannot be used. `against_transformers.py` checks the features' values."""

import json

import numpy as np
import pytest
import soundfile
from PIL import Image

import onnxq
from onnxq.data.sources import open_source
from onnxq.graph.ir import FLOAT32, Variable
from tests.nets import mlp, normal

WAVEFORM = {"sampling_rate": 16000}


def tone(rate, seconds=0.5):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)


def source_of(folder, settings, inputs=((None, None),), **options):
    (folder.parent / "p.json").write_text(settings if isinstance(settings, str) else json.dumps(settings))
    names = ("x", "attention_mask")
    tensors = [Variable(name, FLOAT32, list(shape)) for name, shape in zip(names, inputs, strict=False)]
    return open_source(onnxq.Data(folder, preprocessor=folder.parent / "p.json", **options), tensors, [])


@pytest.fixture
def clips(tmp_path):
    (tmp_path / "clips").mkdir()
    soundfile.write(tmp_path / "clips" / "a.wav", tone(16000), 16000)
    return tmp_path / "clips"


@pytest.mark.parametrize(("name", "rate"), [("b.wav", 8000), ("b.flac", 44100), ("b.mp3", 48000), ("B.WAV", 22050)])
def test_a_clip_of_any_rate_and_kind_is_the_same_tone_in_mono(clips, name, rate):
    soundfile.write(clips / name, np.stack([1.5 * tone(rate), 0.5 * tone(rate)], 1), rate)
    for raw in source_of(clips, WAVEFORM).feeds():
        np.testing.assert_allclose(raw.values["x"][0, 500:7500], tone(16000)[500:7500], atol=0.03)


def test_a_fixed_length_is_filled_or_cut_and_a_mask_is_all_ones(clips):
    soundfile.write(clips / "long.wav", tone(16000, 2), 16000)
    source = source_of(clips, WAVEFORM, inputs=[(1, 16000), (None, None)])
    short, long = (raw.values for raw in source.feeds())
    np.testing.assert_allclose(short["x"][0], np.pad(tone(16000), (0, 8000)), atol=1e-4)
    np.testing.assert_allclose(long["x"][0], tone(16000, 1), atol=1e-4)
    assert short["attention_mask"].tolist() == [[1] * 16000]
    assert source.notes == ["Only the first 1 seconds of 1 longer clip(s) were used"]


def test_no_clip_is_skipped_in_silence(clips):
    (clips / "b.m4a").write_bytes(b"1")
    assert "skipped 1 .m4a" in source_of(clips, WAVEFORM).notes[0]
    soundfile.write(clips / "empty.wav", np.zeros(0), 16000)
    with pytest.raises(onnxq.Error, match=r"empty\.wav: got a clip with no sound"):
        list(source_of(clips, WAVEFORM).feeds())
    (clips / "broken.wav").write_bytes(b"RIFF")
    with pytest.raises(onnxq.Error, match=r"broken\.wav: got a file that cannot be read"):
        source_of(clips, WAVEFORM)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (WAVEFORM | {"preemphasis": 0.97}, "'preemphasis', which onnxq does not know"),
        (WAVEFORM | {"n_fft": 400, "hop_length": 160, "chunk_length": 30, "dither": 1.0}, "'dither'"),
        (WAVEFORM | {"auto_map": {"AutoFeatureExtractor": "own.Extractor"}}, "'auto_map'"),
        (WAVEFORM | {"feature_size": 80}, "80 for 'feature_size'"),
        ({"sampling_rate": "fast"}, "'fast' for 'sampling_rate'"),
        ({"size": 224}, "no 'sampling_rate'"),
        ("[1]", "got a JSON list"),
        ('{"a":', "invalid JSON"),
    ],
)
def test_a_preprocessor_that_cannot_be_carried_out_is_named(clips, settings, message):
    with pytest.raises(onnxq.Error, match=message):
        source_of(clips, settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"size": 8, "do_thumbnail": True}, "'do_thumbnail'"),
        ({"size": {"longest_edge": 8}}, "for 'size'"),
        ({"size": 8, "image_mean": 0.5, "image_std": 0}, "not zero"),
        (WAVEFORM, "a preprocessor for audio"),
    ],
)
def test_the_same_for_images(tmp_path, settings, message):
    (tmp_path / "photos").mkdir()
    Image.new("RGB", (9, 9)).save(tmp_path / "photos" / "a.png")
    with pytest.raises(onnxq.Error, match=message):
        source_of(tmp_path / "photos", settings)


def test_a_preprocessor_is_neither_guessed_nor_ignored(clips):
    with pytest.raises(onnxq.Error, match="nothing that says how the model takes them"):
        onnxq.quantize(mlp(), clips)
    with pytest.raises(onnxq.Error, match="only with a folder of images or of clips"):
        onnxq.quantize(mlp(), onnxq.Data(normal(8, 32), preprocessor="p.json"))
    with pytest.raises(onnxq.Error, match="one or the other"):
        onnxq.Data(clips, preprocessor="p.json", mean=0.5)
