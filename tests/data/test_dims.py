"""`--dim`: the range that TensorRT builds for, and the size of a state."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnxq
from onnxq.checks import build
from onnxq.data.dims import parse_dims, with_ranges
from onnxq.runtime.tensorrt import Build
from tests.data.test_state import decoder
from tests.helpers import cli, quantize
from tests.nets import Net, normal, sentences, transformer, word_rows


@pytest.fixture
def built_for(monkeypatch):
    """The shapes of each build."""
    shapes = []
    monkeypatch.setattr(build, "require_builder", lambda: None)
    monkeypatch.setattr(build, "build", lambda path, profile, gpu: shapes.append(profile.shapes) or Build(None))
    return shapes


def test_the_range_reaches_the_trtexec_line_and_the_build(folder, built_for):
    onnx.save(transformer(), "m.onnx")
    np.savez("d.npz", **sentences(8))
    said = cli("quantize m.onnx --data d.npz --method max --min-verdict bad --dim T=4:256 --dim N=2")
    assert "--minShapes=x:2x4x32,mask:2x4 " in said
    assert "--maxShapes=x:2x256x32,mask:2x256" in said
    cli("check m.int8.onnx --build")
    cli("check m.int8.onnx --build --dim T=1:32")
    cli("check m.onnx --build --dim T=1:32")
    assert [shapes["mask"] for shapes in built_for] == [([2, 4], [2, 256]), ([2, 1], [2, 32]), ([1, 1], [1, 32])]


def test_it_needs_no_samples(folder):
    onnx.save(transformer(), "m.onnx")
    np.savez("d.npz", **sentences(8))
    cli("calibrate m.onnx --data d.npz -o m.stats")
    assert "--maxShapes=x:1x99x32" in cli("quantize m.onnx --stats m.stats --dim T=4:99")
    assert "--maxShapes=x:1x77x32" in cli("quantize m.onnx --method global --dim T=4:77")
    assert "--maxShapes=x:1x55x32" in cli("quantize m.int8.onnx -o again.onnx --dim T=4:55")


def test_a_decoders_mask_stays_as_long_as_its_cache_and_its_tokens(built_for):
    data = onnxq.Data([{"input_ids": np.array([row])} for row in word_rows(8)], dim={"old": (0, 1000), "new": (1, 24)})
    onnxq.check(quantize(decoder(), data, method="max").model, build=True)
    assert built_for[0]["past.0.key"] == ([1, 0, 32], [1, 1000, 32])
    assert built_for[0]["attention_mask"] == ([1, 1], [1, 1024])


def test_an_axis_that_is_named_as_a_sum_needs_no_range_of_its_own(built_for):
    net = Net()
    joined = net.op("Concat", net.input([1, "a", 32]), net.input([1, "b", 32], "more"), axis=1)
    model = net.model(net.dense(net.op("Add", joined, net.input([1, "a + b", 32], "both"))))
    onnxq.check(model, build=True, dim=["a=1:5", "b=0:7"])
    assert built_for[0]["both"] == ([1, 1, 32], [1, 12, 32])


def test_it_gives_a_state_its_size():
    net = Net()
    x, state = net.input([1, 4, 32]), net.input([1, "slots", 32], "state")
    mixed = net.op("MatMul", net.weight(4, 6), state)
    new_state = net.op("Tanh", net.op("MatMul", net.weight(6, 4), net.op("Add", mixed, x)), out="state_out")
    model = net.model(net.dense(new_state, out="y"), new_state)
    clips = [{"x": normal(6, 1, 4, 32, seed=seed)} for seed in range(4)]
    with pytest.raises(onnxq.Error, match="Give its sizes with --dim"):
        quantize(model, onnxq.Data(clips, state="state=state_out"), method="max")
    result = quantize(model, onnxq.Data(clips, state="state=state_out", dim="slots=6"), method="max")
    assert result.summary.comparison.sqnr_db > 30


def test_a_dimension_that_the_model_lacks_lists_those_that_it_has():
    with pytest.raises(onnxq.Error, match=r"got 'seq', .* It has 'N', 'T'"):
        quantize(transformer(), onnxq.Data(sentences(8), dim="seq=1:8"))
    with pytest.raises(onnxq.Error, match=r"got 'seq', .* It has 'N', 'T'"):
        onnxq.check(transformer(), build=True, dim="seq=8")


def test_an_idle_dim_is_not_silent(folder):
    assert "--dim does nothing" in cli("quantize m.onnx --data d.npy --method max --target onnxruntime --dim N=1:8")
    assert "--dim does nothing" in cli("compare m.onnx m.int8.onnx --data d.npy --dim N=1:8")
    assert "Add --build" in cli("check m.int8.onnx --dim N=1:8", status=2)
    assert "both --shape and --dim" in cli("check m.onnx --build --dim N=1:8 --shape x:1x3x8x8", status=2)


@pytest.mark.parametrize("dim", ["T", "T=", "=4", "T=8:4", "T=0", "T=-1:4", "T=1:2:3", "T=1.5", ["T=1", "T=2"], 7])
def test_a_bad_range_is_refused(dim):
    with pytest.raises(onnxq.Error, match="dim: got"):
        onnxq.Data([], dim=dim)


@given(st.integers(0, 99), st.integers(1, 99))
def test_every_spelling_gives_the_same_range(least, more):
    most = least + more
    spellings = [f"a=b={least}:{most}", [f" a=b = {least} : {most} "], {"a=b": (least, most)}, {"a=b": [least, most]}]
    assert all(parse_dims(one) == {"a=b": (least, most)} for one in spellings)
    shapes = {"x": ([1, 2], [1, 9]), "unnamed": ([2, 5], [9, 5])}
    assert with_ranges(shapes, {("x", 1): (least, most)})["unnamed"] == ([least, 5], [most, 5])
