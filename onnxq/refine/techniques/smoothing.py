"""Smoothing and centring: a factor and a shift for each channel of a layer's input, which the layer undoes.

Every region takes its best static form. The other rewrites build on those forms too, so their arithmetic and constants
are in `rewrites/static_forms.py`, and for weights in blocks in `rewrites/block_forms.py`.
"""

from onnxq.refine.rewrites.choice import RewriteChoice
from onnxq.refine.step import RewriteTechnique
from onnxq.storage.table import Rewrite


def _choose(choice: RewriteChoice) -> list[Rewrite]:
    return choice.rewrites([forms.static for forms in choice.regions])


TECHNIQUE = RewriteTechnique("smoothing and centring", _choose)
