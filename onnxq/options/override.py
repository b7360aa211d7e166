"""Options for single nodes, ops and tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from onnxq.errors import Error, quoted
from onnxq.options import validation
from onnxq.targets.formats import FORMATS

METHODS = ("auto", "kl", "percentile", "mse", "max", "global")


@dataclass(frozen=True, kw_only=True)
class Override:
    """Settings for the nodes that match a pattern, for every node of an op, or for one tensor."""

    nodes: str | None = None
    op: str | None = None
    tensor: str | None = None
    quantize: bool | None = None
    format: str | None = None
    method: str | None = None
    amax: float | None = None
    weight_bits: int | None = None
    activation_bits: int | None = None
    after_calibration: bool = False
    """With `quantize = false`: every other scale is chosen as if these nodes were quantized."""
    reason: str | None = None
    """With `after_calibration`: why, for the summary. By default it is a budget."""

    def __post_init__(self) -> None:
        validation.make_plain(self)
        subjects = [value for value in (self.nodes, self.op, self.tensor) if value is not None]
        if len(subjects) != 1 or not isinstance(subjects[0], str):
            raise Error(f"override: got {quoted(subjects)}, expected one name, under `nodes`, `op` or `tensor`")
        settings = (self.quantize, self.format, self.method, self.amax, self.weight_bits, self.activation_bits)
        if all(value is None for value in settings):
            raise Error(
                f"{self.label} sets nothing. Add quantize, format, method, amax, weight_bits or activation_bits"
            )
        validation.require_switch("after_calibration", self.after_calibration)
        if self.quantize is not None:
            validation.require_switch("quantize", self.quantize)
        if self.format is not None:
            validation.require_choice("format", self.format, FORMATS)
            if self.quantize is False:
                raise Error(f"format: {self.label} has it beside quantize = false. Drop one of the two")
        if self.method is not None:
            validation.require_choice("method", self.method, METHODS)
        if self.amax is not None:
            validation.require_range("amax", self.amax)
        for option in ("weight_bits", "activation_bits"):
            if getattr(self, option) is not None:
                validation.require_bits(option, getattr(self, option))
        if self.after_calibration and (self.quantize is not False or self.tensor is not None):
            raise Error(f"{self.label}: after_calibration goes only with `nodes` or `op`, and quantize = false")
        if self.reason is not None and not (self.after_calibration and isinstance(self.reason, str)):
            raise Error(f"{self.label}: got the reason {self.reason!r}, expected text, and after_calibration = true")

    @property
    def label(self) -> str:
        key = next(key for key in ("nodes", "op", "tensor") if getattr(self, key) is not None)
        return f"the override for {key} = {getattr(self, key)!r}"


def override_of(entry: Any) -> Override:
    """The override that a dict or a TOML table stands for."""
    if isinstance(entry, Override):
        return entry
    if not isinstance(entry, Mapping):
        raise Error(f"override: got {entry!r}, expected a table such as {{nodes = '/head/*', quantize = false}}")
    validation.require_known_keys(entry, Override)
    return Override(**entry)
