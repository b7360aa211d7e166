"""What a source declares, what is guessed for arrays, and adding a source."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import onnxq
from onnxq.data import sources
from onnxq.data.base import Source
from onnxq.data.batch import Batch, RawFeed
from onnxq.data.guessing import possible_images, possible_masks
from onnxq.graph.load import load
from onnxq.runtime.opening import open_samples
from onnxq.runtime.ort_backends import Runtime
from onnxq.runtime.padding import mask_of_ignored_padding
from tests.data.test_text import encoder, texts
from tests.nets import F32, Net, lines, normal, write_tokenizer

IDS = np.array([[5, 6, 7, 0, 0]])
MASK = np.array([[1, 1, 1, 0, 0]])
TYPES = np.array([[0, 1, 1, 0, 0]])


def opened(data, model):
    return open_samples(data, load(model), Runtime(), repeated=False)


def relu(shape):
    net = Net()
    return net.model(net.op("Relu", net.input(shape)))


@pytest.mark.parametrize("mask", ["attention_mask", "b"])
def test_text_declares_its_mask_also_in_another_process(folder, mask):
    write_tokenizer("tokenizer.json")
    samples = opened(texts(lines(4)), encoder(("a", mask, "c", "d")))
    assert (samples.kind, samples.mask) == ("text", mask)
    reopened = samples.opener(samples.data)()
    assert (reopened.kind, reopened.mask) == ("text", mask)


def test_arrays_declare_no_mask():
    feed = {"input_ids": IDS, "attention_mask": MASK, "token_type_ids": TYPES, "position_ids": IDS}
    samples = opened(feed, encoder())
    assert (samples.kind, samples.mask) == ("arrays", None)


def test_images_are_found_in_files_and_in_arrays(folder):
    Path("photos").mkdir()
    Image.new("RGB", (8, 8), "red").save("photos/1.png")
    model = relu(["N", 3, 8, 8])
    for data, kind in (("photos", "images"), (normal(2, 3, 8, 8), "arrays")):
        samples = opened(data, model)
        samples = pickle.loads(pickle.dumps(samples.opener(samples.data)))()
        (batch,) = samples.peek(1)
        assert (samples.kind, samples.image_inputs(batch)) == (kind, ["x"])


def test_what_looks_like_images():
    shapes = {"first": (1, 3, 8, 8), "last": (1, 8, 8, 3), "features": (1, 16, 8, 8), "tokens": (1, 3, 8)}
    feed = {name: np.zeros(shape, F32) for name, shape in shapes.items()}
    feed["indices"] = np.zeros((1, 3, 8, 8), np.int64)
    assert possible_images(feed) == ["first", "last"]


def test_what_looks_like_a_mask():
    first = {"ids": MASK, "mask": MASK, "types": TYPES, "flag": np.array([1])}
    assert possible_masks([first, first | {"ids": IDS}]) == ["mask", "types"]


@pytest.mark.parametrize(("is_applied", "found"), [(True, "mask"), (False, None)])
def test_padding_is_ignored_only_if_it_reaches_no_output(is_applied, found):
    net = Net()
    ids, types, mask = (net.input(["N", "T"], name, np.int64) for name in ("ids", "types", "mask"))
    combine = "Mul" if is_applied else "Add"
    model = net.model(net.op("Cast", net.op(combine, net.op("Add", ids, types), mask), to=1))
    batch = Batch({"ids": IDS, "types": TYPES, "mask": MASK}, count=1, first=0, origin="a text")
    assert mask_of_ignored_padding(load(model), [batch], Runtime()) == found


def test_a_source_is_one_function_and_one_entry(folder, monkeypatch):
    def open_raw(request):
        paths = request.folder_files_with([".raw"])
        if not paths:
            return None
        feeds = [RawFeed([np.fromfile(path, F32)], str(path)) for path in paths]
        return Source(lambda: iter(feeds), repeats=True, files=paths)

    monkeypatch.setattr(sources, "SOURCES", (*sources.SOURCES, sources.SourceType(open_raw, "raw floats")))
    model = relu(["N", 4])
    Path("clips").mkdir()
    Path("clips/notes.md").touch()
    with pytest.raises(onnxq.Error, match=r"no samples.*raw floats"):
        opened("clips", model)

    rows = normal(2, 4)
    rows[0].tofile("clips/2.raw")
    rows[1].tofile("clips/10.raw")
    samples = opened("clips", model)
    np.testing.assert_array_equal(np.concatenate([batch.feed["x"] for batch in samples]), rows)
    assert samples.notes == ["Read 2 file(s) in clips, and skipped 1 .md"]
