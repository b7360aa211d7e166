"""Running jobs in this process. `cluster` has the form that runs them on Dask's workers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from typing_extensions import Self

from onnxq.data.batch import Batch
from onnxq.data.samples import Samples, Selection
from onnxq.runtime.ort_backends import Runtime


class Mergeable(Protocol):
    """A result that can take in another one, of other samples."""

    def merge(self, other: Self) -> None: ...


Merged = TypeVar("Merged", bound=Mergeable)
Job = Callable[[Iterable[Batch], Runtime], Merged]
"""One pass over some batches."""
SharedTask = Callable[[Any, Any, Runtime], Any]
"""Takes what all shares have in common, one share of the work, and the runtime."""


@dataclass(frozen=True)
class Executor:
    """Where the long jobs run: passes over the samples, and the ranking of layers."""

    runtime: Runtime = field(default_factory=Runtime)

    @property
    def task_count(self) -> int:
        """How many shares to divide work into."""
        return 1

    def run_pass(self, job: Job[Merged], samples: Samples, selection: Selection) -> Merged:
        """The result of a job over the selected samples."""
        return job(samples.batched(samples.selected(selection)), self.runtime)

    def map(self, task: SharedTask, shared: Any, shares: Sequence[Any]) -> Iterator[Any]:
        """The task's result for each share, in order."""
        return (task(shared, share, self.runtime) for share in shares)


@dataclass(frozen=True)
class CalibrationData:
    """The samples that calibrate, and the executor that runs passes over them."""

    samples: Samples
    selection: Selection
    executor: Executor

    def batch_count(self) -> int:
        """About how many batches a pass reads, before any are joined. It is exact unless the model has state."""
        runs = self.samples.run_count()
        calibrating_runs = runs - len(self.selection.without)
        return self.samples.batch_count() * calibrating_runs // runs

    def batches(self) -> Iterator[Batch]:
        """For a pass in this process."""
        return self.samples.batched(self.samples.selected(self.selection))

    def run_pass(self, job: Job[Merged]) -> Merged:
        return self.executor.run_pass(job, self.samples, self.selection)
