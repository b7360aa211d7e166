"""Running a model one section at a time, with the tensors that cross between sections on disk."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

from onnxq.data.batch import Batch
from onnxq.data.disk_cache import DiskList
from onnxq.graph.ir import Model
from onnxq.runtime.ort_backends import Runtime
from onnxq.runtime.parallel import run_each

Writer = Callable[[Mapping[str, Any]], None]
"""Takes the outputs of each batch, in order."""


@dataclass
class _Stored:
    """One tensor's values for every batch. A section's tensors share a file, which goes with the last of them."""

    file: DiskList[Any]
    places: dict[int, int] = field(default_factory=dict)
    """By the batch's index. An optional input may be missing from some."""


class CrossingTensors:
    """For every batch, the model's inputs and the outputs of the sections that have run."""

    def __init__(self, batches: Iterable[Batch]) -> None:
        self._batches: list[Batch] = []
        """Without their values."""
        self._tensors: dict[str, _Stored] = {}
        write = self.writer(None)
        for batch in batches:
            write(batch.feed)
            parts = [replace(part, feed={}) for part in batch.joined_from]
            self._batches.append(replace(batch, feed={}, joined_from=parts))

    def copy(self) -> "CrossingTensors":
        """One that goes on from here by itself. It shares the files so far."""
        other = copy(self)
        other._tensors = dict(self._tensors)
        return other

    def batches(self, names: Iterable[str]) -> Iterator[Batch]:
        """Each batch, with those of these tensors that it has."""
        tensors = {name: self._tensors[name] for name in names if name in self._tensors}
        for index, batch in enumerate(self._batches):
            present = {name: stored for name, stored in tensors.items() if index in stored.places}
            yield replace(batch, feed={name: stored.file[stored.places[index]] for name, stored in present.items()})

    def writer(self, wanted: Container[str] | None) -> Writer:
        """A function that keeps the `wanted` ones of a section's outputs, or all of them."""
        file: DiskList[Any] = DiskList()
        written = 0

        def write(outputs: Mapping[str, Any]) -> None:
            nonlocal written
            for name, values in outputs.items():
                if wanted is None or name in wanted:
                    self._tensors.setdefault(name, _Stored(file)).places[written] = file.append(values)
            written += 1

        return write

    def keep_only(self, names: Container[str]) -> None:
        self._tensors = {name: stored for name, stored in self._tensors.items() if name in names}

    def advance(self, section: Model, runtime: Runtime, read_later: Container[str]) -> None:
        """Run a section on all the batches, and keep only the tensors that are read later."""
        write = self.writer(read_later)
        inputs = self.batches(tensor.name for tensor in section.graph.inputs)
        for outputs in run_each(section, runtime, inputs, lambda _, outputs: outputs):
            write(outputs)
        self.keep_only(read_later)
