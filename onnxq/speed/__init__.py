"""Timing one model against another, in onnxruntime or as TensorRT engines."""
