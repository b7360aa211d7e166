"""The trtexec flags that set the precision of a quantized engine, and of the FP16 baseline that it is timed against."""

from collections.abc import Iterable, Sequence

from onnxq.data.batch import Batch
from onnxq.graph.encodings import INT8_ENCODING
from onnxq.graph.ir import Model, Node
from onnxq.graph.quantizers import model_encodings
from onnxq.graph.recurrent import shield_recurrent_ops
from onnxq.options.settings import default_settings
from onnxq.passes.collect import collect
from onnxq.passes.half import convert_to_half
from onnxq.passes.half.safety import float_outputs, safe_nodes
from onnxq.passes.overflow import has_half
from onnxq.passes.prepare import prepare
from onnxq.runtime.ort_backends import Runtime
from onnxq.storage.metadata import read_metadata
from onnxq.targets.tensorrt_ops import Version
from onnxq.targets.trtexec import STRONGLY_TYPED

_FIRST_STRONGLY_TYPED = (10, 0)
_FIRST_ONLY_STRONGLY_TYPED = (11, 0)


def quantized_flags(model: Model, version: Version) -> list[str]:
    """The flags for a quantized file. One with an FP32 remainder leaves FP16 to the builder, where that can choose."""
    sets_own_types = (
        has_half(model)
        or read_metadata(model).get("target") == "tensorrt"
        or any(encoding != INT8_ENCODING for encoding in model_encodings(model))
    )
    first_strong_version = _FIRST_STRONGLY_TYPED if sets_own_types else _FIRST_ONLY_STRONGLY_TYPED
    return [STRONGLY_TYPED] if version >= first_strong_version else ["--int8", "--fp16"]


def half_baseline(
    source: Model, batches: Iterable[Batch], runtime: Runtime, version: Version
) -> tuple[Model, list[str]]:
    """The source as an FP16 model, with its flags. The nodes that an FP16 remainder keeps in FP32 stay so here too."""
    is_strongly_typed = version >= _FIRST_STRONGLY_TYPED
    model = prepare(source, default_settings("tensorrt" if is_strongly_typed else "tensorrt8"))
    magnitudes = collect(model, {}, True, batches, runtime).magnitudes
    if is_strongly_typed:
        convert_to_half(model, magnitudes)
        shield_recurrent_ops(model)
        return model, [STRONGLY_TYPED]
    safe = safe_nodes(model, magnitudes)
    in_fp32 = [node for node in model.nodes() if node not in safe and float_outputs(node)]
    for node in in_fp32:
        node.name = model.names.fresh("wide")  # the flags cannot hold every name
    return model, ["--fp16", *_fp32_flags(in_fp32)]


def _fp32_flags(nodes: Sequence[Node]) -> list[str]:
    """The flags that keep these nodes in FP32 in a weakly typed build."""
    if not nodes:
        return []
    layers = ",".join(f"{node.name}:fp32" for node in nodes)
    # One type would be set on all of a layer's outputs, and TopK's indices refuse it.
    results = ",".join(f"{node.name}:{'fp32+int32' if node.kind == 'TopK' else 'fp32'}" for node in nodes)
    return ["--precisionConstraints=obey", f"--layerPrecisions={layers}", f"--layerOutputTypes={results}"]
