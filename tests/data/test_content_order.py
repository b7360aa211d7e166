"""The same samples give the same file in any order, and each is still read once and known by its own number."""

import numpy as np
import pytest

import onnxq
from onnxq.data import content_order
from onnxq.data.samples import Selection
from onnxq.graph.load import load
from onnxq.runtime.opening import open_samples
from onnxq.runtime.ort_backends import Runtime
from tests.helpers import quantize, run
from tests.nets import Net, cnn, mlp, normal, sentences, transformer


def recurrent():
    net = Net()
    x, state = net.input([1, 4, 32]), net.input([1, 4, 32], "state")
    new_state = net.op("Tanh", net.op("Add", net.dense(x), net.dense(state)), out="state_out")
    return net.model(net.dense(new_state, out="y"), new_state)


def as_rows(feed):
    return [{name: values[row : row + 1] for name, values in feed.items()} for row in range(len(feed["x"]))]


CASES = {
    "arrays": (cnn, lambda: list(normal(48, 3, 8, 8)), np.stack, {}),
    "a generator": (cnn, lambda: list(normal(48, 1, 3, 8, 8)), iter, {}),
    "a fixed batch with rows left over": (lambda: mlp(batch=4), lambda: list(normal(66, 32)), np.stack, {}),
    "several lengths": (transformer, lambda: [sentences(1, seed, 6 + seed % 9) for seed in range(40)], list, {}),
    "padding": (transformer, lambda: as_rows(sentences(40)), list, {"target": "onnxruntime"}),
    "weights only": (lambda: mlp(width=64), lambda: list(normal(96, 64)), np.stack, {"format": "int4"}),
    "recordings": (recurrent, lambda: [{"x": normal(12, 1, 4, 32, seed=seed)} for seed in range(12)], list, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_order_of_the_samples_changes_no_byte(case):
    build, draw, gather, options = CASES[case]
    samples = draw()
    results = []
    for seed in range(3):
        order = np.random.default_rng(seed).permutation(len(samples))
        results.append(quantize(build(), gather([samples[index] for index in order]), **options))
    assert len({result.model.SerializeToString() for result in results}) == 1
    assert results[0].table == results[1].table == results[2].table
    assert len({result.summary.comparison.sqnr_db for result in results}) == 1


def sorted_samples(model, data):
    samples = open_samples(data, load(model), Runtime(), True)
    samples.sort_by_content()
    return samples


@pytest.mark.parametrize("window_bytes", [1, 1000, 1 << 30])
@pytest.mark.parametrize("batch", ["N", 4])
def test_every_sample_is_read_once_under_its_own_number(monkeypatch, window_bytes, batch):
    monkeypatch.setattr(content_order, "_WINDOW_BYTES", window_bytes)
    data = normal(24, 32)
    samples = sorted_samples(mlp(batch=batch), data)
    batches = list(samples)
    numbers = [number for one in batches for number in one.numbers]
    assert sorted(numbers) == list(range(24)) != numbers
    np.testing.assert_array_equal(np.concatenate([one.feed["x"] for one in batches]), data[numbers])
    assert [one.position for one in batches] == list(range(0, 24, batches[0].count))
    assert [one.numbers for one in samples.selected(Selection([1, 4]))] == [batches[1].numbers, batches[4].numbers]


def test_labels_follow_their_rows_into_a_fixed_batch():
    data = normal(256, 32)
    labels = run(mlp(), data)[0].argmax(-1)
    assert quantize(mlp(batch=4), data, labels=labels).summary.comparison.accuracy.fp32 == 100


def test_rows_of_one_length_fill_a_fixed_batch_together():
    net = Net()
    model = net.model(net.dense(net.input([2, "T", 32])))
    feeds = [normal(2, 3 + seed % 4, 32, seed=seed) for seed in range(12)]
    assert sorted(one.feed["x"].shape for one in sorted_samples(model, feeds)) == sorted(one.shape for one in feeds)
    with pytest.raises(onnxq.Error, match="differ in shape"):
        list(sorted_samples(model, [normal(1, 3, 32), normal(1, 4, 32)]))
