"""Very long graphs run in sections. Here the limits are lowered, so that small ones do."""

from unittest.mock import patch

import numpy as np
import pytest

from onnxq.graph.load import load
from onnxq.runtime import ort_session as session
from onnxq.runtime.ort_backends import PlainBackend, Runtime
from tests.helpers import PLAIN, error_db, quantize, run, scales
from tests.nets import Net, cnn, normal, sentences, transformer


def branching():
    """A branch reads a tensor from far before it, and a sequence lives across several nodes."""
    net = Net()
    early = net.dense(net.input(["N", 32]), out="early")
    listed = net.op("SequenceConstruct", early)
    late = net.dense(net.op("Relu", net.dense(net.op("Relu", early))))
    late = net.op("Add", late, net.op("SequenceAt", listed, 0))
    bodies = {name: net.body() for name in ("then_branch", "else_branch")}
    graphs = {name: body.graph(body.dense(body.op("Add", early, late))) for name, body in bodies.items()}
    is_positive = net.op("Greater", net.op("ReduceSum", net.op("Abs", late), keepdims=0), 0.0)
    return net.model(net.op("If", is_positive, **graphs), early)


CASES = {
    "cnn": (cnn(), {"x": normal(24, 3, 8, 8)}),
    "transformer": (transformer(), sentences(24)),
    "branching": (branching(), {"x": normal(24, 32)}),
}


@pytest.mark.parametrize("nodes", [1, 3])
@pytest.mark.parametrize("case", CASES)
def test_sections_give_what_the_whole_gives(case, nodes, monkeypatch):
    model, feed = CASES[case]
    whole = scales(quantize(model, feed, **PLAIN))
    monkeypatch.setattr(session, "MOST_WHOLE_NODES", 0)
    monkeypatch.setattr(session, "SECTION_NODES", nodes)
    with patch.object(session.ort, "InferenceSession", wraps=session.ort.InferenceSession) as started:
        Runtime().open(load(model))
    assert started.call_count > 2
    for got, want in zip(Runtime().open(load(model)).run(feed).values(), run(model, feed), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4)
    assert scales(quantize(model, feed, **PLAIN)) == pytest.approx(whole, rel=1e-3)
    assert error_db(model, quantize(model, feed), feed) > 28


def test_a_timed_model_is_never_cut(monkeypatch):
    monkeypatch.setattr(session, "MOST_WHOLE_NODES", 0)
    monkeypatch.setattr(session, "SECTION_NODES", 1)
    with patch.object(session.ort, "InferenceSession", wraps=session.ort.InferenceSession) as started:
        PlainBackend(Runtime()).open(load(cnn()))
        assert started.call_count > 2
        started.reset_mock()
        PlainBackend(Runtime(), never_cut=True).open(load(cnn()))
        assert started.call_count == 1
