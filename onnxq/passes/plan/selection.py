"""Which nodes and tensors the user's exclusions, inclusions and overrides mean."""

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
    """What overrides say about one activation."""

    method: str | None = None
    amax: float | None = None
    bits: int | None = None

    def then(self, later: "RangeOverride") -> "RangeOverride":
        amax = later.amax or (None if later.method else self.amax)
        return RangeOverride(later.method or self.method, amax, later.bits or self.bits)


@dataclass
class UserChoices:
    """The recipe's flags and overrides, resolved to one model's nodes and tensors."""

    nodes: dict[Node, bool] = field(default_factory=dict)
    """Whether each node that the user named is to be quantized."""
    tensors: dict[Tensor, bool] = field(default_factory=dict)
    formats: dict[Node, str] = field(default_factory=dict)
    weight_bits: dict[str, int] = field(default_factory=dict)
    ranges: list[tuple[set[Node] | set[Tensor], RangeOverride]] = field(default_factory=list)
    """For these tensors, or for the inputs of these nodes, in the recipe's order."""
    reverted: dict[str, str] = field(default_factory=dict)
    """The nodes that go back to float once all is calibrated, each with the reason."""


def require_matches(model: Model, settings: Settings) -> None:
    """Refuse a pattern or a name that matches nothing, as it is a typing mistake."""
    index = _Index(model)
    ops = {node.op for node in model.nodes()}
    patterns = [("--exclude", x) for x in settings.exclude] + [("--include", x) for x in settings.include]
    for option, pattern in patterns + [("override nodes", x.nodes) for x in settings.overrides if x.nodes is not None]:
        if not index.nodes(pattern):
            raise Error(f"{option} {pattern!r} matches no node. The nearest names: {nearest(pattern, index.named)}")
    named_ops = [("--exclude-op", op) for op in settings.exclude_op]
    for option, op in named_ops + [("override op", x.op) for x in settings.overrides if x.op is not None]:
        if op not in ops:
            raise Error(f"{option} {op!r} matches no node. The nearest ops in the model: {nearest(op, ops)}")
    for option, name in named_tensors(settings):
        if name not in index.tensors:
            raise Error(f"{option} {name!r} matches no tensor. The nearest names: {nearest(name, index.tensors)}")


def only_matching(model: Model, settings: Settings) -> Settings:
    """The recipe without the entries that match nothing in this model, which is a part of the user's."""
    index = _Index(model)

    def matches(one: Override) -> bool:
        return one.tensor in index.tensors or bool(index.of_op(one.op) if one.nodes is None else index.nodes(one.nodes))

    return replace(
        settings,
        exclude=list(filter(index.nodes, settings.exclude)),
        include=list(filter(index.nodes, settings.include)),
        exclude_op=list(filter(index.of_op, settings.exclude_op)),
        quantize_tensor=[name for name in settings.quantize_tensor if name in index.tensors],
        overrides=list(filter(matches, settings.overrides)),
    )


def named_tensors(settings: Settings) -> list[tuple[str, str]]:
    """Each tensor that the recipe names, after the option that names it."""
    named = [("override tensor", x.tensor) for x in settings.overrides if x.tensor is not None]
    return [("--quantize-tensor", name) for name in settings.quantize_tensor] + named


def user_choices(model: Model, settings: Settings) -> UserChoices:
    """What the recipe asks of this model.

    Flags win over overrides, and a later override over an earlier one. Among flags, the narrower pattern wins.
    """
    choices = UserChoices()
    if not (
        settings.overrides or settings.include or settings.exclude or settings.exclude_op or settings.quantize_tensor
    ):
        return choices
    index = _Index(model)
    for override in (*settings.overrides, *_flags_as_overrides(index, settings)):
        _apply(override, index, choices)
    choices.tensors |= {index.tensors[name]: True for name in settings.quantize_tensor}
    return choices


def without_flags(model: Model, settings: Settings) -> Settings:
    """The same choices as overrides alone, so that later overrides can win over them."""
    overrides = [*settings.overrides, *_flags_as_overrides(_Index(model), settings)]
    return replace(settings, overrides=overrides, include=(), exclude=(), exclude_op=())


def _flags_as_overrides(index: "_Index", settings: Settings) -> list[Override]:
    flags = [Override(nodes=pattern, quantize=True) for pattern in settings.include]
    flags += [Override(nodes=pattern, quantize=False) for pattern in settings.exclude]
    flags += [Override(op=op, quantize=False) for op in settings.exclude_op]
    return sorted(flags, key=lambda x: -len(index.of_op(x.op) if x.nodes is None else index.nodes(x.nodes)))


def _apply(override: Override, index: "_Index", choices: UserChoices) -> None:
    wanted = RangeOverride(override.method, override.amax, override.activation_bits)
    if override.tensor is not None:
        tensors = [index.tensors[override.tensor]] if override.tensor in index.tensors else []
        activations = {tensor for tensor in tensors if not isinstance(tensor, Constant)}
        choices.ranges.append((activations, wanted))
        choices.tensors |= dict.fromkeys(activations, override.quantize) if override.quantize is not None else {}
        # A weight stands for the layers that read it.
        nodes = [x for tensor in tensors if tensor not in activations for x in tensor.readers if x.kind in LAYER_OPS]
    else:
        nodes = index.of_op(override.op) if override.nodes is None else index.nodes(override.nodes)
        choices.ranges.append((set(nodes), wanted))
    if override.format is not None:
        choices.formats |= dict.fromkeys(nodes, override.format)
    if override.weight_bits is not None:
        choices.weight_bits |= {node.name: override.weight_bits for node in nodes}
    if override.after_calibration:
        choices.reverted |= {node.name: override.reason or REVERTED for node in nodes}
    elif override.quantize is not None:
        choices.nodes |= dict.fromkeys(nodes, override.quantize)
        for node in nodes:
            choices.reverted.pop(node.name, None)


class _Index:
    def __init__(self, model: Model) -> None:
        self._all = model.nodes()
        self.named: dict[str, list[Node]] = {}
        for node in self._all:
            for name in node.aliases:
                self.named.setdefault(name, []).append(node)
        self.tensors = model.tensors()

    def nodes(self, pattern: str) -> list[Node]:
        """An exact name comes first, since names may hold `[`, `*` or `?`."""
        if pattern in self.named:
            return self.named[pattern]
        found = (node for name, nodes in self.named.items() if fnmatchcase(name, pattern) for node in nodes)
        return list(dict.fromkeys(found))

    def of_op(self, op: str | None) -> list[Node]:
        return [node for node in self._all if op in (node.op, node.source_op)]
