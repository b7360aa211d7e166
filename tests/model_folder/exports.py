"""A small encoder and decoder in a folder, with the files and the inputs that Optimum's exports have."""

import json

import numpy as np
import onnx

from tests.helpers import session
from tests.nets import F32, WORDS, Net, value, write_tokenizer

VOCABULARY, WIDTH, START, END, BANNED = 96, 32, 0, 1, 5
FIRST_END = 90
CACHE = ("0.decoder.value", "0.encoder.value")


def encoder():
    net = Net(seed=1)
    words = net.op("Gather", net.weight(VOCABULARY, WIDTH, depth=1), net.input(["N", "source"], "input_ids", np.int64))
    return net.model(net.op("Tanh", net.dense(words, name="encode"), out="last_hidden_state"))


def _weights(net):
    """One channel of the norm is large, so that smoothing pays."""
    names = {name: net.const(net.weight(WIDTH, WIDTH), name) for name in ("own", "cross", "mix")}
    names["table"] = net.const(net.weight(VOCABULARY, WIDTH, depth=1), "table")
    names["gain"] = net.const(np.append(8.0, np.ones(WIDTH - 1)), "gain")
    return names


def _step(net, weights, has_cache, prefix=""):
    """Each token sees the sum of those up to it, and the mean of the encoder's states."""
    tokens = net.op("Gather", weights["table"], "input_ids")
    normed = net.op("LayerNormalization", tokens, weights["gain"])
    own = net.op("Unsqueeze", net.op("MatMul", normed, weights["own"], name=f"{prefix}own"), [1])
    if has_cache:
        own = net.op("Concat", f"past_key_values.{CACHE[0]}", own, axis=2)
        cross = f"past_key_values.{CACHE[1]}"
        seen = net.op("ReduceSum", own, [2])
    else:
        cross = net.op("Unsqueeze", net.op("MatMul", "encoder_hidden_states", weights["cross"], name="cross"), [1])
        seen = net.op("CumSum", own, 2)
    context = net.op("Add", net.op("Mul", seen, 0.1), net.op("Mul", net.op("ReduceMean", cross, axes=[2]), 2.0))
    mixed = net.op("Tanh", net.op("MatMul", net.op("Squeeze", context, [1]), weights["mix"], name=f"{prefix}mix"))
    return net.op("MatMul", mixed, net.op("Transpose", weights["table"]), name=f"{prefix}head"), own, cross


def decoder(form):
    """`form` is "first", "later" or "merged"."""
    net = Net(seed=2)
    weights = _weights(net)
    net.input(["N", "tokens"], "input_ids", np.int64)
    if form != "later":
        net.input(["N", "source", WIDTH], "encoder_hidden_states")
    if form != "first":
        for name, length in zip(CACHE, ("past", "source"), strict=True):
            net.input(["N", 1, length, WIDTH], f"past_key_values.{name}")
    shapes = {"logits": ["N", "tokens", VOCABULARY]} | {f"present.{name}": ["N", 1, None, WIDTH] for name in CACHE}
    if form == "merged":
        later, first = net.body(), net.body()
        logits, own, _ = _step(later, weights, has_cache=True, prefix="later_")
        nothing = later.op("Identity", np.zeros((0, 1, 1, WIDTH), F32))
        branches = {
            "then_branch": later.graph(logits, own, nothing),
            "else_branch": first.graph(*_step(first, weights, False)),
        }
        net.op("If", net.input([1], "use_cache_branch", bool), out=list(shapes), **branches)
    else:
        if form == "later":
            shapes.popitem()
        for result, name in zip(_step(net, weights, has_cache=form == "later"), shapes, strict=False):
            net.op("Identity", result, out=name)
    return net.model(*(value(name, shape) for name, shape in shapes.items()))


FILES = {"first": "decoder_model.onnx", "later": "decoder_with_past_model.onnx", "merged": "decoder_model_merged.onnx"}


def save_export(root, forms=tuple(FILES), subfolder=""):
    (root / subfolder).mkdir(parents=True)
    onnx.save(encoder(), root / subfolder / "encoder_model.onnx")
    for form in forms:
        onnx.save(decoder(form), root / subfolder / FILES[form])
    write_tokenizer(root / "tokenizer.json")
    unpadded = json.loads((root / "tokenizer.json").read_text()) | {"padding": None}
    (root / "tokenizer.json").write_text(json.dumps(unpadded))
    (root / "config.json").write_text(json.dumps({"decoder_start_token_id": START, "eos_token_id": 7}))
    generation = {"eos_token_id": [END, *range(FIRST_END, VOCABULARY)], "suppress_tokens": [BANNED]}
    (root / "generation_config.json").write_text(json.dumps(generation))
    return root


def sentences(count, seed):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(WORDS, random.integers(2, 7))) for _ in range(count)]


def generated(root, rows, exact=True):
    """Greedy generation with no cache and nothing of onnxq: each step reads the whole text again."""
    encode, decode = (session(root / name, exact) for name in ("encoder_model.onnx", FILES["first"]))
    texts = []
    for ids in rows:
        (states,) = encode.run(None, {"input_ids": np.array([ids])})
        text = [START]
        while len(text) <= 64 and (len(text) == 1 or (text[-1] != END and text[-1] < FIRST_END)):
            logits = decode.run(None, {"input_ids": np.array([text]), "encoder_hidden_states": states})[0][0, -1]
            logits[BANNED] = -np.inf
            text.append(int(logits.argmax()))
        texts.append(text)
    return texts
