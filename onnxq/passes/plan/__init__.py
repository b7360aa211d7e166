"""Deciding what is quantized and how. This needs no data.

Start with `make.py`, which takes these steps in order:

- `selection.py` resolves the user's exclusions, inclusions and overrides to nodes and tensors.
- `mixtures.py` gives each layer its format.
- `layers.py` decides which layers are quantized, and why the others stay float.
- `placement.py` decides which inputs get a Q/DQ pair.
- `scale_groups.py` groups the activations that must share a scale.

The result is a `Plan`, from `types.py`. `requirements.py` refuses a plan that does not do what the user asked for.
"""

from onnxq.passes.plan.make import make_plan
from onnxq.passes.plan.requirements import require_effect, require_quantized
from onnxq.passes.plan.types import Plan, PlannedLayer, ScaleGroup, Site

__all__ = ["Plan", "PlannedLayer", "ScaleGroup", "Site", "make_plan", "require_effect", "require_quantized"]
