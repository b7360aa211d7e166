"""`--preprocessor` gives what transformers gives. `.ci/run` runs this file where that library is installed."""

import json

import numpy as np
import pytest
import soundfile
import transformers
from PIL import Image
from scipy.signal import resample_poly

from onnxq.data.options import Data
from onnxq.data.sources import open_source
from onnxq.graph.ir import FLOAT32, Variable

IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225], "do_normalize": True}


def own_values(folder, rank):
    data = Data(folder, preprocessor=folder / "preprocessor_config.json")
    return [raw.values["x"] for raw in open_source(data, [Variable("x", FLOAT32, [None] * rank)], []).feeds()]


@pytest.mark.parametrize("seconds", [0.4, 31])
@pytest.mark.parametrize(
    ("extractor", "rank"),
    [
        (transformers.WhisperFeatureExtractor(), 3),
        (transformers.WhisperFeatureExtractor(feature_size=128), 3),
        (transformers.Wav2Vec2FeatureExtractor(), 2),
        (transformers.Wav2Vec2FeatureExtractor(do_normalize=False, sampling_rate=8000), 2),
    ],
)
def test_audio_features(extractor, rank, seconds, tmp_path):
    times = np.arange(int(22050 * seconds)) / 22050
    clip = 0.3 * np.sin(900 * times**2) + np.random.default_rng(0).normal(0, 0.01, len(times))
    soundfile.write(tmp_path / "clip.wav", clip, 22050, "DOUBLE")
    extractor.save_pretrained(tmp_path)
    rate = extractor.sampling_rate
    resampled = resample_poly(clip, rate, 22050)[: 30 * rate]
    (want,) = extractor(resampled, sampling_rate=rate, return_tensors="np").values()
    np.testing.assert_allclose(own_values(tmp_path, rank)[0], want, atol=2e-4)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"size": 32, "do_resize": True, **IMAGENET}),
        ("ViT", {"size": {"height": 24, "width": 40}, "resample": 3, "do_rescale": False, "do_normalize": False}),
        ("CLIP", {"size": 32, "crop_size": 32, "do_center_crop": True, "resample": 3, **IMAGENET}),
        ("Bit", {"size": {"shortest_edge": 37}, "crop_size": {"height": 32, "width": 30}, "resample": 3, **IMAGENET}),
        ("DeiT", {"size": 40, "crop_size": 32, "do_center_crop": True, "resample": 3, **IMAGENET}),
        ("ConvNext", {"size": 32, "crop_pct": 0.875, "resample": 3, **IMAGENET}),
        ("ConvNext", {"size": 384, "crop_pct": 0.875, "resample": 3, **IMAGENET}),
    ],
)
def test_image_steps(kind, settings, tmp_path):
    random = np.random.default_rng(0)
    images = [Image.fromarray(random.integers(0, 256, (*size, 3), np.uint8)) for size in ((61, 90), (75, 50), (48, 48))]
    for index, image in enumerate(images):
        image.save(tmp_path / f"{index}.png")
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings | {"image_processor_type": kind}))
    classes = (getattr(transformers, f"{kind}ImageProcessor{ending}", None) for ending in ("Pil", ""))
    processor = next(filter(None, classes))(**settings)
    for image, values in zip(images, own_values(tmp_path, 4), strict=True):
        np.testing.assert_allclose(values, processor(image, return_tensors="np")["pixel_values"], atol=1e-4)
