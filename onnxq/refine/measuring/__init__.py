"""Measuring a model on the data: statistics, the positions that count, and how much each layer harms the outputs."""
