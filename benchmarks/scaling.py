"""How time and memory grow with the samples, the nodes and the weights."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from benchmarks.accuracy import FP32
from benchmarks.lab import BILLION, Lab, Row, Run, cost_text, gigabytes, quantizing

_TEXTBOOK = f"--method percentile {FP32}"


def samples(lab: Lab) -> Iterator[Row]:
    """The calibration set, and that set ten times over, under --method percentile --remainder fp32."""
    for name in lab.models(("resnet18",)):
        arrays = dict(np.load(lab.samples(name)))
        for form in (".npz", "folder"):
            runs = []
            for times in (1, 10):
                data = _repeated(arrays, times, lab.path(name, times, form))
                runs.append(
                    lab.run((name, form, times, "int8"), quantizing(lab.zoo / name / "model.onnx", data, _TEXTBOOK))
                )
            yield {"model": name, "data": form, **_growth(*runs)}


def nodes(lab: Lab) -> Iterator[Row]:
    """2,000 and 20,000 nodes of Gemm and Relu, 16 wide, under --method percentile --remainder fp32."""
    yield _growth(*(_quantize_chain(lab, count // 2, 16, _TEXTBOOK) for count in (2000, 20000)))


def huge(lab: Lab) -> Iterator[Row]:
    """A chain of 34 Gemm, 4,096 wide, whose weights are in an external data file."""
    size = 34 * 4096 * 4096 * 4
    flags = "--refine none"
    run = _quantize_chain(lab, 34, 4096, flags)
    yield {"options": flags, "model": gigabytes(size), "cost": cost_text(run), "peak": f"{run.peak / size:.2f}x"}


def billion(lab: Lab) -> Iterator[Row]:
    """A decoder of 1.7 billion parameters, fully refined on 16 passages, under the cap of 16 GiB."""
    for name in lab.models([BILLION]):
        for layer_format in ("int8", "int4"):
            run = lab.quantize(name, f"--format {layer_format} --max-samples 16")
            outcome = lab.score(name, run)
            layers = f"{outcome['weights']} of {outcome['layers']}"
            yield {"format": layer_format, "cost": cost_text(run), "KL": f"{outcome['kl']:.1f}", "layers": layers}


def _growth(small: Run, large: Run) -> Row:
    ratios = {"time": f"{large.seconds / small.seconds:.1f}x", "memory": f"{large.peak / small.peak:.2f}x"}
    return {"once": cost_text(small), "ten times": cost_text(large), **ratios}


def _repeated(arrays: dict[str, np.ndarray], times: int, path: Path) -> Path:
    if not path.exists():
        if path.suffix:
            np.savez(path, **{name: np.concatenate([values] * times) for name, values in arrays.items()})
        else:
            path.mkdir()
            count = min(map(len, arrays.values()))
            for index in range(times * count):
                np.savez(path / f"{index}.npz", **{name: x[index % count, None] for name, x in arrays.items()})
    return path


def _quantize_chain(lab: Lab, layers: int, width: int, flags: str) -> Run:
    model = lab.path("chain", layers, ".onnx")
    data = lab.path("chain", width, ".npy")
    if not model.exists():
        _write_chain(model, layers, width)
        np.save(data, np.random.default_rng(1).standard_normal((32, width), np.float32))
    return lab.run(("chain", layers, flags, "int8"), quantizing(model, data, flags))


def _write_chain(path: Path, layers: int, width: int) -> None:
    """The weights shrink the signal and the biases renew it, so that it neither dies nor overflows at any depth."""
    random = np.random.default_rng(0)
    steps = []
    stored = []
    last = "x"
    with path.with_suffix(".data").open("wb") as sidecar:
        for index in range(layers):
            for name, shape, spread in ((f"w{index}", (width, width), width**-0.5), (f"b{index}", (width,), 0.5)):
                values = random.standard_normal(shape, np.float32) * np.float32(spread)
                tensor = TensorProto(name=name, dims=shape, data_type=TensorProto.FLOAT, raw_data=b"")
                onnx.external_data_helper.set_external_data(
                    tensor, Path(sidecar.name).name, sidecar.tell(), values.nbytes
                )
                tensor.ClearField("raw_data")
                sidecar.write(values.data)
                stored.append(tensor)
            steps.append(helper.make_node("Gemm", [last, f"w{index}", f"b{index}"], [f"g{index}"], transB=1))
            last = f"r{index}"
            steps.append(helper.make_node("Relu", [f"g{index}"], [last]))
    ends = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", width])] for name in ("x", last))
    graph = helper.make_graph(steps, "chain", *ends, stored)
    path.write_bytes(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()
    )
