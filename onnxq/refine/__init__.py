"""Refinement: the techniques beyond textbook calibration.

steps.py         all the techniques, in order. Start here
refinement.py    the loop over the steps
step.py          the three shapes that a technique can take, and what each is given
layer_fit.py     the first step: rewriting the model, and fitting each layer by its own error
trials.py        scoring a candidate at the model's outputs
techniques/      one file for each technique: its constants and its arithmetic
measurements.py  the passes over the data
measuring/       what those passes collect, the sections that they run in, and each layer's harm at the outputs
rewrites/        where a rewrite can go, which one gives the least noise there, and applying it to a model
"""
