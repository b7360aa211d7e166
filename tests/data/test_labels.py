"""Labels in every form that people save them in."""

import numpy as np
import pytest

import onnxq
from onnxq.data.labels import class_indices, read_labels
from tests.helpers import run
from tests.nets import Net, mlp, normal

DATA = normal(20, 32)
LABELS = (run(mlp(), DATA)[0].argmax(1) + (np.arange(20) >= 15)) % 32  # a quarter are wrong
ONE_HOT = np.eye(32)[LABELS]


def accuracy(data, labels, model=None):
    return onnxq.compare(model or mlp(), model or mlp(), data, labels=labels).accuracy.fp32


@pytest.mark.parametrize("options", [{}, {"header": "class\nof each", "footer": "end"}, {"fmt": "%.1f"}])
def test_labels_from_savetxt(tmp_path, options):
    np.savetxt(tmp_path / "l.txt", LABELS, **options)
    assert accuracy(DATA, tmp_path / "l.txt") == 75


@pytest.mark.parametrize("named", [True, False])
def test_labels_in_the_file_of_the_data(tmp_path, named):
    np.savez(tmp_path / "d.npz", **{"x" if named else "arr_0": DATA}, labels=LABELS)
    assert accuracy(tmp_path / "d.npz", tmp_path / "d.npz") == 75
    assert accuracy(tmp_path, tmp_path / "d.npz") == 75


def test_an_npz_of_labels_alone_is_no_sample(tmp_path):
    np.save(tmp_path / "d.npy", DATA)
    np.savez(tmp_path / "l.npz", LABELS)
    assert accuracy(tmp_path, tmp_path / "l.npz") == 75
    assert accuracy(DATA, {"x": DATA, "labels": LABELS}) == 75


def test_labels_are_not_taken_for_a_misspelt_input():
    with pytest.raises(onnxq.Error, match=r"input 'x' is missing: got 'labels', expected 'x'\. Add it"):
        accuracy({"labels": LABELS}, LABELS)
    with pytest.raises(onnxq.Error, match="Rename 'image'"):
        accuracy({"labels": LABELS, "image": DATA}, LABELS)


@pytest.mark.parametrize("form", ["array", "npy", " ", ","])
def test_one_hot_rows_become_indices(tmp_path, form):
    np.save(tmp_path / "l.npy", ONE_HOT.astype(bool))
    np.savetxt(tmp_path / "l.txt", ONE_HOT, delimiter=form)
    labels = read_labels({"array": ONE_HOT, "npy": tmp_path / "l.npy"}.get(form, tmp_path / "l.txt"))
    scores = run(mlp(), DATA[:2])[0]
    for output in (scores, scores[..., None, None], scores.argmax(1)):
        np.testing.assert_array_equal(class_indices(labels, [output], 2), LABELS)


def test_a_0_or_1_for_each_token_is_not_one_hot():
    net, labels = Net(), ONE_HOT.astype(int)
    model = net.model(net.op("MatMul", net.op("Unsqueeze", net.input(["N", 32]), [2]), np.array([[-1.0, 1.0]])))
    assert accuracy(DATA, labels, model) == pytest.approx(100 * ((DATA > 0) == labels).mean())
    scores = run(model, DATA[:2])[0]
    for outputs in ([scores], [scores.argmax(-1)], [DATA[:2], scores]):
        np.testing.assert_array_equal(class_indices(labels, outputs, 2), labels)
    several = np.maximum(labels, labels[::-1])
    np.testing.assert_array_equal(class_indices(several, [DATA[:2]], 2), several)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# class\n1\n2.5\n", "line 3: got '2.5', expected a class index"),
        ("1\nnan\n", "line 2: got 'nan'"),
        ("0 1\n0 0 1\n", "line 2: got 3 numbers, expected 2"),
    ],
)
def test_bad_text_is_refused_by_line(tmp_path, text, message):
    (tmp_path / "l.txt").write_text(text)
    with pytest.raises(onnxq.Error, match=message):
        accuracy(DATA, tmp_path / "l.txt")


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([[0, 1], [0.25, 0.75]], "sample 1: got 0.25, expected a class index or a one-hot row"),
        ([[0, 1], [1]], "got list .* expected an array"),
        ({"x": DATA, "y": LABELS}, "got the arrays 'x', 'y', expected one called 'labels'"),
    ],
)
def test_bad_arrays_are_refused(labels, message):
    with pytest.raises(onnxq.Error, match=message):
        accuracy(DATA, labels)
