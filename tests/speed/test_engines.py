"""`--runtime tensorrt`. Engines are really built. A GPU's part is played by onnxruntime, and by a model of CUDA."""

import ctypes
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import onnxq
from benchmarks import gpu as gpu_table
from benchmarks.lab import Lab
from onnxq.runtime import gpu, polygraphy_backend
from onnxq.runtime.polygraphy_backend import Polygraphy, PolygraphyBackend
from onnxq.storage.build_profile import BuildProfile
from tests.helpers import cli, float_layers, quantize, run, session, spread_db
from tests.nets import Net, mlp, normal, sentences, transformer

pytest.importorskip("tensorrt_rtx")
trt = pytest.importorskip("polygraphy.backend.trt")

LAUNCH_SECONDS = 1e-4


class Cuda:
    """A stream whose work takes time on a clock of its own. Launching takes time too, except as a graph."""

    def __init__(self, can_capture=True):
        self.now, self.captured, self.is_capturing, self.can_capture, self.alive = 0.0, 0.0, False, can_capture, 0

    def enqueue(self, seconds):
        if self.is_capturing:
            self.captured += seconds
            return self.can_capture
        self.now += seconds + LAUNCH_SECONDS
        return True

    def __getattr__(self, name):
        def call(*_):
            self.alive += ("Instantiate" in name) - ("ExecDestroy" in name)
            if name == "cudaStreamBeginCapture":
                self.is_capturing, self.captured = True, 0.0
            elif name == "cudaStreamEndCapture":
                self.is_capturing = False
                return 0 if self.can_capture else 901
            elif name == "cudaGraphLaunch":
                self.now += self.captured
            return 0

        return call


@pytest.fixture
def cuda(monkeypatch):
    cuda = Cuda()
    monkeypatch.setenv("POLYGRAPHY_USE_TENSORRT_RTX", "1")
    monkeypatch.setenv("LD_LIBRARY_PATH", "")
    monkeypatch.setattr(gpu, "_cuda", lambda: cuda)
    monkeypatch.setattr(gpu, "perf_counter", lambda: cuda.now)
    return cuda


@pytest.fixture
def engines(monkeypatch, cuda):
    """An "engine" is the ONNX file. A float layer takes 2 ms, and a quantized one 1 ms, or 9 if its name says so."""
    state = SimpleNamespace(profiles=[], error=0.0, really_builds=False)
    real_build = PolygraphyBackend.build

    def build(backend, path):
        state.profiles.append(backend.profile.shapes)
        assert not state.really_builds or len(real_build(backend, path)) > 1000
        return path.read_bytes()

    class Runner:
        is_active = False

        def __init__(self, model):
            self.session, self.buffers, self.stream = session(model), {}, SimpleNamespace(ptr=1)
            dequantized = {node.output[0] for node in model.graph.node if node.op_type == "DequantizeLinear"}
            layers = [node for node in model.graph.node if node.op_type in ("Conv", "Gemm", "MatMul")]
            costs = [(9 if "slow" in node.name else 1) if node.input[1] in dequantized else 2 for node in layers]
            self.context = SimpleNamespace(execute_async_v3=lambda stream: cuda.enqueue(sum(costs) / 1000))
            self.activate = lambda: None

        def infer(self, feed, check_inputs):
            for output, values in zip(self.session.get_outputs(), self.session.run(None, feed), strict=True):
                buffer = self.buffers.setdefault((output.name, values.shape), np.empty_like(values))
                buffer[...] = values * (1 + state.error)
            return {output.name: buffer for output in self.session.get_outputs()}

    monkeypatch.setattr(PolygraphyBackend, "build", build)
    monkeypatch.setattr(trt, "engine_from_bytes", onnx.load_from_string)
    monkeypatch.setattr(trt, "TrtRunner", Runner)
    monkeypatch.setattr(polygraphy_backend, "_specializing_context", lambda engine: engine)
    return state


@pytest.mark.parametrize("command", ["compare m.onnx no.onnx", "bench m.onnx no.onnx", "quantize no.onnx --tune"])
def test_a_missing_gpu_is_one_error_before_any_file_is_read(folder, monkeypatch, command):
    monkeypatch.setenv("POLYGRAPHY_USE_TENSORRT_RTX", "1")
    monkeypatch.setenv("LD_LIBRARY_PATH", "")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    said = cli(command, "--data d.npy --runtime tensorrt", status=2)
    assert said.startswith("Error: --runtime tensorrt needs an NVIDIA GPU and its driver, and CUDA says: ")
    assert len(said.splitlines()) == 1


@pytest.mark.parametrize(("lacking", "named"), [("polygraphy", "extra `engine`"), ("tensorrt_rtx", "extra `tensorrt`")])
def test_a_missing_package_is_named(monkeypatch, cuda, lacking, named):
    monkeypatch.setattr(polygraphy_backend, "find_spec", lambda name: None if name == lacking else name)
    with pytest.raises(onnxq.Error, match=named):
        onnxq.bench("no.onnx", "no.onnx", [], runtime="tensorrt")


def test_a_failed_build_gives_tensorrts_own_reason(tmp_path, cuda):
    net = Net()
    onnx.save(net.model(net.op("Det", net.input([2, 4, 4]))), tmp_path / "m.onnx")
    backend = PolygraphyBackend(Polygraphy.found(), "quantized", ["--stronglyTyped"], BuildProfile({}, {}, []))
    with pytest.raises(onnxq.Error, match=r"TensorRT-RTX 1\.\d+ failed to build the quantized engine: .*Det"):
        backend.build(tmp_path / "m.onnx")


def test_bench_builds_both_engines_and_leaves_out_the_launches(folder, engines, cuda):
    engines.really_builds = True
    cli("quantize m.onnx --data d.npy --method max")
    cli("bench m.onnx m.int8.onnx --data d.npy --batch-size 4 --dim N=1:16 --runtime tensorrt --json b.json")
    result = json.loads(Path("b.json").read_text())
    assert (result["runtime"], result["baseline"], result["warnings"]) == ("tensorrt", "fp16", [])
    assert (result["baseline_ms"], result["quantized_ms"]) == pytest.approx((8, 4))
    assert engines.profiles == [{"x": ([1, 3, 8, 8], [16, 3, 8, 8])}] * 2
    (output,) = result["outputs"]
    assert output["sqnr_db"] == pytest.approx(output["simulated_sqnr_db"], abs=1)
    assert cuda.alive == 0


def test_an_engine_that_is_no_graph_is_timed_with_its_launches(engines, cuda):
    cuda.can_capture = False
    data = normal(8, 32)
    result = onnxq.bench(mlp(), quantize(mlp(), data, method="max").model, data, runtime="tensorrt")
    assert result.quantized_ms == pytest.approx(3 + 1000 * LAUNCH_SECONDS)
    assert "includes launching its kernels" in result.warnings[0]


def test_compare_judges_the_engine_and_not_the_simulation(engines):
    model, data = transformer(), [sentences(1, seed, tokens=4 + seed) for seed in range(12)]
    quantized = quantize(model, data).model
    engines.really_builds = True
    faithful = onnxq.compare(model, quantized, data, runtime="tensorrt", task="raw")
    assert faithful.sqnr_db == pytest.approx(onnxq.compare(model, quantized, data, task="raw").sqnr_db, abs=1)
    assert engines.profiles[0]["mask"] == ([1, 4], [1, 15])
    assert "as an engine of TensorRT-RTX" in str(faithful)

    engines.error, engines.really_builds = 0.5, False
    quantized, data = quantize(mlp(), normal(32, 32)).model, normal(32, 32, seed=2)
    broken = onnxq.compare(mlp(), quantized, data, runtime="tensorrt", task="raw")
    assert broken.sqnr_db == pytest.approx(spread_db(run(mlp(), data)[0], 1.5 * run(quantized, data)[0]), abs=0.1)
    assert broken.verdict == "bad"


def test_compare_writes_a_page_without_the_layers(folder, engines):
    cli("quantize m.onnx --data d.npy --method max")
    job = "compare m.onnx m.int8.onnx --data d.npy --runtime tensorrt"
    cli(job, "--html r.html --json r.json")
    assert json.loads(Path("r.json").read_text())["engine"].startswith("TensorRT-RTX")
    assert "an engine does not show" in cli(job, "--layers", status=2)


def chain(*names):
    net = Net()
    x = net.input(["N", 32])
    for name in names:
        x = net.op("Tanh", net.dense(x, name=name))
    return net.model(x)


def test_tuning_leaves_the_slow_layers_in_float_and_its_recipe_repeats_that(folder, engines):
    onnx.save(chain("a", "slow", "b", "c"), "m.onnx")
    np.save("d.npy", normal(16, 32))
    said = cli("quantize m.onnx --data d.npy --method max --tune --runtime tensorrt")
    assert "1.60x as fast as FP16" in said
    again = onnxq.quantize("m.onnx", "d.npy", onnxq.Recipe.load("m.int8.recipe.toml"))
    assert list(float_layers(again)) == ["slow"]
    assert again.model.graph == onnx.load("m.int8.onnx").graph


def test_tuning_writes_nothing_that_is_slower_than_fp16(engines):
    with pytest.raises(onnxq.BudgetNotMet, match="FP16's speed"):
        quantize(chain("slow1", "slow2"), normal(16, 32), method="max", tune=True, runtime="tensorrt")


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"runtime": "tensorrt"}, "Add --tune"),
        ({"tune": True}, "or --runtime tensorrt"),
        ({"tune": True, "runtime": "tensorrt", "target": "onnxruntime"}, "Drop one of the two"),
    ],
)
def test_a_runtime_that_does_not_fit_is_refused(cuda, options, fix):
    with pytest.raises(onnxq.Error, match=fix):
        quantize(mlp(), normal(16, 32), **options)


def test_cudas_library_has_every_function_that_timing_calls(monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", "")
    gpu.offer_installed_cuda()
    library = gpu._cuda()
    assert isinstance(library, ctypes.CDLL)
    called = {word.partition("(")[0] for word in Path(gpu.__file__).read_text().split(".") if word.startswith("cuda")}
    assert len(called) > 8
    assert all(hasattr(library, name.split()[0]) for name in called)


def test_the_benchmarks_gpu_table(tmp_path, engines, monkeypatch):
    monkeypatch.setattr(gpu_table, "BATCHES", [4])
    monkeypatch.setattr(gpu_table, "_files", lambda lab, name: {"INT8": lab.quantize(name, "--method max")})
    (tmp_path / "resnet18").mkdir()
    onnx.save(mlp(), tmp_path / "resnet18" / "model.onnx")
    for seed, split in enumerate(["calib", "eval"]):
        np.savez(tmp_path / "resnet18" / f"{split}.npz", x=normal(16, 32, seed=seed))
    (row,) = gpu_table.engines(Lab(tmp_path, tmp_path, [], {"modelopt": None}, every=1, rounds=1, draws=1))
    assert row["batch 4"] == "3 ms, 2.00x (2.00 to 2.00)"
    assert row["accuracy"].endswith("3 of 3 layers in INT8")
