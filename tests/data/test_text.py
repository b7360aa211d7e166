"""Text as data: what the tokenizers library makes of it is what the model gets."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

import onnxq
from onnxq.graph.load import load
from onnxq.runtime.opening import open_samples
from onnxq.runtime.ort_backends import Runtime
from tests.helpers import cli, quantize, run, scales, sqnr, with_constants
from tests.nets import Net, lines, word_rows, write_tokenizer

NAMES = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
COMMAND = "quantize m.onnx --data t.txt --tokenizer tokenizer.json --json s.json"


def encoder(names=NAMES, shape=("N", "T"), rows=24):
    net = Net()
    ids, mask, types, positions = (net.input(list(shape), name, np.int64) for name in names)
    tables = ((62, ids), (2, types), (rows, positions))
    rows = [net.op("Gather", net.weight(count, 32, depth=3), x) for count, x in tables]
    x = net.op("Mul", net.op("Sum", *rows), net.op("Unsqueeze", net.op("Cast", mask, to=1), [2]))
    return net.model(net.dense(net.op("Relu", net.dense(x)), out="y"))


@pytest.fixture(autouse=True)
def files(folder):
    onnx.save(encoder(), "m.onnx")
    write_tokenizer("tokenizer.json")
    Path("t.txt").write_text("\n".join(lines(32)))


def texts(source="t.txt", **options):
    return onnxq.Data(source, tokenizer="tokenizer.json", **options)


def feeds(model, data):
    samples = open_samples(data, load(model), Runtime(), False)
    return [batch.feed for batch in samples.batched(samples)]


def change_tokenizer(**settings):
    path = Path("tokenizer.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def padding(strategy="BatchLongest", direction="Right", multiple=None, pad_id=0, pad_type_id=0):
    sizes = {"strategy": strategy, "direction": direction, "pad_to_multiple_of": multiple}
    return sizes | {"pad_id": pad_id, "pad_type_id": pad_type_id, "pad_token": "[PAD]"}


def truncation(length, direction="Right", strategy="LongestFirst"):
    return {"max_length": length, "direction": direction, "strategy": strategy, "stride": 0}


def assert_as_the_library(fed, batches):
    library = Tokenizer.from_file("tokenizer.json")
    library = library.compile() if hasattr(library, "compile") else library
    for feed, batch in zip(fed, batches, strict=True):
        wanted = library.encode_batch(batch)
        for name, field in zip(NAMES, ("ids", "attention_mask", "type_ids"), strict=False):
            assert feed[name].tolist() == [getattr(one, field) for one in wanted]


@pytest.mark.parametrize("names", [NAMES, ("input.1", "input.2", "input.3", "input.4")])
def test_each_input_gets_its_own_values(names):
    for feed, row in zip(feeds(encoder(names), texts()), word_rows(32), strict=True):
        spare = [0] * (19 - len(row))
        assert [feed[name].tolist() for name in names] == [
            [[1, *row + 2, *spare]],
            [[1, *np.ones_like(row), *spare]],
            [[0] * 20],
            [[*range(20)]],
        ]


SIDES = st.sampled_from(["Left", "Right"])
LENGTHS = st.sampled_from(["BatchLongest", {"Fixed": 24}, {"Fixed": 29}])


@given(
    st.builds(padding, LENGTHS, SIDES, st.sampled_from([None, 8]), st.integers(0, 61), st.integers(0, 1)),
    st.none() | st.builds(truncation, st.integers(14, 20), SIDES, st.sampled_from(["OnlyFirst", "OnlySecond"])),
    st.none() | st.builds(truncation, st.integers(4, 20), SIDES),
    st.booleans(),
    st.integers(1, 4),
)
def test_feeds_are_those_of_the_library(pads, cuts_one, cuts_longest, as_pairs, size):
    change_tokenizer(padding=pads, truncation=cuts_one or cuts_longest)
    given = list(zip(lines(12), lines(12, seed=2), strict=True)) if as_pairs else lines(12)
    fed = feeds(encoder(rows=32), texts(given, batch_size=size))
    assert_as_the_library(fed, [given[start : start + size] for start in range(0, 12, size)])


def test_a_pad_id_in_the_middle_of_the_position_table_does_not_offset_it():
    change_tokenizer(padding=padding({"Fixed": 24}, pad_id=15), truncation=None)
    for feed in feeds(encoder(rows=32), texts()):
        assert feed["position_ids"].tolist() == [[*range(24)]]


def test_a_fixed_shape_is_padded_on_the_tokenizers_side():
    change_tokenizer(padding=padding(direction="Left", multiple=7, pad_id=5), truncation=None)
    fed = feeds(encoder(shape=(1, 10)), texts())
    change_tokenizer(padding=padding({"Fixed": 10}, "Left", pad_id=5), truncation=truncation(10))
    assert_as_the_library(fed, [[line] for line in lines(32)])
    for feed in fed:
        real = feed["position_ids"][feed["attention_mask"] == 1]
        assert real.tolist() == list(range(len(real)))


def test_a_fixed_batch_of_any_length_is_padded_to_its_longest():
    change_tokenizer(padding=None)
    fed = feeds(encoder(shape=(4, "T")), texts())
    change_tokenizer(padding=padding())
    assert_as_the_library(fed, [lines(32)[start : start + 4] for start in range(0, 32, 4)])


def test_padding_on_the_left_is_not_judged():
    change_tokenizer(padding=padding({"Fixed": 20}, "Left"))
    net = Net()
    net.input(["N", "T"], "attention_mask", np.int64)
    rows = net.op("Gather", net.const(net.weight(62, 32), "table"), net.input(["N", "T"], "input_ids", np.int64))
    model = net.model(net.dense(rows, out="y"))
    errors = np.where(np.arange(62) == 0, 9, 0.01)[:, None]
    other = with_constants(model, lambda name, values: values * (1 + errors) if name == "table" else values)
    assert onnxq.compare(model, other, texts()).sqnr_db == pytest.approx(40, abs=0.5)


def last_token_model():
    net = Net()
    rows = net.op("Gather", net.const(net.weight(62, 32), "table"), net.input(["N", 16], "input_ids", np.int64))
    return net.model(net.dense(net.op("Gather", rows, -1, axis=1), out="y"))


def test_a_model_that_reads_the_last_token_is_judged_on_words():
    change_tokenizer(padding=padding({"Fixed": 16}, "Left"))
    model = last_token_model()
    is_word = (np.arange(62) > 1)[:, None]
    other = with_constants(
        model, lambda name, values: np.where(is_word, -values, values) if name == "table" else values
    )
    feed = {"input_ids": np.array([np.pad([1, *row + 2], (15 - len(row), 0)) for row in word_rows(32)])}
    wanted = sqnr(run(model, feed)[0], run(other, feed)[0])
    assert onnxq.compare(model, other, texts()).sqnr_db == pytest.approx(wanted, abs=0.5)


def rename_words(**names):
    """Leaves a tokenizer that does not pad, in which some words are special tokens."""
    model = json.loads(Path("tokenizer.json").read_text())["model"]
    names["[PAD]"] = model["unk_token"] = "<unk>"
    model["vocab"] = {names.get(word, word): index for word, index in model["vocab"].items()}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    added = [{"id": model["vocab"][name], "content": name, **flags} for name in names.values()]
    change_tokenizer(model=model, padding=None, added_tokens=added)


@pytest.mark.parametrize(
    ("names", "config", "row"),
    [
        ({"w3": "</s>", "w5": "<pad>"}, {}, [1, 11] + [7] * 14),
        ({"w3": "<|endoftext|>"}, {}, [1, 11] + [5] * 14),
        ({"w5": "<pad>"}, {"pad_token": {"content": "w7"}, "padding_side": "left"}, [9] * 14 + [1, 11]),
    ],
)
def test_a_tokenizer_that_does_not_pad_has_a_pad_token(names, config, row):
    rename_words(**names)
    Path("tokenizer_config.json").write_text(json.dumps(config))
    assert feeds(last_token_model(), texts(["w9"]))[0]["input_ids"].tolist() == [row]


def test_no_pad_token_is_refused_where_nothing_masks_it():
    rename_words()
    with pytest.raises(onnxq.Error, match="got no pad token"):
        feeds(last_token_model(), texts())


def test_positions_start_after_the_pad_token_where_the_table_does():
    change_tokenizer(padding=padding({"Fixed": 20}, pad_id=1))
    short, long = feeds(encoder(rows=18), texts(["w1 w2", "w1 " * 30]))
    assert short["position_ids"].tolist() == [[2, 3, 4] + [1] * 13]
    assert long["position_ids"].tolist() == [[*range(2, 18)]]


def with_inner_positions(kind):
    """It takes up to 9 tokens."""
    net = Net()
    ids = net.input(["N", "T"], "input_ids", np.int64)
    if kind == "sliced":
        positions = net.op("Slice", net.weight(9, 32), [0], net.op("Shape", ids, start=1))
    else:
        counts = net.op("CumSum", net.op("Cast", net.op("Greater", ids, 0), to=7), 1)
        positions = net.op("Gather", net.weight(11, 32), net.op("Add", counts, 1))
    return net.model(net.dense(net.op("Add", net.op("Gather", net.weight(62, 32), ids), positions), out="y"))


@pytest.mark.parametrize("kind", ["sliced", "counted from 2"])
@pytest.mark.parametrize(("pads", "room"), [(None, 9), (padding({"Fixed": 20}), 9), (padding(multiple=4), 8)])
def test_texts_are_cut_to_the_positions_inside_the_graph(kind, pads, room):
    change_tokenizer(padding=pads, truncation=None)
    model = with_inner_positions(kind)
    for feed, row in zip(feeds(model, texts()), word_rows(32), strict=True):
        assert np.trim_zeros(feed["input_ids"][0]).tolist() == [1, *row + 2][:room]
    count = sum(len(row) + 1 > room for row in word_rows(32))
    assert f"{count} text(s) were too long" in str(onnxq.compare(model, model, texts()))


def test_texts_that_the_tokenizer_does_not_know_look_wrong():
    result = onnxq.compare(encoder(), encoder(), texts(["xx " * (1 + index % 15) for index in range(64)]))
    assert result.verdict == "doubtful"
    assert "100% of the texts' tokens are unknown" in str(result)


def test_a_fixed_shape_and_a_batch_are_padded():
    lengths = [len(row) + 1 for row in word_rows(32)]
    for model, data in ((encoder(shape=(4, 16)), texts()), (encoder(), texts(batch_size=4))):
        masks = [feed["attention_mask"] for feed in feeds(model, data)]
        assert np.concatenate([mask.sum(1) for mask in masks]).tolist() == lengths
        assert {len(mask) for mask in masks} == {4}


def test_texts_give_the_scales_of_their_arrays_and_the_mask_is_the_output_mask():
    result = quantize(encoder(), texts(lines(32)))
    assert result.table["recipe"]["output_mask"] == "attention_mask"
    assert scales(result) == scales(quantize(encoder(), feeds(encoder(), texts()), output_mask="attention_mask"))


def test_a_mark_windows_line_endings_and_blank_lines_change_nothing():
    cli(COMMAND, "-o clean.onnx")
    Path("t.txt").write_bytes(("\ufeff" + "\r\n\r\n \r\n".join(lines(32)) + "\r\n").encode())
    cli(COMMAND)
    assert Path("clean.onnx").read_bytes() == Path("m.int8.onnx").read_bytes()


def test_long_texts_are_cut_and_counted():
    count = sum(len(row) + 1 > 8 for row in word_rows(32))
    assert f"{count} text(s) were too long" in cli(COMMAND, "--max-tokens 8")
    summary = json.loads(Path("s.json").read_text())
    assert (summary["cut_texts"], summary["dynamic_shapes"]["input_ids"][1]) == (count, [1, 8])


def test_text_and_arrays_may_be_mixed():
    np.savez("e.npz", **feeds(encoder(), texts(batch_size=32))[0])
    assert "32 evaluation samples" in cli(COMMAND, "--eval-data e.npz")
    assert "32 evaluation samples" in cli(COMMAND.replace("t.txt", "e.npz"), "--eval-data t.txt")


def test_memory_is_flat_in_the_lines():
    peaks = []
    for count in (300, 300, 3000):
        Path("t.txt").write_text("\n".join(lines(count)))
        samples = open_samples(texts(), load(encoder()), Runtime(), True)
        tracemalloc.start()
        assert sum(batch.count for batch in samples) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    # The peaks vary by up to 70 kB as Python warms up. Holding the lines would take over 50 bytes each.
    assert peaks[2] - peaks[1] < 40 * (3000 - 300)


def test_workers_read_text_too():
    pytest.importorskip("distributed")
    alone, spread = (quantize(encoder(), texts(), method="max", scheduler=x) for x in (None, "local"))
    assert scales(alone) == scales(spread)


@pytest.mark.parametrize(
    ("change", "command", "words"),
    [
        (lambda: None, "quantize m.onnx --data t.txt", "--tokenizer"),
        (lambda: write_tokenizer("tokenizer.json", 500), COMMAND, "line 1: got the token id"),
        (lambda: Path("tokenizer.json").write_text("{}"), COMMAND, "expected a tokenizer.json"),
        (lambda: Path("t.txt").write_text("w1", encoding="utf-16"), COMMAND, "UTF-8"),
        (lambda: Path("t.txt").write_text("\n\n"), COMMAND, "got 0 samples"),
        (lambda: None, f"{COMMAND} --max-tokens 25", "from 2 to 24"),
        (lambda: None, f"{COMMAND} -o tokenizer.json", "tokenizer.json"),
        (lambda: None, "quantize m.onnx --data d.npy --max-tokens 5", "no --tokenizer"),
        (lambda: None, "quantize m.onnx --data d.npy --column text", "no --tokenizer"),
        (lambda: None, f"{COMMAND} --column text", "Drop --column"),
        (lambda: None, f"{COMMAND} --column a --column b --column c", "or of two for pairs"),
        (lambda: change_tokenizer(truncation=truncation(6, strategy="OnlySecond")), COMMAND, "Raise --max-tokens"),
    ],
)
def test_bad_input(change, command, words):
    change()
    assert words in cli(command, status=2)
    assert not Path("m.int8.onnx").exists()
