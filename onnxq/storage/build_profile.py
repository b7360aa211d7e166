"""The shapes that TensorRT is to build a model for: its optimization profile."""

from dataclasses import dataclass

from onnxq.data.dims import AxisRanges, Ends, with_ranges
from onnxq.data.profile import DataProfile
from onnxq.graph.ir import Model, Tensor
from onnxq.graph.shape_inputs import shape_inputs
from onnxq.storage.metadata import read_metadata, recorded_profile


@dataclass(frozen=True)
class BuildProfile:
    """The range of each input that an engine is built for."""

    shapes: Ends
    """The least and the greatest shape of each dynamic input."""
    values: Ends
    """The least and the greatest values of each input that sets a shape, such as a Resize's `sizes`."""
    unknown: list[Tensor]
    """The inputs of either kind that no sample has shown."""


def build_profile(model: Model, seen: DataProfile | None = None, declared: AxisRanges | None = None) -> BuildProfile:
    """The profile that holds the data `seen`. By default that is what calibration saw, up to --max-batch.

    The `declared` ranges win over both.
    """
    declared = declared or {}
    max_batch = 0
    if seen is None:
        seen = recorded_profile(model)
        max_batch = read_metadata(model).get("max_batch", 0)

    seen_shapes = seen.shapes
    shapes: Ends = {}
    values: Ends = {}
    unknown = []
    for tensor in model.graph.inputs:
        if not tensor.shape or tensor.is_static:
            continue
        ends = seen_shapes.get(tensor.name) or _unseen_shapes(tensor, declared)
        if ends is None:
            unknown.append(tensor)
        else:
            shapes[tensor.name] = ends
    for tensor in shape_inputs(model):
        if tensor.name in seen.integers:
            values[tensor.name] = seen.integers[tensor.name]
        else:
            unknown.append(tensor)
    if max_batch:
        shapes = _with_batches_up_to(max_batch, shapes, model)
    return BuildProfile(with_ranges(shapes, declared), values, unknown)


def batch_axes(model: Model) -> list[tuple[Tensor, int]]:
    """Each input's axis 0 where that is dynamic, and every other axis that has the name of one of those."""
    shapes = {tensor: list(tensor.shape) for tensor in model.graph.inputs if tensor.shape}
    axes = []
    batch_names = set()
    for tensor, shape in shapes.items():
        if tensor.dim(0) is None:
            axes.append((tensor, 0))
            if shape[0] and shape.count(shape[0]) == 1:  # a name that several of its axes share says nothing
                batch_names.add(shape[0])
    for tensor, shape in shapes.items():
        axes += [(tensor, axis) for axis in range(1, len(shape)) if shape[axis] in batch_names]
    return axes


def _with_batches_up_to(max_batch: int, shapes: Ends, model: Model) -> Ends:
    widened = dict(shapes)
    for tensor, axis in batch_axes(model):
        if tensor.name in widened:
            least, most = map(list, widened[tensor.name])
            least[axis] = 1
            most[axis] = max_batch
            widened[tensor.name] = (least, most)
    return widened


def _unseen_shapes(tensor: Tensor, declared: AxisRanges) -> tuple[list[int], list[int]] | None:
    """The least and the greatest shape, if every axis is fixed or declared. The first is otherwise one sample."""
    least = []
    most = []
    for axis in range(tensor.rank or 0):
        length = tensor.dim(axis)
        ends = declared.get((tensor.name, axis)) if length is None else (length, length)
        if ends is None and axis:
            return None
        low, high = ends or (1, 1)
        least.append(low)
        most.append(high)
    return least, most
