"""TensorRT engines as a backend, through Polygraphy. It serves both TensorRT and TensorRT-RTX."""

import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import numpy as np

from onnxq.errors import Error, one_line, says_no_memory
from onnxq.graph.ir import Model
from onnxq.graph.save import file_for_builder
from onnxq.runtime import gpu
from onnxq.runtime.runner import Feed, TimedRun
from onnxq.runtime.tensorrt import run_builder
from onnxq.storage.build_profile import BuildProfile
from onnxq.targets.tensorrt_ops import Version, version_text
from onnxq.targets.trtexec import STRONGLY_TYPED

_USE_RTX = "POLYGRAPHY_USE_TENSORRT_RTX"
_OLDEST = (10, 0)
_RTX_ACTS_AS = (11, 0)  # both have only strong typing
_MOST_MESSAGES = 100


@dataclass(frozen=True)
class Polygraphy:
    """The TensorRT that Polygraphy uses here."""

    is_rtx: bool
    version: Version
    title: str

    @staticmethod
    def found() -> "Polygraphy":
        """It refuses if a package, the driver or a GPU is missing."""
        if find_spec("polygraphy") is None:
            raise Error("--runtime tensorrt needs Polygraphy. Install onnxq with its extra `engine`")
        if find_spec("tensorrt") is None:
            os.environ.setdefault(_USE_RTX, "1")
        is_rtx = os.environ.get(_USE_RTX, "0") != "0"
        module = "tensorrt_rtx" if is_rtx else "tensorrt"
        if find_spec(module) is None:
            fix = f"Install it. onnxq's extra `tensorrt` has TensorRT-RTX, which {_USE_RTX}=1 chooses"
            raise Error(f"--runtime tensorrt needs the package {module}. {fix}")

        from polygraphy import config

        config.USE_TENSORRT_RTX = is_rtx  # it may have been imported before the variable was set
        if is_rtx:
            gpu.offer_installed_cuda()
        with _refusing("start"):
            gpu.require_gpu()
        major, minor = map(int, import_module(module).__version__.split(".")[:2])
        title = f"{'TensorRT-RTX' if is_rtx else 'TensorRT'} {major}.{minor}"
        version = _RTX_ACTS_AS if is_rtx else (major, minor)
        if version < _OLDEST:
            raise Error(f"--runtime tensorrt: got {title}, expected {version_text(_OLDEST)} or later. Use trtexec")
        return Polygraphy(is_rtx, version, title)


class Engine:
    """A built engine on the GPU."""

    def __init__(self, serialized: bytes, polygraphy: Polygraphy) -> None:
        from polygraphy.backend.trt import TrtRunner, engine_from_bytes

        with _refusing("load an engine"):
            self._engine = engine_from_bytes(serialized)
            self._runner = TrtRunner(_specializing_context(self._engine) if polygraphy.is_rtx else self._engine)
            self._runner.activate()

    def __del__(self) -> None:
        if hasattr(self, "_runner") and self._runner.is_active:
            self._runner.deactivate()

    def run(self, feed: Feed, origin: str = "a sample") -> dict[str, Any]:
        inputs = {name: _as_the_engine_takes(values) for name, values in feed.items()}
        with _refusing(f"run an engine on {origin}"):
            outputs = self._runner.infer(inputs, check_inputs=False)
        return {name: np.array(values) for name, values in outputs.items()}  # the runner reuses its buffers

    def timed_run(self, feed: Feed) -> TimedRun:
        """The outputs, and the time of repeating that run with its inputs still on the GPU."""
        feed = {name: _as_the_engine_takes(values) for name, values in feed.items()}  # the engine keeps addresses
        outputs = self.run(feed)
        context = self._runner.context
        stream = self._runner.stream.ptr
        with _refusing("time an engine"):
            milliseconds, is_graph = gpu.time_on_gpu(lambda: context.execute_async_v3(stream), stream)
        return TimedRun(milliseconds, outputs, includes_launches=not is_graph)


@dataclass(frozen=True)
class PolygraphyBackend:
    """Builds models into engines, with one kind of typing and for one range of shapes."""

    polygraphy: Polygraphy
    name: str
    """What messages call the engine."""
    flags: Sequence[str]
    """As trtexec would get them. Without strong typing, the builder may use INT8 and FP16."""
    profile: BuildProfile

    is_simulation = False

    def open(self, model: Model, *, is_unedited: bool = False) -> Engine:
        """Build the model. With `is_unedited`, the file that it was loaded from is built, and no copy is written."""
        with tempfile.TemporaryDirectory() as folder:
            path = file_for_builder(model, Path(folder, "model.onnx"), is_unedited=is_unedited)
            return Engine(self.build(path), self.polygraphy)

    def build(self, path: Path) -> bytes:
        """The serialized engine. TensorRT-RTX needs no GPU for that."""
        request = {"ranges": self.profile.shapes | self.profile.values, "strongly_typed": STRONGLY_TYPED in self.flags}
        engine, failure = run_builder("engine_child.py", path, request, self.polygraphy.title)
        if failure is not None:
            raise Error(f"{self.polygraphy.title} failed to build the {self.name} engine: {failure}")
        return engine


def _specializing_context(engine: Any) -> Any:
    """By default, TensorRT-RTX runs a new shape on slow general kernels until the fast ones are compiled."""
    strategies = import_module("tensorrt_rtx").DynamicShapesKernelSpecializationStrategy
    config = engine.create_runtime_config()
    config.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER
    return engine.create_execution_context(config)


def _as_the_engine_takes(values: Any) -> Any:
    """The parser narrows float64."""
    return np.asarray(values, np.float32 if values.dtype == np.float64 else None, order="C")


@contextmanager
def _refusing(purpose: str) -> Iterator[None]:
    """Keep Polygraphy's log off the terminal, and turn its failures into an `Error` with TensorRT's own reason."""
    from polygraphy.exception import PolygraphyException
    from polygraphy.logger import G_LOGGER

    messages = BufferingHandler(_MOST_MESSAGES)
    messages.setLevel(logging.ERROR)
    logger = logging.getLogger("Polygraphy")
    logger.addHandler(messages)
    used_logging = G_LOGGER.use_python_logging_system
    G_LOGGER.use_python_logging_system = True
    try:
        yield
    except PolygraphyException as cause:
        reason = one_line(" ".join(record.getMessage() for record in messages.buffer) or cause)
        if says_no_memory(reason):
            raise MemoryError(f"on the GPU: {reason}") from None
        raise Error(f"TensorRT failed to {purpose}: {reason}") from None
    finally:
        G_LOGGER.use_python_logging_system = used_logging
        logger.removeHandler(messages)
