"""What it takes to run a model, whichever runtime does it.

A new runtime is a file with a `Backend` and its `Runner`, as `trtexec_backend.py` is. An `Evaluator` can then judge
models on it. For `bench` to time them there, it also needs a place in `speed/builders.py`.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from onnxq.data.batch import Batch
from onnxq.graph.ir import Model

Feed = Mapping[str, Any]


@dataclass(frozen=True)
class TimedRun:
    """What an engine gave for one feed."""

    milliseconds: float
    """The time on the GPU, without copies to or from it."""
    outputs: dict[str, Any]
    includes_launches: bool = False
    """Whether the engine could not run as a CUDA graph, so that launching its kernels counts too."""


class Runner(Protocol):
    """A model that is ready to run."""

    def run(self, feed: Feed, origin: str = "a sample") -> dict[str, Any]:
        """The outputs by name. `origin` says where the feed is from, for the message if the run fails."""


class TimedRunner(Runner, Protocol):
    """An engine, which times itself on the GPU."""

    def timed_run(self, feed: Feed) -> TimedRun:
        """Its time and its outputs for one feed."""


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
