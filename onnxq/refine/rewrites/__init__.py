"""Choosing rewrites: changes that keep a float model's outputs the same and make a layer's input easier to quantize.

`regions.py` finds where one can go. The `*_forms.py` files each find the best *form* of one kind for a region, by the
noise that `pricing.py` predicts. `choice.py` gathers those for the techniques that rewrite.
"""
