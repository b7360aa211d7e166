"""What a plan must respect besides the target's own rules."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from onnxq.passes.plan.selection import UserChoices
from onnxq.passes.plan.types import Plan

Reasons = Mapping[str, str]
"""Names of layers or tensors, each with the reason that the summary shows for it."""


@dataclass(frozen=True)
class Constraints:
    """The user's choices, and what earlier stages have ruled out."""

    choices: UserChoices
    kept_float: Reasons
    """The layers and embedding lookups to leave in float."""
    unusable: Reasons
    """The tensors that can have no scale."""
    within: Plan | None
    """An earlier plan. The new one quantizes no tensor that this does not, so it needs no new scales."""

    @cached_property
    def quantized_before(self) -> set[str]:
        """The layers that the earlier plan quantized."""
        if self.within is None:
            return set()
        return {layer.name for layer in self.within.layers if layer.is_quantized}

    def allows_scale(self, tensor: str) -> bool:
        """Whether an activation may be quantized."""
        if tensor in self.unusable:
            return False
        return self.within is None or tensor in self.within.sites
