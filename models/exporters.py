"""One model of each kind from each exporter, with a range of lengths, to see whose attention TensorRT fuses.

Each keeps its first two blocks, which show the pattern as well as all would.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from corpus import Corpus
from saving import Call, Feed, export, save_feeds, save_samples

_SPEECH = "facebook/wav2vec2-base-960h"
_RATE = 16000
# The attention's implementation, and the opset of the dynamo exporter. None is the TorchScript exporter.
_EXPORTERS = {
    "eager": ("eager", None),
    "sdpa": ("sdpa", None),
    "dynamo18": ("sdpa", 18),
    "dynamo23": ("sdpa", 23),
}

Maker = Callable[[Corpus, str], tuple[Call, list[Feed]]]


def _bert(corpus: Corpus, attention: str) -> tuple[Call, list[Feed]]:
    repository = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(repository, attn_implementation=attention, num_hidden_layers=2)
    return Call(model, lambda net, ids, mask: net(ids, mask).last_hidden_state), _sentences(corpus, repository)


def _llama(corpus: Corpus, attention: str) -> tuple[Call, list[Feed]]:
    repository = "HuggingFaceTB/SmolLM2-135M-Instruct"
    options = {"attn_implementation": attention, "num_hidden_layers": 2, "dtype": "float32", "use_cache": False}
    model = transformers.AutoModel.from_pretrained(repository, **options)

    def call(net: torch.nn.Module, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        positions = (mask.cumsum(1) - 1).clamp(min=0)  # RotaryEmbedding needs them for each row of the batch
        return net(ids, mask, positions).last_hidden_state

    return Call(model, call), _sentences(corpus, repository)


def _wav2vec2(corpus: Corpus, attention: str) -> tuple[Call, list[Feed]]:
    model = transformers.AutoModelForCTC.from_pretrained(_SPEECH, attn_implementation=attention, num_hidden_layers=2)
    lengths = [_RATE // 2 + 500 * (index % 16) for index in range(32)]
    pairs = (_clips(corpus, [2 * index, 2 * index + 1], length) for index, length in enumerate(lengths))
    feeds = [{"input_values": pair} for pair in pairs]
    return Call(model, lambda net, waves: net(waves).logits), feeds


def _sentences(corpus: Corpus, repository: str) -> list[Feed]:
    """In pairs, so that the shorter one is padded."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    texts, _ = corpus.sentences("dev")
    pairs = (tokenizer(texts[start : start + 2], padding=True) for start in range(0, 64, 2))
    return [{name: np.array(pair[name], np.int64) for name in ("input_ids", "attention_mask")} for pair in pairs]


def _clips(corpus: Corpus, indices: list[int], length: int) -> np.ndarray:
    waves = np.stack([corpus.speech(index, _RATE, length) for index in indices])
    return (waves - waves.mean(1, keepdims=True)) / waves.std(1, keepdims=True)


def _exported(make: Maker, attention: str, opset: int | None, corpus: Corpus, folder: Path) -> None:
    model, feeds = make(corpus, attention)
    if opset is None:
        export(folder, model, feeds[0], axes=("batch", "length"))
    else:
        example = tuple(torch.tensor(values) for values in feeds[0].values())
        shapes = (tuple({0: "batch", 1: "length"} for _ in example),)
        options = {"input_names": list(feeds[0]), "output_names": ["output"], "opset_version": opset}
        torch.onnx.export(model, example, folder / "model.onnx", dynamic_shapes=shapes, verbose=False, **options)
    save_feeds(folder, feeds[:16], feeds[16:])


def wav2vec2(corpus: Corpus, folder: Path) -> None:
    """The whole model, with clips of five seconds."""
    model = transformers.AutoModelForCTC.from_pretrained(_SPEECH)
    feeds = [{"input_values": _clips(corpus, list(indices), 5 * _RATE)} for indices in (range(32), range(32, 40))]
    export(folder, Call(model, lambda net, waves: net(waves).logits), feeds[0], axes=("batch", "length"))
    save_samples(folder, *feeds)


EXPORTERS = {
    f"{kind}-by-{exporter}": partial(_exported, make, *how)
    for kind, make in {"bert": _bert, "llama": _llama, "wav2vec2": _wav2vec2}.items()
    for exporter, how in _EXPORTERS.items()
} | {"wav2vec2": wav2vec2}
