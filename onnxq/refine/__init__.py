"""Refinement: the techniques beyond textbook calibration, and the trials that decide which of them to keep.

refinement.py    the loop over the steps. Start here
steps.py         the steps, in order
step.py          what a step is, and what it is given
in_turn.py       the rule by which a technique's proposal is kept or dropped
trials.py        scoring a candidate at the model's outputs
techniques/      one file for each technique: its constants, its step and its arithmetic
measurements.py  the passes over the data, each made once
measuring/       what those passes collect, and each layer's harm at the outputs
rewrites/        where a rewrite can go, which one gives the least noise there, and applying it to a model
"""
