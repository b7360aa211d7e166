"""Build an FP16 and an INT8 engine of one model with TensorRT, and time both on the GPU.

It needs `tensorrt` (10 or later) or `tensorrt-rtx`, and PyTorch with CUDA for the buffers and the clock.
"""

import argparse
import importlib
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import onnxq
from onnxq.files import write_together
from onnxq.graph.load import load
from onnxq.graph.save import model_writers
from onnxq.passes.half import convert_to_half
from onnxq.passes.prepare import prepare
from onnxq.recipe import with_defaults

Feed = dict[str, np.ndarray]
_WARM_UP, _RUNS = 50, 300


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.engine", description=__doc__)
    parser.add_argument("model", type=Path, help="an FP32 model")
    parser.add_argument("data", type=Path, help="an .npz of samples, keyed by input")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--library", choices=["tensorrt", "tensorrt_rtx"], default="tensorrt")
    parser.add_argument("--build-only", action="store_true", help="TensorRT-RTX needs no GPU for this")
    arguments = parser.parse_args()
    trt = importlib.import_module(arguments.library)
    logger = trt.Logger(trt.Logger.ERROR)
    feed = {name: values[: arguments.batch] for name, values in np.load(arguments.data).items()}
    print(arguments.library, trt.__version__, f"batch {arguments.batch}")
    with tempfile.TemporaryDirectory() as folder:
        paths = {kind: Path(folder, f"{kind}.onnx") for kind in ("FP16", "INT8")}
        write_half(arguments.model, arguments.data, paths["FP16"])
        result = onnxq.quantize(arguments.model, arguments.data)
        result.save(paths["INT8"])
        print(f"{result.summary.int8_share:.1f}% of the INT8 model's multiply-adds are INT8")
        for kind, path in paths.items():
            engine = build(trt, logger, path, feed)
            timing = "" if arguments.build_only else f", {milliseconds(trt, logger, engine, feed):.3f} ms"
            print(f"{kind}: engine of {engine.nbytes / 1e6:.1f} MB{timing}")


def write_half(source: Path, data: Path, path: Path) -> None:
    """TensorRT 11 has no FP16 flag, so the file itself must be FP16. It gets the guards that the INT8 model gets."""
    model = prepare(load(source), with_defaults(None))
    convert_to_half(model, onnxq.calibrate(source, data).statistics.magnitudes)
    write_together(model_writers(model, path))


def build(trt: Any, logger: Any, path: Path, feed: Feed) -> Any:
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(path)):
        raise SystemExit(f"TensorRT cannot parse the {path.stem} model: {parser.get_error(0)}")
    profile, config = builder.create_optimization_profile(), builder.create_builder_config()
    for name, values in feed.items():
        profile.set_shape(name, values.shape, values.shape, values.shape)
    config.add_optimization_profile(profile)
    if (engine := builder.build_serialized_network(network, config)) is None:
        raise SystemExit(f"TensorRT cannot build the {path.stem} model")
    return engine


def milliseconds(trt: Any, logger: Any, serialized: Any, feed: Feed) -> float:
    """The median time on the device, without copies to it or from it."""
    import torch

    runtime = trt.Runtime(logger)
    engine = runtime.deserialize_cuda_engine(serialized)
    context, stream, buffers = engine.create_execution_context(), torch.cuda.Stream(), []
    for name, values in feed.items():
        context.set_input_shape(name, values.shape)
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        values = feed[name] if name in feed else np.zeros(tuple(context.get_tensor_shape(name)))
        buffers.append(torch.from_numpy(values.astype(trt.nptype(engine.get_tensor_dtype(name)))).cuda())
        context.set_tensor_address(name, buffers[-1].data_ptr())
    torch.cuda.synchronize()
    times = []
    for _ in range(_WARM_UP + _RUNS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.raw(stream)
        if not context.execute_async_v3(stream.cuda_stream):
            raise SystemExit("TensorRT cannot run the engine")
        end.raw(stream)
        end.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times[_WARM_UP:])


if __name__ == "__main__":
    main()
