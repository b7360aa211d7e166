"""Finding a model's state: the inputs that the data leaves out, because the outputs of the step before feed them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from onnxq.data.batch import LABELS_KEY, RawFeed
from onnxq.data.decoding import decoder_inputs
from onnxq.data.token_inputs import TokenInputs
from onnxq.errors import Error, quoted
from onnxq.graph.ir import Model, Tensor
from onnxq.graph.state import likely_state


@dataclass(frozen=True)
class State:
    """The inputs that onnxq makes for a model in each step."""

    pairs: Mapping[str, str] = field(default_factory=dict)
    """The inputs that are fed from the step before, each with its output. It is empty for a model without state."""
    tokens: TokenInputs | None = None
    """For a decoder, its ids and the inputs that are made from them."""


def state_for_feed(raw: RawFeed, model: Model, named: Mapping[str, str]) -> State:
    """The state that the user's first feed leaves out. `named` is the state that the user named."""
    unpaired = inputs_without(model, named)
    given = raw.values
    if not isinstance(given, Mapping):
        given = {tensor.name: values for tensor, values in zip(unpaired, given, strict=False)}
    if both := [name for name in named if name in given]:
        raise Error(f"{raw.origin}: got {quoted(both, 3)}, which --state would make. Drop it from the data, or --state")

    tokens = TokenInputs.among(unpaired)
    if tokens is not None and tokens.ids.name not in given:
        tokens = None
    needed = unpaired if tokens is None else tokens.others(unpaired)
    missing = [tensor for tensor in needed if tensor.name not in given]

    # A key that is no input is more likely misspelt than spare, and gets that message later.
    known_keys = {LABELS_KEY, *(tensor.name for tensor in unpaired)}
    pairs = dict(named)
    if known_keys.issuperset(given):
        pairs |= likely_state(model, missing, named.values())
    if not pairs:
        return State()
    _require_paired(missing, pairs, raw.origin)
    if tokens is None:
        return State(pairs)
    return State(pairs, decoder_inputs(tokens, inputs_without(model, pairs), given))


def state_for_texts(tokens: TokenInputs, model: Model, named: Mapping[str, str]) -> State:
    """The state of a model that is given texts: every input that cannot be made from the tokens."""
    missing = tokens.others(inputs_without(model, named))
    pairs = dict(named) | likely_state(model, missing, named.values())
    _require_paired(missing, pairs, "the texts")
    return State(pairs, tokens)


def inputs_without(model: Model, names: Collection[str]) -> list[Tensor]:
    """The model's inputs, except those with these names."""
    return [tensor for tensor in model.graph.inputs if tensor.name not in names]


def _require_paired(missing: Sequence[Tensor], paired: Collection[str], origin: str) -> None:
    if unpaired := [tensor.name for tensor in missing if tensor.name not in paired]:
        raise Error(
            f"{origin}: got no values for {quoted(unpaired, 3)}, and no one output is sure to feed it. If it is state, "
            "pair it with --state INPUT=OUTPUT. Otherwise give arrays that hold it"
        )
