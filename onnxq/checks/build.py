"""Having the real TensorRT-RTX parser and builder try a model."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from onnxq.checks.kernel_plan import read_plan
from onnxq.errors import Error, nearest, quoted
from onnxq.files import write_together
from onnxq.graph.cut import before
from onnxq.graph.ir import Model
from onnxq.graph.quantizers import quantizer_formats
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


def try_build(source: Model, shapes: Shapes, gpu: str) -> BuildOutcome:
    """Build a model at these shapes or the recorded ones. Where it has ops that only RTX lacks, build the rest."""
    require_builder()
    model, profile = for_inspection(source), _profile(source, shapes)
    for name in quantizer_formats(model):
        if int(gpu.removeprefix("sm")) < (least := TENSORRT.formats[name].least_gpu):
            message = f"{gpu} cannot run it. {TENSORRT.hardware_for([name])[0]}"
            fix = f"Give --gpu sm{least}, or quantize with --format int8 for {gpu}"
            return BuildOutcome(False, None, [error("build", None, message, fix)])
    whole = result = _build(source, profile, gpu)
    findings = []
    if whole.failure is not None and (beyond := [node for node in model.nodes() if is_beyond_rtx(node)]):
        ops = quoted(dict.fromkeys(node.op for node in beyond))
        message = f"TensorRT-RTX lacks {ops}, so only what comes before was tried. That is no fault of the file"
        findings.append(warning("rtx-only", beyond[0], message, "Build it with full TensorRT, and any plugin it needs"))
        model = before(model, is_beyond_rtx)
        if not model.graph.outputs:
            return BuildOutcome(False, None, findings)
        result = _build(replace(model, files=[]), profile, gpu)
    if result.failure is not None:
        fix = "Mend the other errors first. If there are none, see whether the FP32 model builds"
        return BuildOutcome(
            False, None, [error("build", None, f"TensorRT-RTX does not build it: {result.failure}", fix)]
        )
    kernels, of_kernels = read_plan(result.plan, model, gpu)
    return BuildOutcome(whole.failure is None, kernels, findings + of_kernels)


def require_fitting(model: Model, shapes: Shapes) -> None:
    """Refuse shapes that do not fit the model's inputs."""
    inputs = {tensor.name: tensor for tensor in model.graph.inputs}
    setting = shape_inputs(model)
    for name, shape in shapes.items():
        if name not in inputs:
            raise Error(f"--shape {name!r} is no input of {model.label}. The nearest: {nearest(name, inputs)}")
        if inputs[name] in setting:
            if len(shape) != (count := value_count(inputs[name])):
                raise Error(f"--shape {name!r} sets a shape: got {len(shape)} values for it, expected {count}")
        elif shapes_conflict(shape, inputs[name].shape):
            raise Error(f"--shape {name!r}: got {shape_text(shape)}, expected {shape_text(inputs[name].shape)}")


def _build(model: Model, profile: BuildProfile, gpu: str) -> Build:
    if model.files:
        return build(model.files[0], profile, gpu)
    with tempfile.TemporaryDirectory() as folder:
        write_together(model_writers(model, path := Path(folder, "model.onnx")))
        return build(path, profile, gpu)


def _profile(model: Model, shapes: Shapes) -> BuildProfile:
    recorded, setting = build_profile(model), {tensor.name for tensor in shape_inputs(model)}
    if tensor := next((one for one in recorded.unknown if one.name not in shapes), None):
        is_setting = tensor.name in setting
        lengths = [None] * value_count(tensor) if is_setting else map(tensor.dim, range(tensor.rank or 0))
        raise Error(
            f"input {tensor.name!r} is {shape_text(tensor.shape)}, and the builder needs its "
            f"{'values' if is_setting else 'size'}. "
            f"Give --shape {tensor.name}:{'x'.join(str(length or 'N') for length in lengths)}"
        )
    dynamic = {tensor.name for tensor in model.graph.inputs if not tensor.is_static}
    given = {name: (list(shape), list(shape)) for name, shape in shapes.items()}
    # Which inputs set a shape is the builder's to say, so it gets the values of all that might.
    return BuildProfile(
        recorded.shapes | {name: ends for name, ends in given.items() if name in dynamic},
        recorded_profile(model).integers | {name: ends for name, ends in given.items() if name in setting},
        [],
    )
