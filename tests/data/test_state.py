"""Models with state: onnxq starts it empty, feeds it back, and judges with the quantized model's own."""

import tracemalloc
from collections import deque
from pathlib import Path

import numpy as np
import onnx
import pytest
from scipy.signal import lfilter

import onnxq
from onnxq.data.samples import Selection
from onnxq.graph.load import load
from onnxq.runtime.opening import open_samples
from onnxq.runtime.ort_backends import Runtime
from tests.helpers import PLAIN, cli, constants, named, quantize, scales, session, spread_db, with_constants
from tests.nets import F32, Net, lines, normal, value, word_rows, write_tokenizer


def decoder(past="past.0.key", present="present.0.key", batch="N"):
    """Each token's logits depend on the mean of all the keys so far."""
    net = Net()
    ids, positions = (net.input([batch, "new"], name, np.int64) for name in ("input_ids", "position_ids"))
    mask = net.op("Unsqueeze", net.op("Cast", net.input([batch, "all"], "attention_mask", np.int64), to=1), [2])
    x = net.op(
        "Add", net.op("Gather", net.weight(62, 32, depth=2), ids), net.op("Gather", net.weight(24, 32), positions)
    )
    keys = net.op("Concat", net.input([batch, "old", 32], past), net.dense(x, name="key"), axis=1, out=present)
    context = net.op("ReduceMean", net.op("Mul", keys, mask), axes=[1])
    return net.model(net.dense(net.op("Add", x, context), 32, 62, name="head", out="logits"), keys)


def stream(names=("hidden", "next"), batch="N", memory=0.98):
    """It has a long memory, so errors build up in its state."""
    net = Net()
    x, state = net.input([batch, 32]), net.input([batch, 48], names[0])
    turn = memory * np.linalg.qr(net.weight(48, 48))[0]
    state = net.op("Add", net.op("MatMul", state, turn.astype(F32), name="turn"), net.dense(x, 32, 48), out=names[1])
    return net.model(net.dense(state, 48, 16, out="y"), state)


def streamed(model, clips, state_from=None):
    """Each step's output, with the model's own state or with another's."""
    sessions, outputs = [session(model), session(state_from or model)], []
    for clip in clips:
        state = np.zeros((1, 48), F32)
        for chunk in clip:
            own, other = (one.run(None, {"x": chunk[None], "hidden": state}) for one in sessions)
            outputs.append(own[0])
            state = other[1]
    return np.array(outputs)


def batches(model, data):
    return list(open_samples(data, load(model), Runtime(), False))


@pytest.fixture
def texts(folder):
    write_tokenizer("tokenizer.json")
    Path("t.txt").write_text("\n".join(lines(32)))
    return onnxq.Data("t.txt", tokenizer="tokenizer.json")


@pytest.mark.parametrize("names", [{}, {"past": "a", "present": "b", "batch": None}])
def test_a_text_is_a_prompt_and_four_steps(texts, names):
    model, ids = decoder(**names), np.array([1, *word_rows(32)[0] + 2])
    steps, past = [batch.feed for batch in batches(model, texts)[:5]], names.get("past", "past.0.key")
    assert [step["input_ids"].tolist() for step in steps] == [[ids[:-4].tolist()], *([[x]] for x in ids[-4:])]
    assert [step[past].shape[1] for step in steps] == [0, *range(len(ids) - 4, len(ids))]
    assert steps[4]["position_ids"].tolist() == [[len(ids) - 1]]
    whole = {"input_ids": ids[None], "position_ids": np.arange(len(ids))[None], past: np.zeros((1, 0, 32), F32)}
    keys = session(model).run(None, whole | {"attention_mask": np.ones((1, len(ids)), np.int64)})[1]
    np.testing.assert_allclose(steps[4][past], keys[:, :-1], atol=1e-5)


def test_padded_ids_give_the_same_steps_as_texts(texts):
    ids = np.array([np.pad([1, *row + 2], (0, 11 - len(row))) for row in word_rows(32)])
    from_ids = batches(decoder(), {"input_ids": ids, "attention_mask": ids > 0})
    for one, other in zip(from_ids, batches(decoder(), texts), strict=True):
        np.testing.assert_equal(one.feed, other.feed)


def test_a_decoder_takes_one_command_and_its_line_serves_prompts_and_steps(texts):
    onnx.save(decoder(), "m.onnx")
    text = cli("quantize m.onnx --data t.txt --tokenizer tokenizer.json --verbose")
    assert all(words in text for words in ("Score (language)", "Calibrated on 26 samples", "on 6 samples set aside"))
    assert "State: past.0.key from present.0.key" in text
    assert "--minShapes=input_ids:1x1,position_ids:1x1,attention_mask:1x1,past.0.key:1x0x32 " in text
    assert "--maxShapes=input_ids:1x8,position_ids:1x8,attention_mask:1x19,past.0.key:1x11x32" in text
    assert "Speed:" in cli("bench m.onnx m.int8.onnx --data t.txt --tokenizer tokenizer.json")
    pytest.importorskip("tensorrt_rtx")
    assert "it builds" in cli("check m.int8.onnx --build")


def test_errors_that_build_up_in_the_state_are_seen():
    source, unseen = stream(), normal(6, 40, 32, seed=2)
    result = quantize(source, normal(16, 40, 32), eval_data=unseen, max_float=0, remainder="fp32")
    want = streamed(source, unseen)
    own, forced = (
        spread_db(want.reshape(240, -1), streamed(result.model, unseen, state).reshape(240, -1))
        for state in (None, source)
    )
    assert own < forced - 6
    for comparison in (result.summary.comparison, onnxq.compare(source, result.model, unseen)):
        assert (comparison.sqnr_db, comparison.samples) == (pytest.approx(own, abs=0.01), 6)
        assert [output.name for output in comparison.outputs if output.counts] == ["y"]


CLIPS = normal(2, 32, 32)
LAYOUTS = {
    "a stack of clips": lambda: CLIPS,
    "clips": lambda: list(CLIPS),
    "clips with a batch axis": lambda: [{"x": clip[:, None]} for clip in CLIPS],
    "one stream": lambda: CLIPS.reshape(64, 32),
    "steps, read once": lambda: iter(CLIPS.reshape(64, 1, 32)),
}


@pytest.mark.parametrize("batch", [1, "N"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_sequences(layout, batch):
    steps = batches(stream(batch=batch), LAYOUTS[layout]())
    np.testing.assert_array_equal([step.feed["x"] for step in steps], CLIPS.reshape(64, 1, 32))
    starts = [0] if layout in ("one stream", "steps, read once") else [0, 32]
    assert [index for index, step in enumerate(steps) if not step.feed["hidden"].any()] == starts
    assert [index for index, step in enumerate(steps) if not step.carried] == starts
    assert [index for index, step in enumerate(steps) if step.samples] == [0, 32]


def running_mean(width=32, names=("mean", "new_mean")):
    net = Net()
    kept = net.op("Mul", net.input([1, width], names[0]), net.const(0.99, "factor"))
    mean = net.op("Add", kept, net.op("Mul", net.input([1, width]), 0.01), out=names[1])
    net.inputs.reverse()
    return net.model(net.dense(mean, width, 16, name="head", out="y"), mean)


def means_of(recording, factor=0.99):
    return lfilter([0.01], [1, -factor], recording, axis=0)


def test_the_state_runs_through_one_long_recording():
    model, recording = running_mean(), normal(2048, 32) + 3
    result = quantize(model, recording, include=["head"], **PLAIN)
    assert scales(result)["new_mean"] == pytest.approx(means_of(recording).max() / 127, rel=1e-4)
    assert result.summary.calibration_samples == 64
    leaky = with_constants(model, lambda name, values: 0.989 if name == "factor" else values)
    weight = constants(model)[named(model, "head").input[1]]
    largest = np.abs((means_of(recording) - means_of(recording, 0.989)) @ weight).max()
    comparison = onnxq.compare(model, leaky, recording)
    assert comparison.samples == 64
    assert comparison.outputs[0].max_abs_error == pytest.approx(largest, rel=1e-3)


def test_only_whole_sequences_are_selected():
    samples = open_samples([*CLIPS[0], CLIPS[1], *CLIPS[1], *CLIPS[0]], load(stream()), Runtime(), True)
    assert (samples.run_count(), samples.profile.used, samples.batch_count()) == (3, 4, 128)
    steps = list(samples.selected(Selection([0, 2])))
    assert [index for index, step in enumerate(steps) if not step.carried] == [0, 32]
    assert [step.first for step in steps if step.samples] == [0, 2, 3]
    assert len(batches(stream(), onnxq.Data(CLIPS.reshape(64, 32), max_samples=1))) == 32


@pytest.mark.parametrize("kind", ["steps.npy", "clip.npy", "steps.npz", "read once"])
def test_memory_is_flat_in_the_steps(tmp_path, kind):
    recording, path = normal(512, 4096), tmp_path / kind
    if kind.endswith(".npy"):
        np.save(path, recording[None] if kind == "clip.npy" else recording)
    elif kind.endswith(".npz"):
        np.savez(path, x=recording)
    source = (step.copy() for step in recording) if kind == "read once" else path
    model = load(running_mean(4096))
    tracemalloc.start()
    (last,) = deque(open_samples(source, model, Runtime(), True), maxlen=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < recording.nbytes / 4
    np.testing.assert_allclose(last.feed["mean"][0], means_of(recording)[-2], atol=1e-5)


@pytest.mark.parametrize(
    "names", [("mean", "new_mean"), ("avg_in", "avg_out"), ("input_state", "output_state"), ("h", "hn"), ("cache", "z")]
)
def test_names_that_show_state(names):
    assert batches(running_mean(names=names), {"x": CLIPS})[1].carried == dict([names])


@pytest.mark.parametrize(
    "names", [("input_2", "output_2"), ("input_layer_1", "dense_3"), ("in1", "out1"), ("input_b", "output_b")]
)
def test_an_input_that_merely_fits_an_output_is_missing(names):
    model = running_mean(names=names)
    with pytest.raises(onnxq.Error, match=f"input '{names[0]}' is missing.*--state"):
        onnxq.quantize(model, {"x": CLIPS[0]})
    assert batches(model, onnxq.Data({"x": CLIPS}, state="=".join(names)))[1].carried == dict([names])


def translator(mask, width):
    net = Net()
    x = net.op("Gather", net.weight(62, 32), net.input(["N", width], "ids", np.int64))
    source = net.input(["N", "S", 32], "encoder_keys")
    real = net.op("Unsqueeze", net.op("Cast", net.input(["N", "S"], mask, np.int64), to=1), [2])
    keys = net.op("Concat", net.input(["N", "old", 32], "past"), net.dense(x), axis=1, out="present")
    means = [net.op("ReduceMean", one, axes=[1]) for one in (keys, net.op("Mul", source, real))]
    return net.model(net.dense(net.op("Sum", x, *means), 32, 62, out="logits"), keys)


@pytest.mark.parametrize(("width", "steps"), [("new", 5), (1, 10)])
@pytest.mark.parametrize(("mask", "length"), [("encoder_attention_mask", 7), ("mask", 10)])
def test_each_row_of_ids_is_a_sequence_with_its_own_context(tmp_path, mask, length, width, steps):
    ids = np.random.default_rng(0).integers(62, size=(32, 10))
    context = {"encoder_keys": normal(32, length, 32), mask: (normal(32, length) > 0).astype(np.int64)}
    np.savez(tmp_path / "d.npz", ids=ids, **context)
    fed = batches(translator(mask, width), tmp_path / "d.npz")
    assert [step.samples for step in fed] == ([1] + [0] * (steps - 1)) * 32
    for row in range(32):
        own = [step.feed for step in fed[row * steps : (row + 1) * steps]]
        assert np.concatenate([feed["ids"][0] for feed in own]).tolist() == ids[row].tolist()
        assert (own[0]["past"].shape[1], own[-1]["past"].shape[1]) == (0, 9)
        for name, values in context.items():
            np.testing.assert_array_equal([feed[name] for feed in own], [values[row : row + 1]] * steps)


def test_context_needs_a_row_for_each_row_of_ids():
    data = {"ids": np.ones((8, 10), int), "encoder_keys": normal(5, 7, 32), "mask": np.ones((8, 7), int)}
    with pytest.raises(onnxq.Error, match="got 5 rows, expected one for each of the 8 rows of ids"):
        batches(translator("mask", "new"), data)


def test_ids_beside_the_features_of_each_step_are_one_stream():
    net = Net()
    x = net.op(
        "Add", net.input(["N", 1, 32]), net.op("Gather", net.weight(62, 32), net.input(["N", 1], "id", np.int64))
    )
    state = net.op("Add", x, net.input(["N", 1, 32], "state"), out="new_state")
    steps = batches(net.model(net.dense(state), state), {"x": normal(8, 1, 32), "id": np.ones((8, 1), int)})
    assert [bool(step.carried) for step in steps] == [False] + [True] * 7


def two_states():
    net = Net()
    x, first, second = (net.input(["N", 32], name) for name in ("x", "s1", "s2"))
    new = [net.op("Tanh", net.dense(net.op("Add", x, one)), out=name) for one, name in ((first, "t1"), (second, "t2"))]
    return net.model(value(net.dense(net.op("Sub", *new), 32, 16), None), *new)


def test_state_that_is_ambiguous_is_paired_by_a_glob():
    with pytest.raises(onnxq.Error, match="--state"):
        onnxq.quantize(two_states(), {"x": CLIPS})
    assert quantize(two_states(), onnxq.Data(CLIPS, state="s*=t*")).summary.state == {"s1": "t1", "s2": "t2"}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"state": "s1=t1,"}, "which is no output"),
        ({"state": "z*=t*"}, "matches no input"),
        ({"state": "s1"}, "expected INPUT=OUTPUT"),
        ({"state": "s*=t*", "batch_size": 2}, "one sequence at a time"),
    ],
)
def test_bad_pairs(options, words):
    with pytest.raises(onnxq.Error, match=words):
        onnxq.quantize(two_states(), onnxq.Data(CLIPS, **options))


def test_state_that_the_data_holds_is_fed_as_it_is():
    feed = {"x": normal(4, 32), "hidden": normal(4, 48)}
    np.testing.assert_array_equal([step.feed["hidden"][0] for step in batches(stream(), feed)], feed["hidden"])


def test_budgets_and_rankings_take_sequences():
    source, data = stream(memory=0.5), normal(16, 8, 32)
    assert onnxq.sensitivity(source, data).samples == 4
    assert quantize(source, data, min_sqnr=20).summary.comparison.sqnr_db > 20
