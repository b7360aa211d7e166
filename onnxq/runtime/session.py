"""Running a `Model` in onnxruntime."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, parser

from onnxq.errors import Error, one_line, quoted, raise_if_out_of_memory
from onnxq.files import PathLike
from onnxq.graph.ir import FLOAT16, Model, Node
from onnxq.graph.layers import RANDOM_OPS
from onnxq.graph.quantizers import quantizer_formats
from onnxq.graph.sections import Sections
from onnxq.graph.to_proto import is_numpy_type, raw_bytes, skeleton
from onnxq.numerics.arrays import Array
from onnxq.runtime.runner import Feed, Runner

_CPU = "CPUExecutionProvider"
_CUDA = "CUDAExecutionProvider"
_ON_CUDA = (_CUDA, "TensorrtExecutionProvider")
_INSTALL_CUDA = "pip install 'onnxruntime-gpu[cuda,cudnn]'"
EXACT_OPTION = "session.disable_quant_qdq"
_WRONG_FOR_FP8 = ["ReluQuantRewrite", "ClipQuantRewrite"]  # they take a zero point of 0 for the lowest level
_FATAL_ONLY = 4  # failures reach the user as one Error, not also as a log line
_RANDOM_SEED = 1.0
_TENSOR_TYPES = {
    f"tensor({onnx.TensorProto.DataType.Name(kind).lower()})": helper.tensor_dtype_to_np_dtype(kind)
    for kind in helper.get_all_tensor_dtypes()
}
MOST_WHOLE_NODES, SECTION_NODES = 4000, 1000


@dataclass(frozen=True)
class Runtime:
    """Where models run, and the libraries that hold their custom ops."""

    provider: str = _CPU
    op_libraries: tuple[str, ...] = ()
    threads: int = 0
    """0 is one for each core."""

    @staticmethod
    def named(provider: str | None, op_library: PathLike | Sequence[PathLike] | None) -> "Runtime":
        available = {name.removesuffix("ExecutionProvider").lower(): name for name in ort.get_available_providers()}
        wanted = (provider or _CPU).lower().removesuffix("executionprovider")
        if wanted not in available:
            raise Error(
                f"provider: got {provider!r}, expected one that this onnxruntime has: {quoted(available.values())}. "
                f"For CUDA, run `pip uninstall -y onnxruntime onnxruntime-gpu` and then `{_INSTALL_CUDA}`: "
                "the two packages overwrite each other"
            )
        paths = [op_library] if isinstance(op_library, str | os.PathLike) else op_library or []
        return Runtime(available[wanted], tuple(os.path.abspath(path) for path in paths))  # noqa: PTH100

    def open(self, model: Model, optimized: bool = True, *, in_order: bool = False) -> Runner:
        """A runner that computes Q/DQ as the ONNX spec defines it."""
        return Session(model, self, optimized, in_order=in_order)


class Session:
    """A model that is ready to run.

    Q/DQ is computed as the ONNX spec defines it, never by fused integer kernels, which can saturate on AVX2.
    Without `exact`, onnxruntime rewrites and fuses Q/DQ as it does for a user who sets no option.
    With `in_order`, nodes run in the graph's order, so that a tensor is freed as early as that order allows.
    With `whole`, even a very long graph is one session, as it is for a user.
    """

    def __init__(
        self,
        model: Model,
        runtime: Runtime,
        optimized: bool = True,
        *,
        exact: bool = True,
        in_order: bool = False,
        whole: bool = False,
    ) -> None:
        self._label, self._exact, self._in_order = model.label, exact, in_order
        self._outputs = [tensor.name for tensor in model.graph.outputs]
        self._sections = [
            self._start(section, runtime, optimized) for section in ([model] if whole else _sections(model))
        ]

    def run(self, feed: Feed, origin: str = "a sample") -> dict[str, Any]:
        values = dict(feed)
        try:
            for session, inputs, outputs in self._sections:
                given = {name: values[name] for name in inputs if name in values}
                values.update(zip(outputs, session.run(outputs, given), strict=True))
        except Exception as cause:
            raise_if_out_of_memory(cause)
            raise Error(
                f"{self._label} fails on {origin}: {one_line(cause)}. Check that the data is what the model takes"
            ) from cause
        return {name: values[name] for name in self._outputs}

    def output_types(self) -> dict[str, np.dtype[Any]]:
        """The type that onnxruntime finds for each output that is a tensor."""
        outputs = (output for session, _, _ in self._sections for output in session.get_outputs())
        return {output.name: _TENSOR_TYPES[output.type] for output in outputs if output.type in _TENSOR_TYPES}

    def _start(self, model: Model, runtime: Runtime, optimized: bool) -> tuple[Any, list[str], list[str]]:
        proto, arrays = skeleton(_with_wide_quantizers(model) if self._exact else model, as_declared=False)
        proto.ir_version = min(proto.ir_version, highest_ir_version())
        _seed_random_ops(proto.graph)
        options = _options(runtime, optimized, self._exact)
        skipped = _WRONG_FOR_FP8 if self._exact and "fp8" in quantizer_formats(model) else None
        if self._in_order:
            options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        # onnxruntime reads these in place while it builds the session, so they must outlive that.
        values = [_ort_value(array) for array in arrays.values()]
        options.add_external_initializers(list(arrays), values)
        content = proto.SerializeToString()
        provider = _provider(runtime.provider, self._exact)
        try:
            session = ort.InferenceSession(
                content, options, providers=[provider], enable_fallback=False, disabled_optimizers=skipped
            )
        except Exception as cause:  # onnxruntime's exceptions share no base but this one
            raise_if_out_of_memory(cause)
            custom = "is not a registered function/op" in str(cause)
            fix = "Give the library that holds the op with --op-library" if custom else "Export the model again"
            raise Error(f"onnxruntime cannot load {self._label}: {one_line(cause)}. {fix}") from cause
        if runtime.provider not in session.get_providers():
            fix = f". CUDA's come with `{_INSTALL_CUDA}`" if runtime.provider in _ON_CUDA else ""
            raise Error(f"provider: {runtime.provider} did not start. Check its drivers and libraries{fix}")
        return session, [x.name for x in model.graph.inputs], [x.name for x in model.graph.outputs]


@cache
def highest_opset() -> int:
    """The latest opset that this onnxruntime loads."""
    return next(opset for opset in range(onnx.defs.onnx_opset_version(), 0, -1) if _loads(opset, 7))


@cache
def highest_ir_version() -> int:
    """The latest IR version that this onnxruntime loads."""
    return next(version for version in range(onnx.IR_VERSION, 0, -1) if _loads(13, version))


def _provider(name: str, exact: bool) -> tuple[str, dict[str, str]]:
    """A provider with its options. By default CUDA's rounds the operands of FP32 products to TF32's 10 bits."""
    if name in _ON_CUDA:
        _load_cuda_libraries()
    return name, {"use_tf32": "0"} if exact and name == _CUDA else {}


@cache
def _load_cuda_libraries() -> None:
    """Those that pip installed are not on the loader's path."""
    ort.preload_dlls()


def _ort_value(values: Array) -> Any:
    if is_numpy_type(values):
        return ort.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(values))
    # onnxruntime takes the shape from the array, and then reads as many of its bytes as the packed type needs.
    packed, carrier = raw_bytes(values), np.zeros(values.shape, f"u{values.itemsize}")
    carrier.reshape(-1).view(np.uint8)[: packed.size] = packed
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(carrier, helper.np_dtype_to_tensor_dtype(values.dtype))


def _sections(model: Model) -> Iterable[Model]:
    """A very long graph runs in sections, as onnxruntime's set-up time grows with the square of a graph's nodes."""
    # A cut rounds an FP16 tensor that a whole session keeps in FP32, so such a model is cut only when it must be.
    has_half = any(x.dtype == FLOAT16 for node in model.graph.nodes for x in node.inputs)
    if len(model.graph.nodes) <= MOST_WHOLE_NODES * (3 if has_half else 1):
        return [model]
    sections = Sections(model, SECTION_NODES)
    return (sections.model(index, index) for index in range(len(sections)))


def _options(runtime: Runtime, optimized: bool, exact: bool = True) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = _FATAL_ONLY, runtime.threads
    if exact:
        options.add_session_config_entry(EXACT_OPTION, "1")
    # Threads that spin between runs would take the cores from numpy, which works on the results.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
    for path in runtime.op_libraries:
        try:
            options.register_custom_ops_library(path)
        except Exception as cause:
            raise Error(f"{path}: expected an onnxruntime custom op library, got: {one_line(cause)}") from cause
    return options


def _with_wide_quantizers(model: Model) -> Model:
    """The model, with each FP16 Q in FP32 if this onnxruntime would get it wrong. No value changes by the spec."""

    def half_quantizers(one: Model) -> list[Node]:
        return [x for x in one.nodes() if x.kind == "QuantizeLinear" and x.inputs[1].dtype == FLOAT16]

    if not half_quantizers(model) or _rounds_half_precision():
        return model
    model = model.copy()
    for node, index in product(half_quantizers(model), (0, 1)):
        node.set_input(index, model.add(node.graph, "Cast", [node.inputs[index]], "wide", to=onnx.TensorProto.FLOAT))
    return model


@cache
def _rounds_half_precision() -> bool:
    """Whether an FP16 Q rounds. That of release 1.23, the last for Python 3.10, truncates."""
    proto = _quantizer_probe("float16", 19, 9)
    session = ort.InferenceSession(proto.SerializeToString(), _options(Runtime(), False), providers=[_CPU])
    return bool(session.run(None, {"x": np.array([0.9], np.float16), "s": np.array(1, np.float16)})[0][0])


def _quantizer_probe(dtype: str, opset: int, ir_version: int) -> onnx.ModelProto:
    graph = f"probe ({dtype}[1] x, {dtype} s) => (uint8[1] y) {{ y = QuantizeLinear(x, s) }}"
    return parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["": {opset}]> {graph}')


def _seed_random_ops(graph: onnx.GraphProto) -> None:
    """Give random ops a seed. Two models then draw the same noise, which so does not count as error."""
    for node in graph.node:
        if node.op_type in RANDOM_OPS and not node.domain and all(entry.name != "seed" for entry in node.attribute):
            node.attribute.append(helper.make_attribute("seed", _RANDOM_SEED))
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                _seed_random_ops(attribute.g)


def _loads(opset: int, ir_version: int) -> bool:
    """Whether a Q loads. Release 1.23 reads opset 23, and has no Q for it."""
    proto = _quantizer_probe("float", opset, ir_version)
    try:
        options = _options(Runtime(), optimized=False)
        ort.InferenceSession(proto.SerializeToString(), options, providers=[_CPU], enable_fallback=False)
    except Exception as cause:
        raise_if_out_of_memory(cause)
        return False
    return True
