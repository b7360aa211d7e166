"""Having the real TensorRT-RTX parser and builder try a model."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from onnxq.checks.kernel_plan import read_plan
from onnxq.data.dims import AxisRanges
from onnxq.errors import Error, nearest, quoted
from onnxq.files import write_together
from onnxq.graph.cut import before
from onnxq.graph.ir import Model, Tensor
from onnxq.graph.quantizers import model_encodings
from onnxq.graph.save import model_writers
from onnxq.graph.shape_inputs import shape_inputs, value_count
from onnxq.graph.shapes import shape_text, shapes_conflict
from onnxq.passes.prepare import for_inspection
from onnxq.results.findings import Finding, KernelPlan, error, warning
from onnxq.runtime.tensorrt import Build, build, require_builder
from onnxq.storage.build_profile import BuildProfile, build_profile
from onnxq.storage.metadata import recorded_profile
from onnxq.targets.tensorrt import TARGET as TENSORRT
from onnxq.targets.tensorrt_ops import is_beyond_rtx

Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class BuildOutcome:
    """Whether the whole model builds, and the kernels of as much of it as does."""

    built: bool
    kernels: KernelPlan | None
    findings: list[Finding]


def try_build(source: Model, shapes: Shapes, declared: AxisRanges, gpu: str) -> BuildOutcome:
    """Build a model for these shapes or the recorded ones. Where it has ops that only RTX lacks, build the rest."""
    require_builder()
    model = for_inspection(source)
    profile = _profile(source, shapes, declared)
    if refusal := _gpu_refusal(model, gpu):
        return BuildOutcome(built=False, kernels=None, findings=[refusal])

    result = _build(source, profile, gpu)
    is_whole = result.failure is None
    findings = []
    lacking = [] if is_whole else [node for node in model.nodes() if is_beyond_rtx(node)]
    if lacking:
        ops = quoted(dict.fromkeys(node.op for node in lacking))
        message = f"TensorRT-RTX lacks {ops}, so only what comes before was tried. That is no fault of the file"
        fix = "Build it with full TensorRT, and any plugin it needs"
        findings.append(warning("rtx-only", lacking[0], message, fix))
        model = before(model, is_beyond_rtx)
        if not model.graph.outputs:
            return BuildOutcome(built=False, kernels=None, findings=findings)
        result = _build(replace(model, files=[]), profile, gpu)
    if result.failure is not None:
        fix = "Mend the other errors first. If there are none, see whether the FP32 model builds"
        failure = error("build", None, f"TensorRT-RTX does not build it: {result.failure}", fix)
        return BuildOutcome(built=False, kernels=None, findings=[failure])
    kernels, kernel_findings = read_plan(result.plan, model, gpu)
    return BuildOutcome(built=is_whole, kernels=kernels, findings=findings + kernel_findings)


def require_fitting(model: Model, shapes: Shapes) -> None:
    """Refuse shapes that do not fit the model's inputs."""
    inputs = {tensor.name: tensor for tensor in model.graph.inputs}
    shape_setters = shape_inputs(model)
    for name, shape in shapes.items():
        if name not in inputs:
            raise Error(f"--shape {name!r} is no input of {model.label}. The nearest: {nearest(name, inputs)}")
        if inputs[name] in shape_setters:
            count = value_count(inputs[name])
            if len(shape) != count:
                raise Error(f"--shape {name!r} sets a shape: got {len(shape)} values for it, expected {count}")
        elif shapes_conflict(shape, inputs[name].shape):
            raise Error(f"--shape {name!r}: got {shape_text(shape)}, expected {shape_text(inputs[name].shape)}")


def _gpu_refusal(model: Model, gpu: str) -> Finding | None:
    """The error for a format of the model that this GPU is too old for."""
    for encoding in model_encodings(model):
        layer_format = TENSORRT.formats.get(encoding.name)
        if layer_format is not None and int(gpu.removeprefix("sm")) < layer_format.least_gpu:
            (needs,) = TENSORRT.hardware_for([layer_format.name])
            fix = f"Give --gpu sm{layer_format.least_gpu}, or quantize with --format int8 for {gpu}"
            return error("build", None, f"{gpu} cannot run it. {needs}", fix)
    return None


def _build(model: Model, profile: BuildProfile, gpu: str) -> Build:
    if model.files:
        return build(model.files[0], profile, gpu)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        write_together(model_writers(model, path))
        return build(path, profile, gpu)


def _profile(model: Model, shapes: Shapes, declared: AxisRanges) -> BuildProfile:
    """The profile that the model records, with the user's shapes and ranges in place of its own."""
    recorded = build_profile(model, declared=declared)
    shape_setters = {tensor.name for tensor in shape_inputs(model)}
    for tensor in recorded.unknown:
        if tensor.name not in shapes:
            raise _missing_shape(tensor, sets_shape=tensor.name in shape_setters)
    dynamic = {tensor.name for tensor in model.graph.inputs if not tensor.is_static}
    given = {name: (list(shape), list(shape)) for name, shape in shapes.items()}
    given_shapes = {name: ends for name, ends in given.items() if name in dynamic}
    given_values = {name: ends for name, ends in given.items() if name in shape_setters}
    # The builder decides which inputs set a shape, so it gets the recorded values of all that might.
    recorded_values = recorded_profile(model).integers
    return BuildProfile(shapes=recorded.shapes | given_shapes, values=recorded_values | given_values, unknown=[])


def _missing_shape(tensor: Tensor, sets_shape: bool) -> Error:
    if sets_shape:
        needed = "values"
        example = ["N"] * value_count(tensor)
    else:
        needed = "size"
        example = [str(tensor.dim(axis) or "N") for axis in range(tensor.rank or 0)]
    return Error(
        f"input {tensor.name!r} is {shape_text(tensor.shape)}, and the builder needs its {needed}. "
        f"Give --shape {tensor.name}:{'x'.join(example)}{'' if sets_shape else ', or --dim NAME=MIN:MAX'}"
    )
