"""The shapes that TensorRT is to build a model for: its optimization profile."""

from dataclasses import dataclass

from onnxq.data.profile import DataProfile, Ends
from onnxq.graph.ir import Model, Tensor
from onnxq.graph.shape_inputs import shape_inputs
from onnxq.storage.metadata import read_metadata, recorded_profile


@dataclass(frozen=True)
class BuildProfile:
    """The least and the greatest of each thing that the graph leaves open."""

    shapes: Ends
    """Of the dynamic inputs."""
    values: Ends
    """Of the inputs that set a shape, such as a Resize's `sizes`."""
    unknown: list[Tensor]
    """The inputs of either kind that no sample has shown."""


def build_profile(model: Model, seen: DataProfile | None = None) -> BuildProfile:
    """The profile that holds the data `seen`. By default that is what calibration saw, up to --max-batch."""
    max_batch = read_metadata(model).get("max_batch", 0) if seen is None else 0
    seen = seen or recorded_profile(model)
    dynamic, setting = [x for x in model.graph.inputs if x.shape and not x.is_static], shape_inputs(model)
    known = {x.name: ends for x in dynamic if (ends := _batch_of_one(x))} | seen.shapes
    shapes = {x.name: known[x.name] for x in dynamic if x.name in known}
    for tensor, axis in batch_axes(model) if max_batch else ():
        if tensor.name in shapes:
            least, most = shapes[tensor.name] = list(shapes[tensor.name][0]), list(shapes[tensor.name][1])
            least[axis], most[axis] = 1, max_batch
    values = {x.name: seen.integers[x.name] for x in setting if x.name in seen.integers}
    unknown = [x for x in dynamic if x.name not in shapes] + [x for x in setting if x.name not in values]
    return BuildProfile(shapes, values, unknown)


def batch_axes(model: Model) -> list[tuple[Tensor, int]]:
    """Each input's axis 0 where that is dynamic, and every other axis that has the name of one of those."""
    inputs = [tensor for tensor in model.graph.inputs if tensor.shape]
    leading = [tensor for tensor in inputs if tensor.dim(0) is None]
    names = {x.shape[0] for x in leading if x.shape and x.shape.count(x.shape[0]) == 1} - {None, ""}
    named = [(x, axis) for x in inputs for axis, name in enumerate(x.shape or ()) if axis and name in names]
    return [(tensor, 0) for tensor in leading] + named


def _batch_of_one(tensor: Tensor) -> tuple[list[int], list[int]] | None:
    rest = [length for axis in range(1, tensor.rank or 0) if (length := tensor.dim(axis)) is not None]
    return ([1, *rest], [1, *rest]) if len(rest) + 1 == tensor.rank else None
