"""Samples from files, folders and Python objects, fitted to a model's inputs.

`sources` finds the source that can read the user's data, which yields the arrays as they were given. `fitting` matches
those to the model's inputs, `layout` divides them into samples, and `samples` streams them as batches.
"""
