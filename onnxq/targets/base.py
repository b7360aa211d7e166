"""What a target must tell the passes and `check`."""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import ClassVar

from onnxq.graph.ir import Model, Node, Tensor
from onnxq.graph.layers import COMMUTING_OPS, Layer
from onnxq.numerics.arrays import Array
from onnxq.results.findings import Finding, error
from onnxq.targets.formats.base import LayerFormat


class Target(ABC):
    """One runtime's rules: the formats that it runs layers in, and what it refuses."""

    name: str
    formats: ClassVar[Mapping[str, LayerFormat]]
    opsets: range
    """The opsets that it reads."""
    least_written_opset: int
    remainders: tuple[str, ...]
    """The types allowed for what is not quantized, default first."""
    weight_forms: tuple[str, ...]
    """How weights may be stored, default first."""
    is_tensorrt = False
    """Whether `check --build` applies."""
    needs_symmetric_scales = False
    fuses_pointwise_ops = False
    """Whether a Mul and an Add after a SiLU cost it no further kernel."""
    runs_node_by_node = False
    """Whether each node is a kernel of its own, so that every added Mul or Add costs a pass over its tensor."""
    quantizes_bias = False
    """Whether a bias is stored as int32, with the product of the input's and the weight's scales."""
    quantizes_outputs = False
    """Whether an integer kernel needs its output quantized for every reader, also for an excluded one."""
    quantizes_tables = False
    """Whether embedding tables are stored as INT8."""
    scale_preserving_ops: tuple[str, ...] = COMMUTING_OPS
    """The ops through which it moves a Q upstream."""

    def require_integers(self, asymmetric: bool, weight_bits: int, activation_bits: int) -> None:  # noqa: B027
        """Refuse the kinds of INT8 that it cannot run."""

    def refuses(self, node: Node) -> Finding | None:
        """The error for an op that it does not take."""
        return None

    def op_findings(self, node: Node) -> Iterable[Finding]:
        """What it cannot read in a node, whether or not that is quantized."""
        return ()

    def quantizer_findings(self, node: Node, scale: Array) -> Iterable[Finding]:
        """What it refuses in a Q or a DQ, beyond the rules that hold for every target."""
        return ()

    def weight_axis_findings(self, layer: Layer, axis: int, rank: int) -> Iterator[Finding]:
        """What is wrong with a weight that has a scale for each index of `axis`."""
        wanted = layer.output_axis(rank)
        if axis != wanted:
            message = f"its weight has scales along axis {axis}, expected {wanted}, the output channels"
            yield error("weight-axis", layer.node, message, "Quantize the weight along that axis")

    @abstractmethod
    def fusion_findings(self, model: Model) -> Iterator[Finding]:
        """The pairs that it would not fuse into a fast and exact kernel."""

    def affords_per_token_scales(self, model: Model) -> bool:
        """Whether their added nodes cost little in this model."""
        return True

    def constants_of_one_branch(self, model: Model) -> Container[Tensor]:
        """The constants that no other branch of an If may read too."""
        return ()

    def hardware_for(self, formats: Iterable[str | None]) -> list[str]:
        """A sentence for each of these formats that only some hardware runs."""
        return []

    @abstractmethod
    def usage(self, path: Path, model: Model) -> list[str]:
        """The lines that tell the user how to deploy a saved model."""
