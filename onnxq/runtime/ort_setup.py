"""The provider and the options that an onnxruntime session starts with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import onnxruntime as ort

from onnxq.errors import Error, one_line, quoted

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
EXACT_OPTION = "session.disable_quant_qdq"
"""The config entry that keeps onnxruntime from rewriting and fusing Q/DQ."""

_ON_CUDA = (CUDA, "TensorrtExecutionProvider")
_INSTALL_CUDA = "pip install 'onnxruntime-gpu[cuda,cudnn]'"
_FATAL_ONLY = 4  # failures reach the user as one Error, not also as a log line


@dataclass(frozen=True, kw_only=True)
class SessionSetup:
    """How to start one session."""

    provider: str = CPU
    provider_options: Mapping[str, str] = field(default_factory=dict)
    op_libraries: Sequence[str] = ()
    threads: int = 0
    config_entries: Mapping[str, str] = field(default_factory=dict)
    optimized: bool = True
    packs_weights: bool = True
    """Whether it keeps a copy of each weight in its kernel's own layout, which runs a little faster."""
    disabled_optimizers: Sequence[str] = ()
    in_order: bool = False
    """Whether nodes run in the graph's order, so that a tensor is freed as early as that order allows."""

    def session_options(self) -> Any:
        """A new `onnxruntime.SessionOptions`."""
        options = ort.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = self.threads
        for key, value in self.config_entries.items():
            options.add_session_config_entry(key, value)
        # Threads that spin between runs would take the cores from numpy, which works on the results.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if not self.optimized:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if not self.optimized or not self.packs_weights:
            options.add_session_config_entry("session.disable_prepacking", "1")
        if self.in_order:
            options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        for path in self.op_libraries:
            try:
                options.register_custom_ops_library(path)
            except Exception as cause:
                raise Error(f"{path}: expected an onnxruntime custom op library, got: {one_line(cause)}") from cause
        return options


def provider_named(name: str | None) -> str:
    """The full name of an available provider. Case and the suffix "ExecutionProvider" do not matter."""
    available = {_short_name(provider): provider for provider in ort.get_available_providers()}
    wanted = _short_name(name or CPU)
    if wanted not in available:
        raise Error(
            f"provider: got {name!r}, expected one that this onnxruntime has: {quoted(available.values())}. "
            f"For CUDA, run `pip uninstall -y onnxruntime onnxruntime-gpu` and then `{_INSTALL_CUDA}`: "
            "the two packages overwrite each other"
        )
    return available[wanted]


def load_libraries_for(provider: str) -> None:
    """Load the shared libraries that a provider needs and would not find itself."""
    if provider in _ON_CUDA:
        _load_cuda_libraries()


def require_started(provider: str, started: Sequence[str]) -> None:
    """Refuse a session that fell back to another provider."""
    if provider not in started:
        fix = f". CUDA's come with `{_INSTALL_CUDA}`" if provider in _ON_CUDA else ""
        raise Error(f"provider: {provider} did not start. Check its drivers and libraries{fix}")


def _short_name(provider: str) -> str:
    return provider.lower().removesuffix("executionprovider")


@cache
def _load_cuda_libraries() -> None:
    """Those that pip installed are not on the loader's path."""
    ort.preload_dlls()
