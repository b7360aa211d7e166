"""TensorRT engines as a backend, built and run by `trtexec`."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import TensorProto

from onnxq.errors import Error, quoted
from onnxq.graph.ir import Model, redirect
from onnxq.graph.save import file_for_builder
from onnxq.runtime.runner import Feed, TimedRun
from onnxq.runtime.trtexec import FIRST_WITH_INT64, FIRST_WITH_INT64_SHAPES, Trtexec
from onnxq.storage.build_profile import BuildProfile
from onnxq.targets.trtexec import profile_flags

UNPRINTED_OUTPUT_FIX = "Where the data decides an output's shape, that takes TensorRT 10.4 or later"


class Engine:
    """A built engine. Each run starts `trtexec` anew, and gives every output as float64."""

    def __init__(self, trtexec: Trtexec, name: str, model: Model, profile: BuildProfile) -> None:
        self._trtexec = trtexec
        self._name = name
        self._profile = profile
        self._outputs = [tensor.name for tensor in model.graph.outputs]
        self._uint8_outputs = [tensor.name for tensor in model.graph.outputs if tensor.dtype == np.uint8]

    def run(self, feed: Feed, origin: str = "a sample") -> dict[str, Any]:
        outputs = self.timed_run(feed).outputs
        if unprinted := [name for name in self._outputs if name not in outputs]:
            raise Error(f"trtexec printed no values for {quoted(unprinted)} on {origin}. {UNPRINTED_OUTPUT_FIX}")
        return outputs

    def timed_run(self, feed: Feed) -> TimedRun:
        """The time on the GPU, and the outputs that trtexec printed. That may not be all of them."""
        shapes = {name: feed[name].shape for name in self._profile.shapes}
        # An input that sets a shape is given by its values, among the shapes.
        shapes |= {name: feed[name].ravel() for name in self._profile.values}
        inputs = {name: values for name, values in feed.items() if name not in self._profile.values}
        return self._trtexec.run(self._name, shapes, inputs, self._uint8_outputs)


@dataclass(frozen=True)
class TrtexecBackend:
    """Builds models into engines, with one set of flags and for one range of shapes."""

    trtexec: Trtexec
    name: str
    """What files and messages call the engine."""
    flags: Sequence[str]
    profile: BuildProfile

    is_simulation = False

    def open(self, model: Model, *, is_unedited: bool = False) -> Engine:
        """Build the model. With `is_unedited`, the file that it was loaded from is built, and no copy is written."""
        _require_plain_input_names(model)
        name = self.trtexec.fresh_name(self.name)
        misreads_int64_shapes = FIRST_WITH_INT64 <= self.trtexec.version < FIRST_WITH_INT64_SHAPES
        if self.profile.values and misreads_int64_shapes:
            model = _with_int32_inputs(model, self.profile.values)
        path = file_for_builder(model, self.trtexec.folder / f"{name}.onnx", is_unedited=is_unedited)
        self.trtexec.build(path, name, [*self.flags, *profile_flags(self.profile)])
        return Engine(self.trtexec, name, model, self.profile)


def _require_plain_input_names(model: Model) -> None:
    if names := [tensor.name for tensor in model.graph.inputs if "," in tensor.name or "'" in tensor.name]:
        raise Error(f"trtexec's flags cannot name an input with a comma or a quote in it. Rename {quoted(names)}")


def _with_int32_inputs(model: Model, names: Container[str]) -> Model:
    """A copy that takes these int64 inputs as int32, and casts them back."""
    model = replace(model.copy(), files=[])
    for tensor in model.graph.inputs:
        if tensor.name in names and tensor.dtype == np.int64:
            wide = model.variable(f"{tensor.name}_int64", tensor.dtype, tensor.shape)
            redirect(tensor, wide)
            tensor.dtype = np.dtype(np.int32)
            tensor.declared = None
            model.add(model.graph, "Cast", [tensor], wide, to=TensorProto.INT64)
    return model
