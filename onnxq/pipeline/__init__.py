"""The jobs from end to end: quantize, rank layers, gather statistics."""
