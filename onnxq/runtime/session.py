"""The former home of these names. Import them from the modules below."""

from onnxq.runtime.ort_backends import Runtime
from onnxq.runtime.ort_session import Session
from onnxq.runtime.ort_versions import highest_ir_version, highest_opset

__all__ = ["Runtime", "Session", "highest_ir_version", "highest_opset"]
