"""Options for single nodes, ops and tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from onnxq.errors import Error, quoted
from onnxq.options import validation

_SUBJECTS = ("nodes", "op", "tensor")
_KEYS = ("quantize", "format", "method", "amax", "weight_bits", "activation_bits")
"""What an override can set."""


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
        subjects = [getattr(self, key) for key in _SUBJECTS if getattr(self, key) is not None]
        if len(subjects) != 1 or not isinstance(subjects[0], str):
            raise Error(f"override: got {quoted(subjects)}, expected one name, under `nodes`, `op` or `tensor`")
        if not self.given:
            raise Error(
                f"{self.label} sets nothing. Add quantize, format, method, amax, weight_bits or activation_bits"
            )
        validation.require_valid({"after_calibration": self.after_calibration, **self.given})
        if self.format is not None and self.quantize is False:
            raise Error(f"format: {self.label} has it beside quantize = false. Drop one of the two")
        if self.after_calibration and (self.quantize is not False or self.tensor is not None):
            raise Error(f"{self.label}: after_calibration goes only with `nodes` or `op`, and quantize = false")
        if self.reason is not None and not (self.after_calibration and isinstance(self.reason, str)):
            raise Error(f"{self.label}: got the reason {self.reason!r}, expected text, and after_calibration = true")

    @property
    def given(self) -> dict[str, Any]:
        """What it sets, by name."""
        return {key: getattr(self, key) for key in _KEYS if getattr(self, key) is not None}

    @property
    def label(self) -> str:
        """How messages name it."""
        key = next(key for key in _SUBJECTS if getattr(self, key) is not None)
        return f"the override for {key} = {getattr(self, key)!r}"

    def to_json(self) -> dict[str, Any]:
        """Its fields, without those at their default."""
        given = [field.name for field in fields(self) if getattr(self, field.name) is not field.default]
        return {name: getattr(self, name) for name in given}


def override_of(entry: Any) -> Override:
    """The override that a dict or a TOML table stands for."""
    if isinstance(entry, Override):
        return entry
    if not isinstance(entry, Mapping):
        raise Error(f"override: got {entry!r}, expected a table such as {{nodes = '/head/*', quantize = false}}")
    validation.require_known_keys(entry, Override)
    return Override(**entry)
