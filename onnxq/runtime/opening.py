"""Opening the user's data for one model."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from onnxq.data.batch import RawFeed
from onnxq.data.decoding import decoder_inputs
from onnxq.data.numpy_files import LABELS_KEY
from onnxq.data.options import Data, as_tuple
from onnxq.data.samples import Samples
from onnxq.data.sources import Source, open_source
from onnxq.data.text import open_texts
from onnxq.data.token_inputs import TokenInputs
from onnxq.errors import Error, quoted
from onnxq.graph.ir import Model
from onnxq.graph.state import likely_state, named_state
from onnxq.runtime.batch_axis import rows_are_samples
from onnxq.runtime.session import Runtime
from onnxq.runtime.stepping import State, SteppedSamples


def open_samples(data: Any, model: Model, runtime: Runtime, repeated: bool, ignored: Sequence[Path] = ()) -> Samples:
    """The user's data, fitted to a model's inputs. Where it leaves out the model's state, that is made."""
    data = data if isinstance(data, Data) else Data(data)
    named = named_state(model, as_tuple(data.state))
    if data.tokenizer is None:
        source, state = _open_arrays(data, model, named, ignored)
    else:
        source, state = _open_texts(data, model, named, runtime)
    if data.has_image_options and not source.holds_images:
        raise Error(
            "data: got --preprocess, --size, --mean, --std or --bgr, expected those only with a folder of images"
        )
    samples = _samples(data, source, state, model, runtime, repeated)
    if state.pairs or data.tokenizer is not None:
        samples.reopen = partial(open_samples, model=model, runtime=runtime, repeated=False, ignored=ignored)
    return samples


def _samples(data: Data, source: Source, state: State, model: Model, runtime: Runtime, repeated: bool) -> Samples:
    if state.pairs:
        return SteppedSamples(data, source, model, runtime, state)
    return Samples(data, source, model.graph.inputs, partial(rows_are_samples, model, runtime), repeated)


def _open_arrays(data: Data, model: Model, named: dict[str, str], ignored: Sequence[Path]) -> tuple[Source, State]:
    source = open_source(data, model.graph.inputs, ignored)
    may_have_state = len(model.graph.inputs) > 1 and len(model.graph.outputs) > 1 and not source.holds_images
    if not named and not may_have_state:
        return source, State({})
    feeds = source.feeds()
    head = list(islice(feeds, 1))
    if not source.repeats:
        source = replace(source, feeds=partial(chain, head, feeds))
    return source, _state_for(head[0], model, named) if head else State({})


def _state_for(raw: RawFeed, model: Model, named: dict[str, str]) -> State:
    """The state that a feed lacks, and the inputs to make from its ids if it has any."""
    unpaired = [tensor for tensor in model.graph.inputs if tensor.name not in named]
    given = raw.values
    if not isinstance(given, Mapping):
        given = {tensor.name: values for tensor, values in zip(unpaired, given, strict=False)}
    if both := [name for name in named if name in given]:
        raise Error(f"{raw.origin}: got {quoted(both, 3)}, which --state would make. Drop it from the data, or --state")
    tokens = TokenInputs.among(unpaired)
    if tokens is not None and tokens.ids.name not in given:
        tokens = None
    missing = [x for x in (tokens.others(unpaired) if tokens else unpaired) if x.name not in given]
    # A key that is no input is more likely misspelt than spare, and gets that message later.
    is_misspelt = not set(given) <= {LABELS_KEY, *(tensor.name for tensor in unpaired)}
    pairs = named if is_misspelt else named | likely_state(model, missing, named.values())
    if not pairs:
        return State({})
    _require_paired([tensor.name for tensor in missing], pairs, raw.origin)
    stepped = [tensor for tensor in unpaired if tensor.name not in pairs]
    return State(pairs, decoder_inputs(tokens, stepped, given) if tokens else None)


def _open_texts(data: Data, model: Model, named: dict[str, str], runtime: Runtime) -> tuple[Source, State]:
    unpaired = [tensor for tensor in model.graph.inputs if tensor.name not in named]
    if (tokens := TokenInputs.among(unpaired)) is None:
        raise Error(
            f"got texts, and the model's inputs are {quoted(x.name for x in unpaired)}, expected one of "
            "integers as [batch, tokens]. Give arrays instead"
        )
    missing = tokens.others(unpaired)
    state = State(named | likely_state(model, missing, named.values()), tokens)
    _require_paired([tensor.name for tensor in missing], state.pairs, "the texts")
    session = cache(lambda: runtime.open(model, optimized=False))

    def runs(feeds: Sequence[RawFeed]) -> bool:
        try:
            for batch in _samples(Data(feeds), Source(lambda: iter(feeds), True), state, model, runtime, False):
                session().run(batch.feed)
        except Error:
            return False
        return True

    return open_texts(data, tokens, runs, is_stepped=bool(state.pairs)), state


def _require_paired(missing: Sequence[str], paired: Collection[str], origin: str) -> None:
    if rest := [name for name in missing if name not in paired]:
        raise Error(
            f"{origin}: got no values for {quoted(rest, 3)}, and no one output is sure to feed it. If it is state, "
            "pair it with --state INPUT=OUTPUT. Otherwise give arrays that hold it"
        )
