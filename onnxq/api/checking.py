"""`onnxq.check`."""

from dataclasses import replace
from pathlib import Path

import onnxq.report  # noqa: F401  (it makes the result print)
from onnxq.api.arguments import open_model
from onnxq.api.folders import is_folder
from onnxq.checks import findings_of
from onnxq.checks.build import Shapes, require_fitting, try_build
from onnxq.data.dims import GivenDims, axis_ranges, dims_of_each
from onnxq.errors import Error
from onnxq.graph.ir import Model
from onnxq.graph.load import ModelSource
from onnxq.graph.quantizers import count_layers, model_encodings
from onnxq.model_folder.layout import onnx_paths
from onnxq.options.validation import require_choice
from onnxq.results.findings import CheckResult
from onnxq.storage.metadata import read_metadata
from onnxq.targets import DEFAULT_GPU, GPUS, target_named


def check(
    model: ModelSource,
    target: str | None = None,
    *,
    build: bool = False,
    shapes: Shapes | None = None,
    dim: GivenDims = None,
    gpu: str | None = None,
) -> CheckResult:
    """Check any Q/DQ model, or each in a folder, against a target's rules: by default those it was written for.

    With `build`, TensorRT-RTX also builds it for `gpu`, and the result has the kernels that it chose. It builds
    for the shapes that calibration saw, unless `dim` gives a dimension's range or `shapes` an input's one shape.
    """
    require_choice("gpu", gpu or DEFAULT_GPU, GPUS)
    if gpu and not build:
        raise Error(f"--gpu {gpu} names the GPU to build for, and nothing is built. Add --build")
    if dim and not build:
        raise Error("--dim gives the range to build for, and nothing is built. Add --build")
    if not is_folder(model):
        return _check_one(open_model(model), target, build, shapes, dim, gpu)

    root = Path(str(model))
    models = {path.relative_to(root).as_posix(): open_model(path) for path in onnx_paths(root)}
    inputs = {name: {tensor.name for tensor in one.graph.inputs} for name, one in models.items()}
    unknown = set(shapes or ()).difference(*inputs.values())
    results = {}
    for (name, one), own_dim in zip(models.items(), dims_of_each(list(models.values()), dim), strict=True):
        own_shapes = {key: shape for key, shape in (shapes or {}).items() if key in inputs[name] | unknown}
        results[name] = _check_one(one, target, build, own_shapes, own_dim, gpu)
    return CheckResult.of_folder(results)


def _check_one(
    source: Model, target: str | None, build: bool, shapes: Shapes | None, dim: GivenDims, gpu: str | None
) -> CheckResult:
    declared = axis_ranges(source, dim)
    if both := [name for name, _ in declared if name in (shapes or {})]:
        raise Error(f"got both --shape and --dim for the input {both[0]!r}, expected one of the two")
    rules = target_named(target or read_metadata(source).get("target", "tensorrt"))
    require_fitting(source, shapes or {})
    if build and not rules.is_tensorrt:
        raise Error(f"--build tries TensorRT, and the target is {rules.name}. Drop --build, or give --target tensorrt")
    findings = findings_of(source, rules)
    counts, weighted = count_layers(source)
    hardware = rules.hardware_for(encoding.name for encoding in model_encodings(source))
    result = CheckResult(rules.name, findings, counts.get("int8", 0), weighted, layer_formats=counts, hardware=hardware)
    if not build:
        return result
    tried = try_build(source, shapes or {}, declared, gpu or DEFAULT_GPU)
    if tried.built and rules.name == "tensorrt":  # the parser itself knows its ops best
        findings = [replace(found, severity="warning") if found.rule == "op" else found for found in findings]
    findings = sorted([*tried.findings, *findings], key=lambda finding: finding.severity)
    return replace(result, findings=findings, built=tried.built, kernels=tried.kernels)
