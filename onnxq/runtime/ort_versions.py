"""What the installed release of onnxruntime can do, found by trying it on a model of one QuantizeLinear."""

from functools import cache
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import parser

from onnxq.errors import raise_if_out_of_memory
from onnxq.runtime.ort_setup import CPU, EXACT_OPTION, SessionSetup


@cache
def highest_opset() -> int:
    """The latest opset that this onnxruntime loads. Release 1.23 reads opset 23, but has no Q for it."""
    newest_first = range(onnx.defs.onnx_opset_version(), 0, -1)
    return next(opset for opset in newest_first if _loads(opset=opset, ir_version=7))


@cache
def highest_ir_version() -> int:
    """The latest IR version that this onnxruntime loads."""
    newest_first = range(onnx.IR_VERSION, 0, -1)
    return next(version for version in newest_first if _loads(opset=13, ir_version=version))


@cache
def rounds_half_precision() -> bool:
    """Whether an FP16 Q rounds. That of release 1.23, the last for Python 3.10, truncates."""
    session = _quantizer_session("float16", opset=19, ir_version=9)
    feed = {"x": np.array([0.9], np.float16), "s": np.array(1, np.float16)}
    (quantized,) = session.run(None, feed)
    return bool(quantized[0])


def _loads(opset: int, ir_version: int) -> bool:
    try:
        _quantizer_session("float", opset, ir_version)
    except Exception as cause:
        raise_if_out_of_memory(cause)
        return False
    return True


def _quantizer_session(dtype: str, opset: int, ir_version: int) -> Any:
    graph = f"probe ({dtype}[1] x, {dtype} s) => (uint8[1] y) {{ y = QuantizeLinear(x, s) }}"
    proto = parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["": {opset}]> {graph}')
    options = SessionSetup(config_entries={EXACT_OPTION: "1"}, optimized=False).session_options()
    return ort.InferenceSession(proto.SerializeToString(), options, providers=[CPU], enable_fallback=False)
