"""The values of `--task`, apart from the tasks so that `onnxq --help` imports nothing heavy."""

TASK_NAMES = ("auto", "raw", "classify", "segment", "detect", "embed", "language", "generate", "ctc", "span", "rank")
