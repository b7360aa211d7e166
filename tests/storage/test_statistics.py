"""Statistics files, shards and clusters give exactly the scales of one run."""

import logging
import os
from itertools import permutations
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxq
from tests.helpers import PLAIN, cli, error_db, quantize, scales
from tests.nets import Net, cnn, feed_forward, normal, sentences, spiky_tokens

IMAGES = normal(32, 3, 8, 8)
FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize(
    "options",
    [{"method": method} for method in ("kl", "percentile", "mse", "max")] + [PLAIN | {"target": "onnxruntime"}],
    ids=str,
)
def test_saved_statistics_give_the_model_that_data_gives(tmp_path, options):
    onnxq.calibrate(cnn(), IMAGES).save(tmp_path / "s")
    assert (
        quantize(cnn(), stats=tmp_path / "s", **options).model.graph == quantize(cnn(), IMAGES, **options).model.graph
    )
    with np.load(tmp_path / "s", allow_pickle=False) as arrays:
        assert {arrays[name].dtype.kind for name in arrays} <= set("iu")


def test_shards_merge_in_any_order():
    shards = [onnxq.calibrate(cnn(), IMAGES, shard=(index, 3)) for index in (1, 2, 3)]
    assert [shard.samples for shard in shards] == [11, 11, 10]
    wanted = scales(quantize(cnn(), IMAGES, method="kl"))
    for order in permutations(shards):
        assert scales(quantize(cnn(), stats=onnxq.merge([onnxq.merge(order[:2]), order[2]]), method="kl")) == wanted


def test_wrong_statistics_are_refused(folder):
    onnx.save(cnn(seed=1), "other.onnx")
    for model, shard, name in (("m", "1/2", "a"), ("m", "2/2", "b"), ("m", "1/4", "c"), ("other", "2/2", "o")):
        cli(f"calibrate {model}.onnx --data d.npy --shard {shard} -o {name}")
    cli("merge a b -o ab")
    assert "another model" in cli("merge a o -o bad", status=2)
    assert "another model" in cli("quantize m.onnx --stats o", status=2)
    for twice in ("a a", "ab b", "a c"):
        assert "Give each once" in cli("merge", twice, "-o bad", status=2)
    assert "needs samples" in cli("quantize m.onnx --stats ab --refine fast", status=2)
    assert "expected one from `onnxq calibrate`" in cli("quantize m.onnx --stats d.npy", status=2)
    assert not Path("bad").exists()
    assert "lack the shards 2/2" in cli("quantize m.onnx --stats a")


def test_a_local_cluster(folder):
    pytest.importorskip("distributed")
    cli("quantize m.onnx --data d.npy --method kl -o here.onnx")
    cli("quantize m.onnx --data d.npy --method kl -o there.onnx --scheduler local")
    assert Path("here.onnx").read_bytes() == Path("there.onnx").read_bytes()


@pytest.fixture(scope="module")
def scheduler():
    distributed = pytest.importorskip("distributed")
    settings = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.CRITICAL}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **settings) as cluster:
        yield cluster.scheduler_address


def test_refinement_and_sensitivity_on_a_cluster(folder, scheduler):
    here, there = (quantize("m.onnx", "d.npy", scheduler=address) for address in (None, scheduler))
    assert scales(there) == pytest.approx(scales(here), rel=1e-3)
    assert error_db(cnn(), there, IMAGES) == pytest.approx(error_db(cnn(), here, IMAGES), abs=1.5)
    recipe = onnxq.Recipe(**PLAIN)
    here, there = (onnxq.sensitivity("m.onnx", "d.npy", recipe, scheduler=address) for address in (None, scheduler))
    assert there.layers == here.layers
    with pytest.raises(onnxq.Error, match="expected a path"):
        quantize("m.onnx", IMAGES, scheduler=scheduler)


def test_per_token_scales_and_rotations_on_a_cluster(folder, scheduler):
    onnx.save(feed_forward(), "f.onnx")
    np.save("f.npy", spiky_tokens(64))
    here, there = (quantize("f.onnx", "f.npy", refine="best", scheduler=address) for address in (None, scheduler))
    kinds = [[(one["kind"], one["consumers"]) for one in result.table["rewrites"]] for result in (here, there)]
    assert kinds[0] == kinds[1]
    assert {"rotation", "per-token"} <= {kind for kind, _ in kinds[1]}
    unseen = spiky_tokens(64, seed=2)
    assert error_db(feed_forward(), there, unseen) == pytest.approx(error_db(feed_forward(), here, unseen), abs=1)


DYING = """
import os, pathlib, signal
import numpy as np

def load_data():
    folder = pathlib.Path(__file__).parent
    for index, image in enumerate(np.load(folder / "d.npy")):
        if index == 16 and (folder / f"doomed{os.getpid()}").exists():
            (folder / f"doomed{os.getpid()}").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        yield {"x": image[None]}
"""


def test_every_worker_killed_halfway_with_its_copy_of_the_model(folder, scheduler):
    from distributed import Client

    Path("dying.py").write_text(DYING)
    with Client(scheduler, set_as_default=False) as client:
        for process in client.run(os.getpid).values():
            Path(f"doomed{process}").touch()
    stats = onnxq.calibrate("m.onnx", "dying.py", scheduler=scheduler)
    assert not list(folder.glob("doomed*"))
    assert stats.samples == 32
    assert scales(quantize("m.onnx", stats=stats, method="kl")) == scales(quantize("m.onnx", "d.npy", method="kl"))


def test_a_worker_with_no_memory_left_gives_status_3(folder, scheduler):
    Path("greedy.py").write_text(
        DYING.replace(
            '(folder / f"doomed{os.getpid()}").exists()', f"os.getpid() != {os.getpid()} and np.ones(1 << 58)"
        )
    )
    assert "memory ran out" in cli("calibrate m.onnx --data greedy.py -o m.stats --scheduler", scheduler, status=3)
    assert not Path("m.stats").exists()


def varied(alpha=1.0, slope=0.1, inner=0.1, opset=17, shape=(32, 1), number="1", swapped=False):
    """One wiring and the same bytes in every numeric constant. Each argument changes what it computes."""
    net = Net(opset)
    x = net.op("Gemm", net.input(["N", 32]), net.weight(32, 32), alpha=alpha, name="gemm")
    x = net.op("Bend", x, domain="local", name="bend")
    bodies = [net.body(), net.body()]
    graphs = [bodies[0].graph(bodies[0].op("LeakyRelu", x, alpha=slope)), bodies[1].graph(bodies[1].op("Neg", x))]
    x = net.op("If", True, then_branch=graphs[swapped], else_branch=graphs[not swapped])
    x = net.op("Mul", x, net.op("ReduceMax", net.op("ReduceSum", np.ones(shape), [0])))
    x = net.op("Mul", x, net.op("Cast", net.const(np.array([number], object)), to=onnx.TensorProto.FLOAT))
    body = [onnx.helper.make_node("Elu", ["a"], ["b"], alpha=inner)]
    function = onnx.helper.make_function("local", "Bend", ["a"], ["b"], body, [onnx.helper.make_opsetid("", opset)])
    return net.model(net.dense(x, name="last"), domains=["local"], functions=[function])


@pytest.fixture(scope="module")
def varied_stats(tmp_path_factory):
    path = tmp_path_factory.mktemp("stats") / "s"
    onnxq.calibrate(varied(), normal(8, 32), shard=(1, 2)).save(path)
    return path


@pytest.mark.parametrize(
    "change",
    [
        *({"alpha": 10.0}, {"slope": 9.0}, {"inner": 3.0}, {"swapped": True}),
        *({"shape": (1, 32)}, {"number": "2"}, {"opset": 18}),
    ],
    ids=str,
)
def test_statistics_of_a_model_that_computes_other_values(varied_stats, change):
    other = varied(**change)
    assert "opset" in change or error_db(varied(), other, normal(8, 32)) < 20
    with pytest.raises(onnxq.Error, match="another model"):
        quantize(other, stats=varied_stats, **PLAIN)
    with pytest.raises(onnxq.Error, match="another model"):
        onnxq.merge([varied_stats, onnxq.calibrate(other, normal(8, 32), shard=(2, 2))])


def test_statistics_fit_whatever_changes_no_value(varied_stats, tmp_path):
    model = varied()
    model.doc_string = model.graph.node[0].doc_string = model.functions[0].doc_string = "notes"
    model.graph.node[0].name = model.functions[0].node[0].name = "renamed"
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=1024)
    wanted = scales(quantize(varied(), normal(8, 32)[::2], **PLAIN))
    assert scales(quantize(tmp_path / "m.onnx", stats=varied_stats, **PLAIN)) == wanted


def test_saved_hashes_keep_fitting():
    """The statistics hold both hashes of a saved `varied()`, and are never written again."""
    wanted = scales(quantize(FIXTURES / "varied.onnx", normal(8, 32), **PLAIN))
    found = scales(quantize(FIXTURES / "varied.onnx", stats=FIXTURES / "varied.stats", **PLAIN))
    assert found == pytest.approx(wanted, rel=1e-4)


def test_statistics_with_no_structure_hash_merge_with_those_that_have_one(tmp_path):
    model = onnx.load(FIXTURES / "model.onnx")
    onnxq.merge([FIXTURES / "v1.stats", onnxq.calibrate(model, sentences(4, 9))]).save(tmp_path / "s")
    assert quantize(model, stats=tmp_path / "s", **PLAIN).summary.calibration_samples == 36
    norm = next(node for node in model.graph.node if node.op_type == "LayerNormalization")
    norm.attribute.append(onnx.helper.make_attribute("epsilon", 9.0))
    with pytest.raises(onnxq.Error, match="another model"):
        quantize(model, stats=tmp_path / "s", **PLAIN)
