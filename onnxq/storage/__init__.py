"""What onnxq writes beside and inside a model."""
