"""Running models: the backends that open them, the executors of long jobs, and TensorRT's builder."""
