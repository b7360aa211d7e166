"""Having the real TensorRT-RTX parser and builder try a model."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from onnxq.errors import Error, nearest
from onnxq.files import write_together
from onnxq.formats.metadata import recorded_profile
from onnxq.graph.ir import Model, Tensor
from onnxq.graph.save import model_writers
from onnxq.graph.shapes import shape_text, shapes_conflict
from onnxq.results.findings import Finding, error
from onnxq.runtime.tensorrt import Profile, build_failure, require_builder

Shapes = Mapping[str, Sequence[int]]


def build_findings(model: Model, shapes: Shapes) -> list[Finding]:
    """An error if TensorRT-RTX does not build the model, at these shapes or the recorded ones."""
    require_builder()
    recorded, values = recorded_profile(model)
    profile = _profile(model, {**recorded, **{name: (shape, shape) for name, shape in shapes.items()}})
    with tempfile.TemporaryDirectory() as folder:
        path = model.files[0] if model.files else Path(folder, "model.onnx")
        if not model.files:
            write_together(model_writers(model, path))
        failure = build_failure(path, profile, values)
    fix = "Mend the other errors first. If there are none, see whether the FP32 model builds"
    return [] if failure is None else [error("build", None, f"TensorRT-RTX does not build it: {failure}", fix)]


def require_fitting(model: Model, shapes: Shapes) -> None:
    """Refuse shapes that do not fit the model's inputs."""
    inputs = {tensor.name: tensor for tensor in model.graph.inputs}
    for name, shape in shapes.items():
        if name not in inputs:
            raise Error(f"--shape {name!r} is no input of {model.label}. The nearest: {nearest(name, inputs)}")
        if shapes_conflict(shape, inputs[name].shape):
            raise Error(f"--shape {name!r}: got {shape_text(shape)}, expected {shape_text(inputs[name].shape)}")


def _profile(model: Model, known: Profile) -> Profile:
    dynamic = [x for x in model.graph.inputs if x.shape and not x.is_static]
    return {tensor.name: known.get(tensor.name) or (_batch_of_one(tensor),) * 2 for tensor in dynamic}


def _batch_of_one(tensor: Tensor) -> list[int]:
    rest = [tensor.dim(axis) for axis in range(1, tensor.rank or 0)]
    if None in rest:
        example = "x".join(str(length or "N") for length in (tensor.dim(0) or 1, *rest))
        raise Error(
            f"input {tensor.name!r} is {shape_text(tensor.shape)}, and the builder needs its size. "
            f"Give --shape {tensor.name}:{example}"
        )
    return [1, *(length or 0 for length in rest)]
