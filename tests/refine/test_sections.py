"""Fitting a model a section at a time, and in sequence."""

import tempfile

import numpy as np
import pytest

import onnxq
from onnxq.graph import spill
from onnxq.passes import emit
from onnxq.refine import refinement
from onnxq.refine.measuring import cuts
from onnxq.refine.rewrites import applying
from onnxq.refine.steps import STEPS
from onnxq.refine.techniques import sequential_fit
from onnxq.runtime.crossing import CrossingTensors
from tests.helpers import error_db, float_layers, quantize, rows, scales
from tests.nets import F32, Net, cnn, normal, sentences, transformer


def residual_stack(blocks=6, width=64):
    net = Net()
    x = net.input(["N", 8, width])
    for index in range(blocks):
        hidden = net.op("Tanh", net.dense(x, width, width, name=f"up{index}"))
        x = net.op("Add", x, net.dense(hidden, width, width, name=f"down{index}"))
    return net.model(x)


def tokens(count, seed=1):
    return (normal(count, 8, 64, seed=seed) * np.geomspace(1, 0.2, 64)).astype(F32)


@pytest.fixture
def section_counts(monkeypatch):
    """A list that grows by one for each section that is read."""
    counts, real = [], CrossingTensors.batches
    monkeypatch.setattr(CrossingTensors, "batches", lambda *arguments: counts.append(1) or real(*arguments))
    return counts


CASES = {
    "convolutions": (cnn, lambda seed: normal(48, 3, 8, 8, seed=seed), {}),
    "integer kernels": (cnn, lambda seed: normal(48, 3, 8, 8, seed=seed), {"target": "onnxruntime"}),
    "per-token scales and padding": (transformer, lambda seed: sentences(48, seed), {"output_mask": "mask"}),
    "weights only": (residual_stack, lambda seed: tokens(48, seed), {"format": "int4", "refine": "fast"}),
    "joined batches": (residual_stack, lambda seed: onnxq.Data(tokens(48, seed), batch_size=4), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_sections_give_what_the_whole_model_gives(monkeypatch, section_counts, case):
    build, draw, options = CASES[case]
    whole = quantize(build(), draw(1), max_float=0, **options)
    assert not section_counts
    monkeypatch.setattr(cuts, "SECTION_BYTES", 1)
    in_sections = quantize(build(), draw(1), max_float=0, **options)
    assert len(section_counts) > 1
    assert rows(in_sections).keys() == rows(whole).keys()
    assert scales(in_sections) == pytest.approx(scales(whole), rel=0.07)
    unseen = getattr(draw(2), "source", None) if case == "joined batches" else draw(2)
    assert error_db(build(), in_sections, unseen) == pytest.approx(error_db(build(), whole, unseen), abs=0.7)


def test_the_sequential_fit_takes_back_earlier_layers_errors(monkeypatch):
    model, unseen = residual_stack(), tokens(64, seed=2)
    in_sequence = quantize(model, tokens(256), format="int4", max_float=0)
    monkeypatch.setattr(refinement, "STEPS", [step for step in STEPS if step is not sequential_fit.STEP])
    each_alone = quantize(model, tokens(256), format="int4", max_float=0)
    assert error_db(model, in_sequence, unseen) > error_db(model, each_alone, unseen) + 1.5
    assert scales(in_sequence, "weight") == scales(each_alone, "weight")


def test_layers_that_go_back_to_float_leave_no_compensation_behind(monkeypatch):
    model = residual_stack()
    earlier = [f"{kind}{index}" for kind in ("up", "down") for index in range(5)]
    overrides = [{"nodes": name, "quantize": False, "after_calibration": True} for name in earlier]
    reverted = quantize(model, tokens(256), format="int4", max_float=0, overrides=overrides)
    assert float_layers(reverted).keys() == set(earlier)
    monkeypatch.setattr(refinement, "STEPS", [step for step in STEPS if step is not sequential_fit.STEP])
    assert reverted.model == quantize(model, tokens(256), format="int4", max_float=0, overrides=overrides).model


def test_a_table_with_data_repeats_the_sequential_fit():
    model, unseen = residual_stack(), tokens(64, seed=2)
    first = quantize(model, tokens(256), format="int4")
    again = quantize(model, tokens(256), scales=first.table)
    assert error_db(model, again, unseen) == pytest.approx(error_db(model, first, unseen), abs=0.3)


def test_spilled_weights_give_the_same_file_and_leave_none_behind(monkeypatch, tmp_path):
    model, data = residual_stack(2, 128), normal(32, 8, 128)
    in_memory = quantize(model, data)
    mapped = []
    monkeypatch.setattr(spill, "LEAST_SPILLED_BYTES", 1)
    monkeypatch.setattr(spill, "note_mapped", mapped.append)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert quantize(model, data).model == in_memory.model
    assert mapped
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("layer_format", ["int8", "int4", "fp8"])
def test_a_huge_model_spills_its_levels_and_gives_the_same_file(monkeypatch, layer_format):
    model, data = residual_stack(2, 256), normal(32, 8, 256)
    usual = quantize(model, data, format=layer_format)
    spilled = []
    monkeypatch.setattr(spill, "LEAST_SPILLED_BYTES", 1)
    monkeypatch.setattr(emit, "is_huge_model", lambda _: True)
    monkeypatch.setattr(emit, "spilled", lambda arrays: spilled.extend(found := spill.spilled(arrays)) or found)
    assert quantize(model, data, format=layer_format).model == usual.model
    assert spilled
    assert not any(levels.flags.writeable for levels in spilled)


def test_a_huge_model_spills_as_it_is_rewritten_and_gives_the_same_file(monkeypatch):
    model, data = residual_stack(4, 128), normal(32, 8, 128) * np.geomspace(0.03, 30, 128, dtype=F32)
    mapped = []
    monkeypatch.setattr(spill, "LEAST_SPILLED_BYTES", 1)
    monkeypatch.setattr(spill, "note_mapped", mapped.append)
    usual = quantize(model, data)
    usual_spills = len(mapped)
    monkeypatch.setattr(applying, "is_huge_model", lambda _: True)
    assert quantize(model, data).model == usual.model
    assert len(mapped) > 2 * usual_spills


@pytest.mark.parametrize("good_files", [0, 3, 8, 14])
def test_a_full_disk_gives_one_message_at_any_stage(monkeypatch, good_files):
    real, opened = tempfile.TemporaryFile, []

    def soon_full():
        opened.append(1)
        return real() if len(opened) <= good_files else open("/dev/full", "wb")  # noqa: PTH123

    monkeypatch.setattr(tempfile, "TemporaryFile", soon_full)
    with pytest.raises(onnxq.Error, match=r"No space left on device\. Set TMPDIR"):
        quantize(residual_stack(), tokens(32), format="int4")
