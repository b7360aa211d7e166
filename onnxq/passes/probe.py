"""A copy of a model that also returns inner tensors."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from onnxq.data.batch import Batch
from onnxq.graph.ir import Graph, Model, Tensor
from onnxq.graph.taps import run_early, tap
from onnxq.progress import bar
from onnxq.runtime.ort_backends import Runtime
from onnxq.runtime.parallel import Result, run_each


class Probe:
    """A copy of a model that returns the tensors which are watched."""

    def __init__(self, model: Model) -> None:
        self.model = model.copy()
        self.tensors = self.model.tensors()
        self.nodes = self.model.nodes_by_name()
        self.has_measuring_nodes = False
        """Whether nodes were added that reduce inner tensors, which should be freed as soon as those have run."""
        self._outputs: dict[Any, str] = {}

    def watch(self, key: Any, tensor: Tensor, graph: Graph | None = None) -> None:
        """Return `tensor` under a key of the caller's choice, whenever `graph` runs."""
        self._outputs[key] = tap(self.model, tensor, graph or self.model.graph)

    def watch_outputs(self) -> None:
        """Return the model's outputs so far under their own names."""
        self._outputs |= {tensor.name: tensor.name for tensor in self.model.graph.outputs}

    def picked(self, values: Mapping[str, Any]) -> dict[Any, Any]:
        """The watched tensors among the outputs of one run."""
        return {key: values[name] for key, name in self._outputs.items()}

    def home(self, name: str, readers: Iterable[str] = ()) -> Graph:
        """The graph in which to watch a tensor.

        If all its readers are in one graph, it is that one, so that a branch never taken yields nothing. Otherwise it
        is the graph that makes the tensor.
        """
        graphs = {self.nodes[reader].graph for reader in readers}
        if len(graphs) == 1:
            return graphs.pop()
        tensor = self.tensors[name]
        if tensor.producer is not None:
            return tensor.producer.graph
        return next(graph for graph in self.model.graphs() if tensor in graph.inputs)

    def stream(
        self, batches: Iterable[Batch], runtime: Runtime, title: str, optimized: bool = True
    ) -> Iterator[tuple[Batch, dict[Any, Any]]]:
        """Each batch with its watched tensors. Their dict is emptied when the next batch is drawn."""
        runner = runtime.open(self.model, optimized)
        with bar(title, "samples") as progress:
            for batch in batches:
                values = runner.run(batch.feed, batch.label)
                watched = self.picked(values)
                del values
                yield batch, watched
                watched.clear()  # or two batches of activations would be alive at once
                progress.update(batch.count)

    def digests(
        self,
        batches: Iterable[Batch],
        runtime: Runtime,
        title: str,
        digest: Callable[[Batch, dict[Any, Any]], Result],
        runs: int | None = None,
    ) -> Iterator[Result]:
        """What `digest` makes of each batch's watched tensors. Batches run in parallel, so it should keep little.

        With the number of `runs`, the progress bar shows the time left.
        """

        def work(batch: Batch, values: dict[str, Any]) -> tuple[int, Result]:
            return batch.run_count, digest(batch, self.picked(values))

        if self.has_measuring_nodes:
            run_early(self.model, set(self.nodes.values()))
        with bar(title, "runs", total=runs) as progress:
            for count, result in run_each(self.model, runtime, batches, work, in_order=self.has_measuring_nodes):
                yield result
                progress.update(count)
