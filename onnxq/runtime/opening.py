"""Opening the user's data for one model. It lies in `runtime` because fitting data to a model may need a run of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from onnxq.data.base import ModelAccess, Source
from onnxq.data.batch import RawFeed
from onnxq.data.dims import GivenDims, axis_ranges
from onnxq.data.options import Data, as_tuple
from onnxq.data.samples import Reopen, Samples
from onnxq.data.sources import open_source
from onnxq.data.state import State, state_for_feed
from onnxq.errors import Error
from onnxq.graph.ir import Model
from onnxq.graph.state import named_state
from onnxq.runtime.batch_axis import rows_are_samples
from onnxq.runtime.ort_backends import Runtime
from onnxq.runtime.stepping import SteppedSamples

_IDLE_DIM = "--dim does nothing here: it sets no size in a state, and nothing is built or written for TensorRT"


def open_samples(
    data: Any, model: Model, runtime: Runtime, repeated: bool, ignored: Sequence[Path] = (), *, builds: bool = False
) -> Samples:
    """The user's data, fitted to a model's inputs. If the data leaves out the model's state, FP32 runs to make it.

    `repeated` says that the samples will be read more than once. `ignored` are files, such as the labels, that may lie
    in a folder of samples. `builds` says that their shapes go into a build for TensorRT.
    """
    if not isinstance(data, Data):
        data = Data(data)
    declared = axis_ranges(model, data.dim)
    named = named_state(model, as_tuple(data.state))
    access = ModelAccess(model, named, accepts=_trial(model, runtime, data.dim))
    source = open_source(data, model.graph.inputs, ignored, access)
    needs_whole_model = source.state is not None
    source, state = _find_state(source, model, named)
    if data.has_image_options and source.kind != "images":
        raise Error(
            "data: got --preprocess, --size, --mean, --std or --bgr, expected those only with a folder of images"
        )
    if data.preprocessor is not None and source.kind not in ("images", "audio"):
        raise Error("data: got --preprocessor, expected it only with a folder of images or of clips. Drop it")

    reopen = None
    if needs_whole_model or state.pairs:
        reopen = partial(open_samples, model=model, runtime=runtime, repeated=False, ignored=ignored)
    sizes_state = any(name in state.pairs and low == high for (name, _), (low, high) in declared.items())
    if declared and not builds and not sizes_state:
        source = replace(source, notes=[*source.notes, _IDLE_DIM])
    samples = _samples(data, source, state, model, runtime, repeated=repeated, reopen=reopen)
    samples.profile.declared = declared
    return samples


def _find_state(source: Source, model: Model, named: Mapping[str, str]) -> tuple[Source, State]:
    """The model's state. Finding it may read the first feed, so a source that still starts with that comes too."""
    if source.state is not None:
        return source, source.state
    has_several_of_each = len(model.graph.inputs) > 1 and len(model.graph.outputs) > 1
    may_have_state = has_several_of_each and source.kind != "images"
    if not named and not may_have_state:
        return source, State()
    feeds = source.feeds()
    head = list(islice(feeds, 1))
    if not source.repeats:
        source = replace(source, feeds=partial(chain, head, feeds))
    if not head:
        return source, State()
    return source, state_for_feed(head[0], model, named)


def _samples(
    data: Data,
    source: Source,
    state: State,
    model: Model,
    runtime: Runtime,
    *,
    repeated: bool,
    reopen: Reopen | None,
) -> Samples:
    if state.pairs:
        return SteppedSamples(data, source, model, runtime, state, reopen=reopen)
    row_test = partial(rows_are_samples, model, runtime)
    return Samples(data, source, model.graph.inputs, row_test=row_test, repeated=repeated, reopen=reopen)


def _trial(model: Model, runtime: Runtime, dim: GivenDims) -> Callable[[Sequence[RawFeed], State], bool]:
    """A test of whether the model runs on some feeds. It opens the model when first called."""
    open_once = cache(lambda: runtime.open(model, optimized=False))

    def accepts(feeds: Sequence[RawFeed], state: State) -> bool:
        source = Source(partial(iter, feeds), repeats=True)
        try:
            for batch in _samples(Data(feeds, dim=dim), source, state, model, runtime, repeated=False, reopen=None):
                open_once().run(batch.feed)
        except Error:
            return False
        return True

    return accepts
