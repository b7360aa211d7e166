"""Searches over which layers stay float: for a budget, for speed and for FP16, and the ranking of layers by harm."""
