"""The runner for onnxruntime. Only the backends in `ort_backends.py` make one."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper

from onnxq.errors import Error, one_line, raise_if_out_of_memory
from onnxq.graph.ir import FLOAT16, Model
from onnxq.graph.layers import RANDOM_OPS
from onnxq.graph.sections import Sections
from onnxq.graph.spill import release_mapped
from onnxq.graph.to_proto import skeleton
from onnxq.runtime.ort_setup import SessionSetup, load_libraries_for, require_started
from onnxq.runtime.ort_versions import highest_ir_version
from onnxq.runtime.ort_weights import lend_weights
from onnxq.runtime.runner import Feed

MOST_WHOLE_NODES = 4000
SECTION_NODES = 1000
_RANDOM_SEED = 1.0
_TENSOR_TYPES = {
    f"tensor({onnx.TensorProto.DataType.Name(kind).lower()})": helper.tensor_dtype_to_np_dtype(kind)
    for kind in helper.get_all_tensor_dtypes()
}


class LoadedSection:
    """A model, or one section of a very long one, in an `InferenceSession`. `label` names it in messages."""

    def __init__(self, section: Model, setup: SessionSetup, label: str) -> None:
        self.inputs = [tensor.name for tensor in section.graph.inputs]
        self.outputs = [tensor.name for tensor in section.graph.outputs]
        release_mapped()  # other models' weights make room for this one's
        proto, arrays = skeleton(section, as_declared=False)
        options = setup.session_options()
        self._lent_weights = lend_weights(proto, arrays, options)
        self.inference = _inference_session(proto, options, setup, label)
        release_mapped()  # the session has packed copies of most


class Session:
    """A model that is ready to run in onnxruntime, one section after another. Most models are one section."""

    def __init__(self, model: Model, sections: Sequence[LoadedSection]) -> None:
        self._label = model.label
        self._outputs = [tensor.name for tensor in model.graph.outputs]
        self._sections = sections

    def run(self, feed: Feed, origin: str = "a sample") -> dict[str, Any]:
        values = dict(feed)
        try:
            for section in self._sections:
                given = {name: values[name] for name in section.inputs if name in values}
                results = section.inference.run(section.outputs, given)
                values.update(zip(section.outputs, results, strict=True))
        except Exception as cause:
            raise_if_out_of_memory(cause)
            raise Error(
                f"{self._label} fails on {origin}: {one_line(cause)}. Check that the data is what the model takes"
            ) from cause
        return {name: values[name] for name in self._outputs}

    def output_types(self) -> dict[str, np.dtype[Any]]:
        """The type that onnxruntime finds for each output that is a tensor."""
        outputs = (output for section in self._sections for output in section.inference.get_outputs())
        return {output.name: _TENSOR_TYPES[output.type] for output in outputs if output.type in _TENSOR_TYPES}


def sections_of(model: Model) -> Iterable[Model]:
    """The model itself, or its sections if it is very long: onnxruntime's set-up time is quadratic in the nodes."""
    # A cut rounds an FP16 tensor that a whole session keeps in FP32, so such a model is cut only when it must be.
    has_half = any(tensor.dtype == FLOAT16 for node in model.graph.nodes for tensor in node.inputs)
    most_nodes = 3 * MOST_WHOLE_NODES if has_half else MOST_WHOLE_NODES
    if len(model.graph.nodes) <= most_nodes:
        return [model]
    sections = Sections(model, lambda places: places.allowed[SECTION_NODES::SECTION_NODES])
    return (sections.model(index, index) for index in range(len(sections)))


def _inference_session(proto: onnx.ModelProto, options: Any, setup: SessionSetup, label: str) -> Any:
    proto.ir_version = min(proto.ir_version, highest_ir_version())
    _seed_random_ops(proto.graph)
    content = proto.SerializeToString()
    load_libraries_for(setup.provider)
    try:
        session = ort.InferenceSession(
            content,
            options,
            providers=[(setup.provider, dict(setup.provider_options))],
            enable_fallback=False,
            disabled_optimizers=list(setup.disabled_optimizers) or None,
        )
    except Exception as cause:  # onnxruntime's exceptions share no base but this one
        raise_if_out_of_memory(cause)
        is_custom_op = "is not a registered function/op" in str(cause)
        fix = "Give the library that holds the op with --op-library" if is_custom_op else "Export the model again"
        raise Error(f"onnxruntime cannot load {label}: {one_line(cause)}. {fix}") from cause
    require_started(setup.provider, session.get_providers())
    return session


def _seed_random_ops(graph: onnx.GraphProto) -> None:
    """Give random ops a seed. Two models then draw the same noise, so that it does not count as error."""
    for node in graph.node:
        is_random = node.op_type in RANDOM_OPS and not node.domain
        if is_random and all(attribute.name != "seed" for attribute in node.attribute):
            node.attribute.append(helper.make_attribute("seed", _RANDOM_SEED))
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                _seed_random_ops(attribute.g)
