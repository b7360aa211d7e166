"""The two ways to build TensorRT engines, behind one interface, and the range of shapes to build them for."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from onnxq.data.batch import Batch
from onnxq.data.dims import AxisRanges
from onnxq.data.profile import DataProfile
from onnxq.errors import Error
from onnxq.graph.ir import Model
from onnxq.runtime.polygraphy_backend import Polygraphy, PolygraphyBackend
from onnxq.runtime.trtexec import Trtexec
from onnxq.runtime.trtexec_backend import TrtexecBackend
from onnxq.storage.build_profile import BuildProfile, build_profile
from onnxq.targets.tensorrt_ops import Version, version_text


@dataclass(frozen=True)
class Builder:
    """One installation of TensorRT."""

    runtime: str
    """Its name under `--runtime`."""
    title: str
    version: Version
    backend: Callable[[str, Sequence[str], BuildProfile], TrtexecBackend | PolygraphyBackend]
    """Takes a name for the engines, trtexec's flags for their precision, and their shapes."""


def python_builder() -> Builder:
    """TensorRT's Python package, through Polygraphy. It refuses if a package, the driver or a GPU is missing."""
    polygraphy = Polygraphy.found()
    return Builder("tensorrt", polygraphy.title, polygraphy.version, partial(PolygraphyBackend, polygraphy))


@contextmanager
def open_builder(runtime: str) -> Iterator[Builder | None]:
    """The builder that `--runtime` names, or None for onnxruntime. It refuses at once if something is missing."""
    if runtime == "tensorrt":
        yield python_builder()
    elif runtime == "trtexec":
        with tempfile.TemporaryDirectory() as folder:
            trtexec = Trtexec(Path(folder))
            title = f"TensorRT {version_text(trtexec.version)}"
            yield Builder(runtime, title, trtexec.version, partial(TrtexecBackend, trtexec))
    else:
        yield None


def profile_for(model: Model, batches: Iterable[Batch], declared: AxisRanges) -> BuildProfile:
    """The range of shapes that covers the batches, and the ranges that `--dim` has declared."""
    seen = DataProfile()
    has_only_arrays = True
    for batch in batches:
        seen.note(batch)
        has_only_arrays &= all(isinstance(values, np.ndarray) for values in batch.feed.values())
    covering = {}
    for (name, axis), (low, high) in declared.items():
        least, most = seen.shapes[name]
        covering[name, axis] = (min(low, least[axis]), max(high, most[axis]))
    seen.declared = covering
    profile = build_profile(model, seen)
    if profile.unknown or not has_only_arrays:
        raise Error("TensorRT takes only tensors, and this model has other inputs. Use --runtime onnxruntime")
    return profile
