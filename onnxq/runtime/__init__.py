"""Running models: onnxruntime sessions, the executors of long jobs, and TensorRT's builder."""
