"""Whether a file's axis 0 is cut into samples, or the file is fed whole."""

from functools import partial

import numpy as np
import onnx
import pytest

import onnxq
from onnxq.data.batch import RawFeed
from onnxq.data.fitting import input_values
from onnxq.data.layout import SampleLayout
from onnxq.graph.load import load
from onnxq.runtime.batch_axis import rows_are_samples
from onnxq.runtime.ort_backends import Runtime
from tests.helpers import PLAIN, inner_values, quantize, run, scales
from tests.nets import F32, Net, mlp, normal, sentences, transformer, value

TIME = ["time", 1, 32]


def lstm(net, x, memory=1.0):
    """With no bias, silence leaves its state at zero."""
    weights, recurrence = net.weight(1, 128, 32, depth=32), net.weight(1, 128, 32, depth=32) * F32(memory)
    bias = np.zeros((1, 256), F32)
    bias[0, 64:96] = 0 if memory == 1 else -12  # the forget gate
    return net.op("Squeeze", net.op("LSTM", x, weights, recurrence, bias, hidden_size=32), [1], out="hidden")


def running_sum(net, x):
    """Mixing that no op's shapes give away."""
    return net.op("CumSum", x, np.int64(0))


def dilated(net, x):
    along_time = net.op("Transpose", x, perm=[1, 2, 0])
    mixed = net.op("Conv", along_time, net.weight(32, 32, 2), dilations=[4], pads=[4, 0])
    return net.op("Transpose", mixed, perm=[2, 0, 1])


def one_class(net, x):
    return value(net.op("ArgMax", net.op("Add", x, 1e3 * np.eye(32)[0]), axis=-1), None, np.int64)


def chain(*steps):
    net = Net()
    x = net.dense(net.input(TIME))
    for step in steps:
        x = step(net, x)
    return net.model(x)


def assert_fed(model, feeds, samples):
    """The outputs must be onnxruntime's for the whole feeds, in either order."""
    for ordered in (feeds, feeds[::-1]):
        seen = []
        result = onnxq.compare(model, model, ordered, metric=lambda want, _, seen=seen: seen.extend(want) or 0)
        assert result.samples == samples
        got = np.concatenate([one[model.graph.output[0].name].ravel() for one in seen])
        np.testing.assert_allclose(got, np.concatenate([run(model, one)[0].ravel() for one in ordered]), atol=1e-4)


def clips(first):
    return [{"x": np.full((6, 1, 32), first, F32)}, {"x": normal(1, 1, 32)}, {"x": normal(9, 1, 32)}]


@pytest.mark.parametrize("silent", [0, 3])
def test_a_silent_clip_does_not_make_time_the_batch(tmp_path, silent):
    model = chain(lstm, Net.dense)
    sounds = [normal(20, 1, 32, seed=index) * (index != silent) for index in range(4)]
    for index, sound in enumerate(sounds):
        np.save(tmp_path / f"{index}.npy", sound)
    result = quantize(model, tmp_path, **PLAIN)
    peak = max(np.abs(inner_values(model, sound, ["hidden"])["hidden"]).max() for sound in sounds)
    assert result.summary.calibration_samples == 4
    assert scales(result)["hidden"] == pytest.approx(peak / 127, rel=1e-5)


ALONG_TIME = {
    "a running sum": [running_sum],
    "a state that decays at once": [partial(lstm, memory=1e-7)],
    "a dilated convolution": [dilated],
    "an output that is always one class": [running_sum, one_class],
    "an output with no time axis": [lambda net, x: net.op("ReduceMax", x, axes=[0])],
    "a small signal on a large offset": [running_sum, lambda net, x: net.op("Add", x, 5e3)],
    "an output that noise does not reach": [running_sum, lambda net, x: net.op("Relu", net.op("Sub", x, 1e5))],
}


@pytest.mark.parametrize("first", [0, 0.5])
@pytest.mark.parametrize("kind", ALONG_TIME)
def test_clips_are_fed_whole(kind, first):
    assert_fed(chain(*ALONG_TIME[kind]), clips(first), 3)


@pytest.mark.parametrize("steps", [[], [one_class], [lambda net, x: net.op("Softmax", x)]])
def test_batches_are_cut_even_if_the_first_is_silent(steps):
    assert_fed(chain(*steps), clips(0), 16)


@pytest.mark.parametrize(("mixes", "samples"), [(True, 2), (False, 9)])
def test_tokens_that_are_all_padding(mixes, samples):
    net = Net()
    table = net.weight(10, 32) * (np.arange(10) > 0)[:, None]
    x = net.dense(net.op("Gather", table, net.input(["rows", 1], dtype=np.int64)))
    feeds = [{"x": np.zeros((4, 1), np.int64)}, {"x": np.arange(5, 10)[:, None]}]
    assert_fed(net.model(running_sum(net, x) if mixes else x), feeds, samples)


def test_a_gate_of_zero_does_not_hide_the_mixing():
    net = Net()
    x = net.dense(net.input(TIME))
    model = net.model(net.op("Add", x, net.op("Mul", running_sum(net, x), net.input([], "gate"))))
    assert_fed(model, [{"x": normal(4, 1, 32), "gate": np.array(gate, F32)} for gate in (0, 1)], 2)


def test_batches_with_a_mask_or_a_constant_output_are_cut():
    assert_fed(transformer(), [sentences(3), sentences(16, seed=2)], 19)
    net = Net()
    model = net.model(net.dense(net.input(["N", 32])), net.op("Identity", net.weight(3, 4)))
    assert_fed(model, [{"x": normal(3, 32)}, {"x": normal(2, 32)}], 5)


def decoder(x_shape, past_shape):
    net = Net()
    new = net.op("Unsqueeze", net.dense(net.input(x_shape)), [0])
    both = net.op("Concat", new, net.op("Neg", new), axis=0)
    present = net.op("Concat", net.input(past_shape, "past"), both, axis=2, out="present")
    return net.model(net.dense(net.op("ReduceMax", present, axes=[0, 2], keepdims=0)), present)


@pytest.mark.parametrize(
    ("x_shape", "past_shape", "batch"),
    [
        (["N", 1, 32], [2, "N", "P", 32], 3),
        (["N", 1, 32], [2, "N", "P", 32], 2),
        (["N", 1, 32], [2, "M", "P", 32], 3),
        (["N", 1, 32], [2, 3, "P", 32], 3),
        (["N", 1, 32], ["L", "N", "P", 32], 2),
        ([None, 1, 32], [None, None, None, 32], 2),
        (["?", 1, 32], ["?", "?", "?", 32], 3),
    ],
)
def test_steps_with_a_cache_are_fed_whole(tmp_path, x_shape, past_shape, batch):
    model = decoder(x_shape, past_shape)
    feeds = [{"x": normal(batch, 1, 32, seed=p), "past": normal(2, batch, p, 32)} for p in range(4)]
    assert_fed(model, feeds, 4)
    for index, feed in enumerate(feeds):
        np.savez(tmp_path / f"{index}.npz", **feed)
    assert onnxq.quantize(model, tmp_path).summary.calibration_samples == 4


def test_a_first_step_with_one_row_or_in_a_file_of_its_own():
    model = decoder(["N", 1, 32], [2, "N", "P", 32])
    feeds = [{"x": normal(rows, 1, 32), "past": normal(2, rows, p, 32)} for rows, p in ((1, 0), (3, 1), (2, 0))]
    assert_fed(model, feeds, 3)
    assert onnxq.compare(model, model, feeds[1]).samples == 1


@pytest.mark.parametrize(("x_shape", "axis", "samples"), [([1, 1, 32], 0, 3), (["N", 1, 32], 1, 9)])
def test_a_cache_that_starts_empty(x_shape, axis, samples):
    net, rows = Net(), 3 if axis else 1
    past = net.input(["N", "P", 32] if axis else ["P", 1, 32], "past")
    model = net.model(net.dense(net.op("Concat", past, net.input(x_shape), axis=axis)))
    feeds = [{"x": normal(rows, 1, 32), "past": normal(p, rows, 32).swapaxes(0, axis)} for p in (0, 1, 3)]
    assert_fed(model, feeds, samples)


@pytest.mark.parametrize(("model", "joinable"), [(chain(lstm), False), (chain(), True)])
def test_single_steps_are_joined_only_along_a_batch(model, joinable):
    loaded = load(model)
    layout = SampleLayout(partial(rows_are_samples, loaded, Runtime()), joins=True)
    columns, _ = input_values(RawFeed([np.zeros((1, 1, 32), F32)], "a step"), loaded.graph.inputs)
    division = layout.divide(columns, is_stack=False, first_sample=0)
    assert (bool(division.cuts), division.pieces) == (joinable, 1)


def test_half_precision_batches_are_cut():
    net = Net()
    x = net.op("Cast", net.dense(net.input(["N", 32])), to=onnx.TensorProto.FLOAT16)
    model = net.model(value(x, None, np.float16))
    assert onnxq.compare(model, model, [{"x": normal(5, 32)}]).samples == 5


def test_an_empty_file_holds_no_samples():
    assert onnxq.compare(mlp(), mlp(), [{"x": normal(0, 32)}, {"x": normal(5, 32)}]).samples == 5
