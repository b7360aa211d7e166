"""A plan and its parts. They refer to nodes and tensors by name, so a plan fits every copy of its model."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from onnxq.graph.ir import Model
from onnxq.graph.layers import Layer, as_layer
from onnxq.numerics.bounds import UNBOUNDED, Bounds
from onnxq.numerics.scale import OperandSpec
from onnxq.options.settings import Settings
from onnxq.passes.plan.selection import RangeOverride
from onnxq.targets.formats.base import LayerFormat


@dataclass(frozen=True)
class Site:
    """One input of one node."""

    node: str
    index: int


@dataclass(frozen=True)
class PlannedLayer:
    """A compute node, and why it stays float if it does."""

    name: str
    op: str
    weighted: bool
    format: str
    float_reason: str | None
    given: bool = False
    """Whether the source already quantizes an operand. Such a layer can never go back to float."""

    @property
    def is_quantized(self) -> bool:
        return self.float_reason is None


@dataclass(frozen=True)
class ScaleGroup:
    """Activations that must share one scale, and how that scale is to be chosen."""

    tensors: list[str]
    spec: OperandSpec
    method: str
    amax: float | None = None
    """A range that the user gave, which wins over `method`."""
    bounds: Bounds = UNBOUNDED
    """Limits that the graph implies for the range, whatever the samples hold."""

    @property
    def needs_statistics(self) -> bool:
        return self.amax is None and self.method != "global"

    @staticmethod
    def of(
        tensors: list[str],
        layer_format: LayerFormat,
        settings: Settings,
        override: RangeOverride,
        bounds: Bounds = UNBOUNDED,
    ) -> "ScaleGroup":
        """The group under the settings, where `override` wins. `bounds` apply only to the method "auto"."""
        method = override.method or settings.method
        bits = override.bits or settings.activation_bits
        if method != "auto" or override.amax is not None:
            bounds = UNBOUNDED
        is_asymmetric = settings.asymmetric or bounds.is_lopsided
        spec = layer_format.activation_spec(bits, is_asymmetric)
        return ScaleGroup(tensors, spec, method, override.amax, bounds)


@dataclass(frozen=True)
class Plan:
    """Which layers are quantized, where the Q/DQ pairs go, and each operand's number format and granularity."""

    layers: list[PlannedLayer]
    sites: dict[str, list[Site]]
    """Each activation that gets a Q/DQ pair, and the inputs that read it through that pair."""
    groups: list[ScaleGroup] = field(default_factory=list)
    """The same activations, grouped by the scale that they share."""
    weights: Mapping[str, OperandSpec] = field(default_factory=dict)
    """How each float weight is to be quantized, by the name of its layer."""
    embeddings: Sequence[str] = ()
    """The Gathers whose table is stored as INT8."""
    excluded: frozenset[str] = frozenset()
    """The nodes that the user wants left as they are."""
    float_inputs: Mapping[str, list[Site]] = field(default_factory=dict)
    """The inputs of the layers that quantize only their weights."""

    @cached_property
    def inputs(self) -> dict[str, list[Site]]:
        """`sites` and `float_inputs` together. These are the activations that refinement measures."""
        names = (*self.sites, *self.float_inputs)
        return {name: self.sites.get(name, []) + self.float_inputs.get(name, []) for name in names}

    @property
    def float_reasons(self) -> dict[str, str]:
        return {layer.name: layer.float_reason for layer in self.layers if layer.float_reason is not None}

    @property
    def quantized_names(self) -> frozenset[str]:
        return frozenset(layer.name for layer in self.layers if layer.is_quantized)

    def only_nodes(self, nodes: Container[str]) -> "Plan":
        """The part of the plan that concerns these nodes, such as those of one section of the model."""

        def within(inputs: Mapping[str, list[Site]]) -> dict[str, list[Site]]:
            inside = {name: [site for site in sites if site.node in nodes] for name, sites in inputs.items()}
            return {name: sites for name, sites in inside.items() if sites}

        part = replace(
            self,
            layers=[layer for layer in self.layers if layer.name in nodes],
            embeddings=[name for name in self.embeddings if name in nodes],
            float_inputs=within(self.float_inputs),
        )
        return part._with_sites(within(self.sites))

    def without_tensors(self, names: Container[str]) -> "Plan":
        """With no quantizer for these activations. Their layers stay as they are."""
        return self._with_sites({name: sites for name, sites in self.sites.items() if name not in names})

    def _with_sites(self, sites: dict[str, list[Site]]) -> "Plan":
        groups = [replace(group, tensors=[name for name in group.tensors if name in sites]) for group in self.groups]
        return replace(self, sites=sites, groups=[group for group in groups if group.tensors])

    def quantized_layers(self, model: Model) -> list[Layer]:
        nodes = model.nodes_by_name()
        return [as_layer(nodes[layer.name]) for layer in self.layers if layer.is_quantized]
