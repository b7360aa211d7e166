"""Bringing whatever an exporter wrote into the one form that the other passes know. Outputs stay the same.

`prepare` runs the passes of this package in order. Afterwards the model has no local functions, computes in FP32, and
has an opset that the target reads. Its layers are standard ops, and their weights are plain constants.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from onnxq.errors import Error
from onnxq.graph.functions import inline_local_functions
from onnxq.graph.ir import Model
from onnxq.graph.shapes import correct_declared_shapes, infer_shapes
from onnxq.numerics.integer_format import symmetric_integers
from onnxq.options.settings import Settings
from onnxq.passes.plan.selection import named_tensors, require_matches
from onnxq.passes.prepare import attention_masks, fused_ops
from onnxq.passes.prepare.affine import fold_affine_ops
from onnxq.passes.prepare.constants import fold_constants
from onnxq.passes.prepare.einsum import write_einsums_as_products
from onnxq.passes.prepare.no_ops import remove_no_ops
from onnxq.passes.prepare.opset import convert_opset
from onnxq.passes.prepare.padding import fold_padding
from onnxq.passes.prepare.quantizers import normalize_quantizers
from onnxq.passes.prepare.spelling import leave_out_empty_inputs, write_cast_likes_as_casts, write_kernel_shapes
from onnxq.passes.prepare.widen import widen_half_precision, without_bfloat16
from onnxq.runtime.ort_versions import highest_opset
from onnxq.targets import target_named

_OLDEST_RUNNABLE_OPSET = 7


def prepare(source: Model, settings: Settings, fold: bool = True) -> Model:
    """A copy of the model in the form that the passes know. Without `fold`, no arithmetic is reordered."""
    target = target_named(settings.target)
    model = inline_local_functions(source.copy())
    require_matches(model, settings)
    infer_shapes(model)
    widen_half_precision(model)
    fold_constants(model)
    normalize_quantizers(model, target, settings.weights)

    opset = _opset_to_write(model, settings)
    if opset != model.opset:
        model = convert_opset(model, opset, f"the target {target.name!r}")
        fold_constants(model)
    _standardize_ops(model)
    correct_declared_shapes(model)

    with _keeping_named_tensors(model, settings):
        remove_no_ops(model)
        fold_padding(model)
        if fold:
            fold_affine_ops(model, settings)
        if fold and target.is_tensorrt and model.opset >= attention_masks.LEAST_OPSET:
            _write_attention_masks(model)
    model.tidy()
    return model


def _opset_to_write(model: Model, settings: Settings) -> int:
    """The model's own opset, raised to what the result needs, and lowered to what the target and onnxruntime read."""
    target = target_named(settings.target)
    weight_bits = [settings.weight_bits, *(override.weight_bits or 8 for override in settings.overrides)]
    needed = [model.opset, target.least_written_opset]
    needed += [symmetric_integers(bits).opset for bits in weight_bits]
    needed += [layer_format.least_opset for layer_format in settings.formats]
    if fused_ops.fused_nodes(model):
        needed.append(fused_ops.LEAST_OPSET)
    return min(max(needed), target.opsets[-1], highest_opset())


def _standardize_ops(model: Model) -> None:
    """Write each op in the form that the passes and the targets' parsers read."""
    leave_out_empty_inputs(model)
    infer_shapes(model)
    if fused_ops.write_as_standard_ops(model):
        fold_constants(model)
        infer_shapes(model)
    if write_einsums_as_products(model):
        infer_shapes(model)
    if write_cast_likes_as_casts(model):
        fold_constants(model)
    write_kernel_shapes(model)


def _write_attention_masks(model: Model) -> None:
    if attention_masks.write_attention_masks(model):
        fold_constants(model)
        infer_shapes(model)


@contextmanager
def _keeping_named_tensors(model: Model, settings: Settings) -> Iterator[None]:
    """The tensors that the user named count as outputs for a while, so that no folding removes them."""
    tensors = model.tensors()
    named = []
    for option, name in named_tensors(settings):
        if name not in tensors:
            raise Error(f"{option} {name!r} is folded into a constant. Name the layer that reads it instead")
        named.append(tensors[name])
    inner = [tensor for tensor in named if not tensor.is_output]
    for tensor in inner:
        tensor.is_output = True
    yield
    for tensor in inner:
        tensor.is_output = False


def runnable(source: Model) -> Model:
    """The model as onnxruntime can run it: the source itself, unless it has BF16 or an opset that onnxruntime lacks."""
    source = without_bfloat16(source)
    if not source.opset or _OLDEST_RUNNABLE_OPSET <= source.opset <= highest_opset():
        return source
    opset = min(max(source.opset, _OLDEST_RUNNABLE_OPSET), highest_opset())
    return convert_opset(inline_local_functions(source.copy()), opset, "this onnxruntime")


def for_inspection(source: Model) -> Model:
    """A copy whose weights are plain constants and whose shapes are known, with nothing else changed."""
    model = inline_local_functions(source.copy())
    fold_constants(model)
    infer_shapes(model)
    return model
