"""Models of many kinds and from many exporters, which must all quantize with no hand work."""

import sysconfig
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort
import torch
import transformers
from corpus import CALIBRATION_PHOTOS, CENTRED, EVALUATION_PHOTOS, IMAGENET, Corpus, planes
from huggingface_hub import hf_hub_download
from reference import from_timm, photo_feeds
from safetensors.torch import load_file
from saving import Call, Feed, copy_from_package, export, export_with_dynamo, save_feeds, save_photo_draws, save_samples


def detr(corpus: Corpus, folder: Path) -> None:
    """Its backbone goes into transformers' own ResNet, which saves installing timm and torchvision."""
    repository = "facebook/detr-resnet-50"
    prefix = "model.backbone.conv_encoder.model."
    config = transformers.DetrConfig(backbone_config=transformers.ResNetConfig(out_features=["stage4"]), num_labels=91)
    model = transformers.DetrForObjectDetection.from_pretrained(repository, config=config, attn_implementation="eager")
    stored = load_file(hf_hub_download(repository, "model.safetensors"))
    weights = from_timm({name.removeprefix(prefix): x for name, x in stored.items() if name.startswith(prefix)})
    (backbone,) = (module for module in model.modules() if isinstance(module, transformers.ResNetBackbone))
    backbone.load_state_dict({name.removeprefix("resnet."): values for name, values in weights.items()})
    feeds = photo_feeds(corpus, IMAGENET, 14)
    export(folder, Call(model, lambda net, images: net(images)[:2]), feeds[0], ("logits", "boxes"))
    save_samples(folder, *feeds)


def whisper_encoder(corpus: Corpus, folder: Path) -> None:
    extractor = transformers.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    waves = [corpus.speech(index, 16000, 160000) for index in range(48)]
    spectra = extractor(waves, sampling_rate=16000, return_tensors="np").input_features
    encoder = transformers.AutoModel.from_pretrained("openai/whisper-tiny").encoder
    export_with_dynamo(folder, Call(encoder, lambda net, mel: net(mel).last_hidden_state), {"mel": spectra})
    save_samples(folder, {"mel": spectra[:32]}, {"mel": spectra[32:]})


def distilgpt2(corpus: Corpus, folder: Path) -> None:
    """A step of decoding: some new tokens, and the keys and values of those before them."""
    repository = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(repository, attn_implementation="eager").eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    cached = [f"{part}.{layer}" for layer in range(model.config.n_layer) for part in ("key", "value")]

    def step(net: torch.nn.Module, tokens: torch.Tensor, positions: torch.Tensor, *past: torch.Tensor) -> tuple:
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        hidden = torch.arange(past[0].shape[2] + tokens.shape[1]) > positions[:, None, :, None]
        logits = net(tokens, position_ids=positions, past_key_values=cache, attention_mask=hidden * -1e4).logits
        return logits, *(values for layer in cache.layers for values in (layer.keys, layer.values))

    def feed(text: str) -> Feed:
        tokens = torch.tensor([tokenizer.encode(f"The review says : {text}")])
        known = max(tokens.shape[1] // 2, tokens.shape[1] - 8)
        layers = model(tokens[:, :known]).past_key_values.layers
        past = (values.numpy() for layer in layers for values in (layer.keys, layer.values))
        new = {"tokens": tokens[:, known:].numpy(), "positions": np.arange(known, tokens.shape[1])[None]}
        return new | {f"past.{name}": values for name, values in zip(cached, past, strict=True)}

    feeds = [feed(text) for text in corpus.sentences("dev")[0][:96]]
    outputs = ["logits", *(f"present.{name}" for name in cached)]
    axes = {name: {2: "past"} if name.startswith("past") else {1: "new"} for name in feeds[0]}
    axes |= {name: {1: "new"} if name == "logits" else {2: "total"} for name in outputs}
    names = {"input_names": list(feeds[0]), "output_names": outputs, "dynamic_axes": axes}
    example = tuple(map(torch.tensor, feeds[0].values()))
    torch.onnx.export(Call(model, step), example, folder / "model.onnx", opset_version=17, dynamo=False, **names)
    save_feeds(folder, feeds[:64], feeds[64:])


def ocr_lines(name: str, width: int, flips: bool, corpus: Corpus, folder: Path) -> None:
    copy_from_package(folder, "rapidocr", name)

    def feed_of(labels: Sequence[int]) -> Feed:
        lines = [corpus.text_line(label, width).rotate(180 * (flips and i % 3 == 0)) for i, label in enumerate(labels)]
        return {"x": planes(lines, CENTRED, bgr=True)}

    save_samples(folder, feed_of(CALIBRATION_PHOTOS), feed_of(EVALUATION_PHOTOS[::14]))
    save_photo_draws(folder, feed_of, 1)


def magika(corpus: Corpus, folder: Path) -> None:
    """It tells a file's type from its first and last 1,024 bytes. The files are those of the Python that runs this."""
    copy_from_package(folder, "magika", "model.onnx")
    by_suffix: dict[str, list[Path]] = {}
    for path in sorted(Path(sysconfig.get_path("stdlib")).rglob("*.*")):
        if "site-packages" not in path.parts and path.is_file() and path.stat().st_size > 2048:
            by_suffix.setdefault(path.suffix, []).append(path)
    contents = [path.read_bytes() for paths in by_suffix.values() for path in paths[:6]]
    rows = np.random.default_rng(0).permutation([[*one[:1024], *one[-1024:]] for one in contents]).astype(np.int32)
    save_samples(folder, {"bytes": rows[:-48]}, {"bytes": rows[-48:]})


def basic_pitch(corpus: Corpus, folder: Path) -> None:
    """It finds notes in sound. The sound is chords of decaying, harmonic tones."""
    copy_from_package(folder, "basic-pitch", "nmp.onnx")
    random = np.random.default_rng(0)
    time = np.arange(43844) / 22050
    clips = random.normal(0, 0.002, (96, len(time)))
    for clip in clips:
        for pitch, start in zip(random.integers(-24, 18, 5), random.uniform(0, 1.5, 5), strict=True):
            tone = sum(np.sin(2 * np.pi * 440 * 2 ** (pitch / 12) * k * time) / k**2 for k in range(1, 6))
            clip += 0.2 * tone * np.exp(3 * (start - time)) * (time > start)
    feeds = ({"serving_default_input_2:0": part[..., None].astype(np.float32)} for part in np.split(clips, [64]))
    save_samples(folder, *feeds)


def silero_vad(corpus: Corpus, folder: Path) -> None:
    """It detects speech. An If chooses its network by the sample rate, and it carries a state from chunk to chunk."""
    copy_from_package(folder, "silero-vad", "silero_vad.onnx")
    session = ort.InferenceSession(folder / "model.onnx")
    feeds = []
    for index in range(12):
        wave = np.pad(corpus.speech(index, 16000, 24000), (4096, 0))
        state = np.zeros((2, 1, 128), np.float32)
        for start in range(0, len(wave) - 576, 512):
            feeds.append({"input": wave[None, start : start + 576], "state": state, "sr": np.array(16000)})
            state = session.run(None, feeds[-1])[1]
    save_feeds(folder, feeds[: 2 * len(feeds) // 3], feeds[2 * len(feeds) // 3 :])


VARIETY = {
    "detr": detr,
    "whisper-encoder": whisper_encoder,
    "distilgpt2": distilgpt2,
    "ocr-rec": partial(ocr_lines, "PP-OCRv6_rec_small.onnx", 320, False),
    "ocr-angle": partial(ocr_lines, "ch_ppocr_mobile_v2.0_cls_mobile.onnx", 192, True),
    "magika": magika,
    "basic-pitch": basic_pitch,
    "silero-vad": silero_vad,
}
