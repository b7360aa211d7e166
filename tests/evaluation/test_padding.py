"""The mask of padding applies to tokens, and never to features that happen to be as many."""

import numpy as np
import pytest

import onnxq
from tests.helpers import run, spread_db
from tests.nets import F32, Net, normal

SIZE = 16
FEED = {"x": normal(40, SIZE, SIZE), "mask": np.tile(np.arange(SIZE) < SIZE // 2, (40, 1)).astype(np.int64)}
HEADS = {
    "mean": lambda net, x: net.op("ReduceMean", x, axes=[1], keepdims=0),
    "first token": lambda net, x: net.op("Tanh", net.op("Gather", x, np.int64(0), axis=1)),
    "dense": lambda net, x: net.dense(net.op("Flatten", x), SIZE * SIZE, SIZE),
}


def model(head, error):
    """With `error` added to the second half of the last axis of its output."""
    net = Net()
    x = net.input(["N", SIZE, SIZE])
    net.input(["N", SIZE], "mask", np.int64)
    return net.model(net.op("Add", head(net, x), (np.arange(SIZE) >= SIZE // 2) * F32(error), out="y"))


@pytest.mark.parametrize("name", HEADS)
def test_every_feature_of_a_pooled_output_counts(name):
    source, other = model(HEADS[name], 0), model(HEADS[name], 0.05)
    result = onnxq.compare(source, other, FEED, output_mask="mask", task="raw")
    assert result.sqnr_db == pytest.approx(spread_db(run(source, FEED)[0], run(other, FEED)[0]), abs=0.5)


def test_the_top_class_is_among_all_classes():
    source, other = model(HEADS["dense"], 0), model(HEADS["dense"], 1)
    same = run(source, FEED)[0].argmax(1) == run(other, FEED)[0].argmax(1)
    result = onnxq.compare(source, other, FEED, output_mask="mask", task="classify")
    assert result.task.score == pytest.approx(100 * same.mean()) and result.task.score < 90


def test_a_value_for_each_token_is_masked():
    def head(net, x):
        return net.op("MatMul", x, net.weight(SIZE))

    assert onnxq.compare(model(head, 0), model(head, 0.05), FEED, output_mask="mask", task="raw").sqnr_db > 100
