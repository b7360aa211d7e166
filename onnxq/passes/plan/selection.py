"""Resolving the user's exclusions, inclusions and overrides to a model's nodes and tensors."""

from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from onnxq.errors import Error, nearest
from onnxq.graph.ir import Constant, Model, Node, Tensor
from onnxq.graph.layers import LAYER_OPS
from onnxq.options.override import Override
from onnxq.options.settings import Settings
from onnxq.results.summary import REVERTED


@dataclass(frozen=True)
class RangeOverride:
    """What overrides say about the range of one activation."""

    method: str | None = None
    amax: float | None = None
    bits: int | None = None

    def then(self, later: "RangeOverride") -> "RangeOverride":
        """Both overrides together, where the later one wins. A later method also cancels an earlier `amax`."""
        earlier_amax = None if later.method else self.amax
        return RangeOverride(
            method=later.method or self.method,
            amax=later.amax or earlier_amax,
            bits=later.bits or self.bits,
        )


@dataclass
class UserChoices:
    """The flags and overrides, resolved to one model's nodes and tensors."""

    nodes: dict[Node, bool] = field(default_factory=dict)
    """For each node that the user named, whether it is to be quantized."""
    tensors: dict[Tensor, bool] = field(default_factory=dict)
    """The same for each activation."""
    formats: dict[Node, str] = field(default_factory=dict)
    weight_bits: dict[str, int] = field(default_factory=dict)
    ranges: list[tuple[set[Node] | set[Tensor], RangeOverride]] = field(default_factory=list)
    """Each override in order, after its subjects: some tensors, or some nodes whose inputs it is for."""
    reverted: dict[str, str] = field(default_factory=dict)
    """The nodes that go back to float after calibration, each with the reason."""

    def includes(self, node: Node) -> bool:
        """Whether the user asked for this node to be quantized."""
        return self.nodes.get(node, False)

    def excludes(self, node: Node) -> bool:
        """Whether the user asked for this node to stay float."""
        return not self.nodes.get(node, True)


def user_choices(model: Model, settings: Settings) -> UserChoices:
    """What the settings ask of this model.

    Flags win over overrides, and a later override over an earlier one. Among flags, the narrower pattern wins.
    """
    choices = UserChoices()
    requests = (settings.overrides, settings.include, settings.exclude, settings.exclude_op, settings.quantize_tensor)
    if not any(requests):
        return choices
    index = _Index(model)
    for override in (*settings.overrides, *_flags_as_overrides(index, settings)):
        _apply(override, index, choices)
    for name in settings.quantize_tensor:
        choices.tensors[index.tensors[name]] = True
    return choices


def require_matches(model: Model, settings: Settings) -> None:
    """Refuse a pattern or a name that matches nothing, as it is likely a typing mistake."""
    index = _Index(model)
    for option, pattern in _named_patterns(settings):
        if not index.matching(pattern):
            raise Error(f"{option} {pattern!r} matches no node. The nearest names: {nearest(pattern, index.named)}")
    ops = {node.op for node in model.nodes()}
    for option, op in _named_ops(settings):
        if op not in ops:
            raise Error(f"{option} {op!r} matches no node. The nearest ops in the model: {nearest(op, ops)}")
    for option, name in named_tensors(settings):
        if name not in index.tensors:
            raise Error(f"{option} {name!r} matches no tensor. The nearest names: {nearest(name, index.tensors)}")


def only_matching(model: Model, settings: Settings) -> Settings:
    """The settings without the flags and overrides that match nothing in `model`, a part of the user's model."""
    index = _Index(model)

    def matches(override: Override) -> bool:
        return override.tensor in index.tensors or bool(index.selected_by(override))

    return replace(
        settings,
        exclude=[pattern for pattern in settings.exclude if index.matching(pattern)],
        include=[pattern for pattern in settings.include if index.matching(pattern)],
        exclude_op=[op for op in settings.exclude_op if index.of_op(op)],
        quantize_tensor=[name for name in settings.quantize_tensor if name in index.tensors],
        overrides=[override for override in settings.overrides if matches(override)],
    )


def without_flags(model: Model, settings: Settings) -> Settings:
    """The same choices as overrides alone, so that later overrides can win over them."""
    overrides = [*settings.overrides, *_flags_as_overrides(_Index(model), settings)]
    return replace(settings, overrides=overrides, include=(), exclude=(), exclude_op=())


def named_tensors(settings: Settings) -> list[tuple[str, str]]:
    """Each tensor that the user names, as the option and the tensor's name."""
    named = [("--quantize-tensor", name) for name in settings.quantize_tensor]
    named += [("override tensor", override.tensor) for override in settings.overrides if override.tensor is not None]
    return named


def _named_patterns(settings: Settings) -> list[tuple[str, str]]:
    named = [("--exclude", pattern) for pattern in settings.exclude]
    named += [("--include", pattern) for pattern in settings.include]
    named += [("override nodes", override.nodes) for override in settings.overrides if override.nodes is not None]
    return named


def _named_ops(settings: Settings) -> list[tuple[str, str]]:
    named = [("--exclude-op", op) for op in settings.exclude_op]
    named += [("override op", override.op) for override in settings.overrides if override.op is not None]
    return named


def _flags_as_overrides(index: "_Index", settings: Settings) -> list[Override]:
    """The flags from the widest to the narrowest, so that the narrowest is applied last and wins."""
    flags = [Override(nodes=pattern, quantize=True) for pattern in settings.include]
    flags += [Override(nodes=pattern, quantize=False) for pattern in settings.exclude]
    flags += [Override(op=op, quantize=False) for op in settings.exclude_op]
    return sorted(flags, key=lambda flag: len(index.selected_by(flag)), reverse=True)


def _apply(override: Override, index: "_Index", choices: UserChoices) -> None:
    range_override = RangeOverride(override.method, override.amax, override.activation_bits)
    if override.tensor is None:
        nodes = index.selected_by(override)
        choices.ranges.append((set(nodes), range_override))
        _apply_to_nodes(override, nodes, choices)
        return
    tensor = index.tensors.get(override.tensor)
    activations: set[Tensor] = set()
    if isinstance(tensor, Constant):  # a weight stands for the layers that read it
        layers = [node for node in tensor.readers if node.kind in LAYER_OPS]
        _apply_to_nodes(override, layers, choices)
    elif tensor is not None:
        activations.add(tensor)
        if override.quantize is not None:
            choices.tensors[tensor] = override.quantize
    choices.ranges.append((activations, range_override))


def _apply_to_nodes(override: Override, nodes: list[Node], choices: UserChoices) -> None:
    for node in nodes:
        if override.format is not None:
            choices.formats[node] = override.format
        if override.weight_bits is not None:
            choices.weight_bits[node.name] = override.weight_bits
        if override.after_calibration:
            choices.reverted[node.name] = override.reason or REVERTED
        elif override.quantize is not None:
            choices.nodes[node] = override.quantize
            choices.reverted.pop(node.name, None)


class _Index:
    """Finds a model's nodes by the names and ops that they had in the source."""

    def __init__(self, model: Model) -> None:
        self._all = model.nodes()
        self.named: dict[str, list[Node]] = {}
        for node in self._all:
            for name in node.aliases:
                self.named.setdefault(name, []).append(node)
        self.tensors = model.tensors()

    def selected_by(self, override: Override) -> list[Node]:
        """The nodes that an override's pattern or op selects."""
        return self.of_op(override.op) if override.nodes is None else self.matching(override.nodes)

    def matching(self, pattern: str) -> list[Node]:
        """The nodes that a glob pattern matches. An exact name comes first, since names may hold `[`, `*` or `?`."""
        if pattern in self.named:
            return self.named[pattern]
        found = []
        for name, nodes in self.named.items():
            if fnmatchcase(name, pattern):
                found += nodes
        return list(dict.fromkeys(found))

    def of_op(self, op: str | None) -> list[Node]:
        return [node for node in self._all if op in (node.op, node.source_op)]
