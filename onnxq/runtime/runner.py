"""What it takes to run a model, whichever runtime does it.

A new runtime is a file with a `Backend` and its `Runner`, as `trtexec_backend.py` is. An `Evaluator` can then judge
models on it. For `bench` to time them there, it also needs a timer in `pipeline/bench.py`.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

from onnxq.data.batch import Batch
from onnxq.graph.ir import Model

Feed = Mapping[str, Any]


class Runner(Protocol):
    """A model that is ready to run."""

    def run(self, feed: Feed, origin: str = "a sample") -> dict[str, Any]:
        """The outputs by name. `origin` says where the feed is from, for the message if the run fails."""


class Backend(Protocol):
    """One way to run models: with exact arithmetic, in a plain onnxruntime session, or as TensorRT engines."""

    @property
    def is_simulation(self) -> bool:
        """Whether it only stands in for the runtime that a user deploys on.

        A simulation may be given an edited model, which returns inner tensors or follows FP32's discrete choices.
        The real thing gets the model as it is, because any edit would change what it fuses and how it rounds.
        """

    def open(self, model: Model) -> Runner:
        """Load or build a model. One that the backend cannot take is refused with an `Error`."""


def run_batches(runner: Runner, batches: Iterable[Batch]) -> Iterator[dict[str, Any]]:
    """The outputs for each batch. A batch runs only when its outputs are drawn."""
    for batch in batches:
        yield runner.run(batch.feed, batch.label)
