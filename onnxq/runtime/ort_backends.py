"""The two backends that onnxruntime gives: exact arithmetic, and a plain session as users open it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnx import TensorProto

from onnxq.files import PathLike
from onnxq.graph.ir import FLOAT16, Model, Node
from onnxq.graph.quantizers import model_encodings
from onnxq.graph.spill import is_huge_model
from onnxq.runtime.ort_session import LoadedSection, Session, sections_of
from onnxq.runtime.ort_setup import CPU, CUDA, EXACT_OPTION, SessionSetup, provider_named
from onnxq.runtime.ort_versions import rounds_half_precision

_WRONG_FOR_FP8 = ("ReluQuantRewrite", "ClipQuantRewrite")  # they take a zero point of 0 for the lowest level


@dataclass(frozen=True)
class Runtime:
    """onnxruntime on one provider, with exact arithmetic. It is the backend of calibration and of every search.

    Q/DQ is computed as the ONNX spec defines it, never by fused integer kernels, which can saturate on AVX2.
    """

    provider: str = CPU
    op_libraries: tuple[str, ...] = ()
    """The libraries that hold the model's custom ops."""
    threads: int = 0
    """0 is one for each core."""

    is_simulation = True

    @staticmethod
    def named(provider: str | None, op_library: PathLike | Sequence[PathLike] | None) -> "Runtime":
        """The runtime that the options `provider` and `op_library` ask for."""
        paths = [op_library] if isinstance(op_library, str | os.PathLike) else op_library or []
        return Runtime(provider_named(provider), tuple(os.path.abspath(path) for path in paths))  # noqa: PTH100

    def open(self, model: Model, optimized: bool = True, *, in_order: bool = False) -> Session:
        """A runner for the model.

        Without `optimized`, it starts sooner and runs slower. With `in_order`, nodes run in the graph's order.
        """
        setup = replace(
            _default_setup(self),
            config_entries={EXACT_OPTION: "1"},
            optimized=optimized,
            packs_weights=not is_huge_model(model),
            in_order=in_order,
        )
        if self.provider == CUDA:
            # By default, CUDA rounds the operands of FP32 products to TF32's 10 bits.
            setup = replace(setup, provider_options={"use_tf32": "0"})
        return Session(model, [_load_exact(section, setup, model.label) for section in sections_of(model)])


@dataclass(frozen=True)
class PlainBackend:
    """onnxruntime as a user gets it who sets no option: it rewrites Q/DQ, and fuses it into integer kernels."""

    runtime: Runtime
    """Gives the provider, the op libraries and the threads."""
    never_cut: bool = False
    """Whether even a very long graph is one session. That is slow to start, but runs as fast as a user's."""

    is_simulation = False

    def open(self, model: Model) -> Session:
        sections = [model] if self.never_cut else sections_of(model)
        setup = _default_setup(self.runtime)
        return Session(model, [LoadedSection(section, setup, model.label) for section in sections])


def _default_setup(runtime: Runtime) -> SessionSetup:
    return SessionSetup(provider=runtime.provider, op_libraries=runtime.op_libraries, threads=runtime.threads)


def _load_exact(section: Model, setup: SessionSetup, label: str) -> LoadedSection:
    """Load a section, and work around the two cases in which onnxruntime still departs from the spec."""
    if any(encoding.has_float_levels for encoding in model_encodings(section)):
        setup = replace(setup, disabled_optimizers=_WRONG_FOR_FP8)
    if _half_quantizers(section) and not rounds_half_precision():
        section = _with_wide_quantizers(section)
    return LoadedSection(section, setup, label)


def _half_quantizers(model: Model) -> list[Node]:
    return [node for node in model.nodes() if node.kind == "QuantizeLinear" and node.inputs[1].dtype == FLOAT16]


def _with_wide_quantizers(model: Model) -> Model:
    """A copy in which each FP16 Q gets its input and its scale as FP32. By the spec, no value changes."""
    model = model.copy()
    for node in _half_quantizers(model):
        for index in (0, 1):
            wide = model.add(node.graph, "Cast", [node.inputs[index]], "wide", to=TensorProto.FLOAT)
            node.set_input(index, wide)
    return model
