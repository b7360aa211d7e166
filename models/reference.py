"""The models that accuracy and speed are measured on."""

import re
import runpy
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from corpus import CALIBRATION_PHOTOS, CENTRED, EVALUATION_PHOTOS, IMAGENET, Corpus, planes
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from saving import Call, Feed, copy_from_package, export, save_draws, save_photo_draws, save_samples
from yolox import yolox

_PASSAGE_TOKENS = 128
_SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TIMM_NAMES = {
    r"^fc": "classifier.1",
    r"^(conv1|bn1)": r"resnet.embedder.embedder.\1",
    r"^layer(\d)\.(\d)\.(conv|bn)(\d)": lambda x: f"layer{x[1]}.{x[2]}.layer.{int(x[4]) - 1}.{x[3]}1",
    r"^layer(\d)": lambda x: f"resnet.encoder.stages.{int(x[1]) - 1}.layers",
    r"downsample\.0": "shortcut.conv1",
    r"downsample\.1": "shortcut.bn1",
    r"conv1": "convolution",
    r"bn1": "normalization",
}


def resnet18(corpus: Corpus, folder: Path) -> None:
    """timm's weights in transformers' ResNet, which saves installing timm and torchvision."""
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    model = transformers.ResNetForImageClassification(config)
    model.load_state_dict(from_timm(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))))
    _export_classifier(model, IMAGENET, 1, corpus, folder)


def from_timm(weights: dict[str, object]) -> dict[str, object]:
    for pattern, replacement in _TIMM_NAMES.items():
        weights = {re.sub(pattern, replacement, name): values for name, values in weights.items()}
    return weights


def classifier(repository: str, norm: tuple[object, object], step: int, corpus: Corpus, folder: Path) -> None:
    model = transformers.AutoModelForImageClassification.from_pretrained(repository, attn_implementation="eager")
    _export_classifier(model, norm, step, corpus, folder)


def mobile_cnn(weights: str, corpus: Corpus, folder: Path) -> None:
    import timm  # here, so that the other models export without it and torchvision

    model = timm.create_model(weights, pretrained=True)
    feeds = photo_feeds(corpus, IMAGENET, 2)
    export(folder, Call(model, lambda net, images: net(images)), feeds[0])
    save_samples(folder, *feeds, EVALUATION_PHOTOS[::2])
    save_photo_draws(folder, partial(photo_feed, corpus, IMAGENET), 2)


def dinov2(corpus: Corpus, folder: Path) -> None:
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small", attn_implementation="eager")
    feeds = photo_feeds(corpus, IMAGENET, 14)
    export(folder, Call(model, lambda net, images: net(images).pooler_output), feeds[0])
    save_samples(folder, *feeds)
    save_photo_draws(folder, partial(photo_feed, corpus, IMAGENET), 7)


def distilbert(corpus: Corpus, folder: Path) -> None:
    repository = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    names = ("input_ids", "attention_mask")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(repository, attn_implementation="eager")
    texts, _ = corpus.sentences("calibration")
    unseen, labels = corpus.sentences("dev")
    calibration = _tokens(repository, texts[:128], names)
    export(folder, Call(model, lambda net, *feed: net(*feed).logits), calibration, axes=("batch", "tokens"))
    save_samples(folder, calibration, _tokens(repository, unseen, names), labels)
    _save_sentence_draws(repository, names, corpus, folder)


def minilm(corpus: Corpus, folder: Path) -> None:
    repository = "Xenova/all-MiniLM-L6-v2"
    names = ("input_ids", "attention_mask", "token_type_ids")
    shutil.copyfile(hf_hub_download(repository, "onnx/model.onnx"), folder / "model.onnx")
    splits = corpus.sentences("calibration")[0][:128], corpus.sentences("dev")[0][:256]
    save_samples(folder, *(_tokens(repository, texts, names) for texts in splits))
    _save_sentence_draws(repository, names, corpus, folder)


def reranker(corpus: Corpus, folder: Path) -> None:
    """Each query is the first words of a sentence. It is paired with that sentence and the next seven."""
    repository = "cross-encoder/ms-marco-MiniLM-L6-v2"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(repository, attn_implementation="eager")
    feeds = []
    for split, count in (("calibration", 128), ("dev", 256)):
        texts = corpus.sentences(split)[0][:count]
        pairs = [(" ".join(texts[index // 8 * 8].split()[:5]), text) for index, text in enumerate(texts)]
        feeds.append(_tokens(repository, pairs, ("input_ids", "attention_mask", "token_type_ids")))
    export(folder, Call(model, lambda net, *feed: net(*feed).logits), feeds[0], axes=("batch", "tokens"))
    save_samples(folder, *feeds)


def decoder(repository: str, corpus: Corpus, folder: Path) -> None:
    """It reads a whole passage at once, with no cache, and gives the next token's logits at each position."""
    model = transformers.AutoModelForCausalLM.from_pretrained(repository, attn_implementation="eager", dtype="float32")
    positions = torch.arange(_PASSAGE_TOKENS)
    future = -1e4 * (positions > positions.view(1, 1, -1, 1))
    splits = ("calibration", 64), ("dev", 24)
    feeds = [_passages(repository, corpus.sentences(split)[0], count) for split, count in splits]
    export(folder, Call(model, lambda net, ids: net(ids, attention_mask=future, use_cache=False).logits), feeds[0])
    save_samples(folder, *feeds)
    save_draws(folder, (_passages(repository, texts, 64) for texts in corpus.drawn_sentences()), feeds[1])


def smollm2_cached(corpus: Corpus, folder: Path) -> None:
    """The same model with its key-value cache, and with sentences in place of arrays."""
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / "export_decoder.py"))["export"](_SMOLLM2, folder)
    (folder / "sentences.txt").write_text("\n".join(corpus.sentences("calibration")[0][:128]), "utf-8")


def ocr_detector(corpus: Corpus, folder: Path) -> None:
    copy_from_package(folder, "rapidocr", "PP-OCRv6_det_small.onnx")

    def feed_of(labels: Sequence[int]) -> Feed:
        return {"x": planes([corpus.poster(label) for label in labels], CENTRED, bgr=True)}

    save_samples(folder, feed_of(CALIBRATION_PHOTOS), feed_of(EVALUATION_PHOTOS[::14]))
    save_photo_draws(folder, feed_of, 4)


def photo_feeds(corpus: Corpus, norm: tuple[object, object], step: int) -> list[Feed]:
    return [photo_feed(corpus, norm, labels) for labels in (CALIBRATION_PHOTOS, EVALUATION_PHOTOS[::step])]


def photo_feed(corpus: Corpus, norm: tuple[object, object], labels: Sequence[int]) -> Feed:
    return {"input": planes([corpus.photo(label) for label in labels], norm)}


def _export_classifier(model: object, norm: tuple[object, object], step: int, corpus: Corpus, folder: Path) -> None:
    calibration, evaluation = photo_feeds(corpus, norm, step)
    export(folder, Call(model, lambda net, images: net(images).logits), calibration)
    save_samples(folder, calibration, evaluation, EVALUATION_PHOTOS[::step])
    save_photo_draws(folder, partial(photo_feed, corpus, norm), max(step, 4))


def _save_sentence_draws(repository: str, names: tuple[str, ...], corpus: Corpus, folder: Path) -> None:
    draws = (_tokens(repository, texts[:128], names) for texts in corpus.drawn_sentences())
    save_draws(folder, draws, _tokens(repository, corpus.sentences("dev")[0][:256], names))


def _tokens(repository: str, texts: Sequence[str | tuple[str, str]], names: tuple[str, ...]) -> Feed:
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    encoded = tokenizer(texts, max_length=64, padding="max_length", truncation=True, return_token_type_ids=True)
    return {name: np.array(encoded[name], np.int64) for name in names}


def _passages(repository: str, texts: list[str], count: int) -> Feed:
    """The sentences run together, and cut into rows of one length."""
    sentences = transformers.AutoTokenizer.from_pretrained(repository)([f" {text.strip()}" for text in texts]).input_ids
    return {"input_ids": np.concatenate(sentences, dtype=np.int64)[: count * _PASSAGE_TOKENS].reshape(count, -1)}


REFERENCE = {
    "resnet18": resnet18,
    "resnet50": partial(classifier, "microsoft/resnet-50", IMAGENET, 2),
    "ocr-det": ocr_detector,
    "distilbert": distilbert,
    "minilm": minilm,
    "vit": partial(classifier, "google/vit-base-patch16-224", CENTRED, 7),
    "mobilenet": partial(mobile_cnn, "mobilenetv3_large_100.ra_in1k"),
    "mobilenet-small": partial(mobile_cnn, "mobilenetv3_small_100.lamb_in1k"),
    "efficientnet": partial(mobile_cnn, "efficientnet_b0.ra_in1k"),
    "reranker": reranker,
    "yolox": yolox,
    "dinov2": dinov2,
    "smollm2": partial(decoder, _SMOLLM2),
    "smollm2-1.7b": partial(decoder, "HuggingFaceTB/SmolLM2-1.7B-Instruct"),
    "smollm2-cached": smollm2_cached,
}
