"""Running a model many times over, each time with only one layer group quantized.

What comes before a layer is the same for every later one, so it runs once. What comes after it is float, and runs in
sessions that all layers share. Only the section that holds the layer is built anew.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from onnxq.data.batch import Batch
from onnxq.data.disk_cache import DiskCache
from onnxq.evaluation.criteria import Outputs
from onnxq.graph.ir import Model
from onnxq.graph.sections import Sections
from onnxq.options.settings import Settings
from onnxq.passes.emit import emit
from onnxq.passes.layer_groups import LayerGroup
from onnxq.passes.solve import Solution
from onnxq.progress import bar
from onnxq.runtime.ort_backends import Runtime
from onnxq.runtime.parallel import map_in_threads, plan_threads


class SingleLayerRuns:
    """A float model, cut into sections that run one after another."""

    def __init__(self, model: Model, solution: Solution, settings: Settings, runtime: Runtime) -> None:
        self._sections = Sections(model)
        self._solution = solution
        self._settings = settings
        self._parallel_runs, self._runtime = plan_threads(model, runtime)

    def run(
        self, groups: Mapping[int, LayerGroup], batches: Iterable[Batch]
    ) -> Iterator[tuple[int, Iterator[Outputs]]]:
        """Each group's key, and the model's outputs with that group quantized. Read them before the next group's."""
        sections = self._sections
        in_float = [_Stage(sections.model(index, index), self._runtime) for index in range(len(sections))]
        spans = {key: self._span(group) for key, group in groups.items()}
        last_start = max((span.start for span in spans.values()), default=-1)
        inputs = DiskCache(batch.feed for batch in batches)  # for each batch, what the current section starts from
        with bar("ranking layers", "layers", total=len(groups)) as progress:
            for index in range(last_start + 1):
                if index > 0:
                    needed = sections.alive_after(index - 1)
                    runs = self._through([in_float[index - 1]], inputs)
                    inputs = DiskCache({name: values[name] for name in needed} for values in runs).filled()
                starting_here = [key for key, span in spans.items() if span.start == index]
                for key in starting_here:
                    span = spans[key]
                    part = sections.model(span.start, span.stop - 1)
                    quantized, _ = emit(part, groups[key].plan, self._solution, self._settings)
                    yield key, self._through([_Stage(quantized, self._runtime), *in_float[span.stop :]], inputs)
                    progress.update()

    def _through(self, stages: Sequence["_Stage"], runs: Iterable[Outputs]) -> Iterator[Outputs]:
        """Each run's values after all the stages."""

        def run_stages(values: Outputs) -> Outputs:
            for stage in stages:
                values = stage.run(values)
            return values

        return map_in_threads(run_stages, runs, self._parallel_runs)

    def _span(self, group: LayerGroup) -> range:
        """The sections that hold a group's layers and their quantizers."""
        readers = [site.node for sites in group.sites.values() for site in sites]
        places = [self._sections.section_of[name] for name in group.names + readers]
        return range(min(places), max(places) + 1)


class _Stage:
    """One or more sections, ready to run."""

    def __init__(self, model: Model, runtime: Runtime) -> None:
        self._runner = runtime.open(model)
        self._inputs = [tensor.name for tensor in model.graph.inputs]

    def run(self, values: Outputs) -> Outputs:
        """The values, with this stage's outputs added."""
        return values | self._runner.run({name: values[name] for name in self._inputs})
