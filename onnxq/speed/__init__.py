"""Timing one model against another, in onnxruntime or as TensorRT engines."""

RUNTIMES = ("onnxruntime", "trtexec")
"""What `bench` can time models in. Each has a timer in `pipeline/bench.py`. Only names are here, for `--help`."""
