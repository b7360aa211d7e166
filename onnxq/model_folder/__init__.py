"""A folder as the model: which of its files are meant, its settings, and writing its quantized copy."""
