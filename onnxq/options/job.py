"""The facts about a job that its defaults depend on, and that decide where an option applies."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from onnxq.graph.ir import Model
from onnxq.graph.layers import QUANTIZER_OPS
from onnxq.options.recorded import recorded_options
from onnxq.storage.table import Table


@dataclass(frozen=True, kw_only=True)
class Job:
    """What is known before the model is prepared."""

    command: Literal["quantize", "sensitivity", "plan"]
    source: Model
    has_data: bool
    """Whether there are samples to calibrate on. `plan` shows what would happen with some."""
    has_eval_data: bool = False
    has_stats: bool = False
    has_budget: bool = False
    table: Table | None = None

    @cached_property
    def recorded(self) -> dict[str, Any]:
        """The options that the table was made with."""
        return {} if self.table is None else recorded_options(self.table)

    @cached_property
    def source_is_quantized(self) -> bool:
        return any(node.op in QUANTIZER_OPS for node in self.source.nodes())


@dataclass(frozen=True, kw_only=True)
class OpenScales:
    """What the plan leaves for options to decide, as neither a table nor the model's own Q/DQ has frozen it."""

    methods: Collection[str]
    """Those that choose some activation's range."""
    has_activations: bool
    has_weights: bool
    has_work: bool
    """Whether any weight is yet to be rounded, or any quantizer's range to be chosen."""
    is_finished: bool
    """Whether onnxq wrote the model for this target, and has nothing to add to it."""
