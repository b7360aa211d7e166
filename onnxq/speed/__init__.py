"""Timing one model against another, in onnxruntime or as TensorRT engines. Only names are here, for `--help`."""

JUDGING_RUNTIMES = ("onnxruntime", "tensorrt")
"""What `compare` and `--tune` can use. trtexec starts anew for each run, which is too slow for those."""
RUNTIMES = (*JUDGING_RUNTIMES, "trtexec")
"""What `bench` can time models in."""
