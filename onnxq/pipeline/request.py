"""What the user asked for, with the model and any table or statistics loaded."""

from dataclasses import dataclass, field
from typing import Any, Literal

from onnxq.data.dims import GivenDims
from onnxq.evaluation.criteria import Criteria
from onnxq.evaluation.gates import Gates
from onnxq.graph.ir import Model
from onnxq.options.job import Job
from onnxq.options.recipe import Recipe
from onnxq.passes.boundary import Cut
from onnxq.runtime.executor import Executor
from onnxq.speed.builders import Builder
from onnxq.storage.statistics import SavedStatistics
from onnxq.storage.table import Table


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of `quantize` or `sensitivity`."""

    model: Model
    recipe: Recipe
    data: Any = None
    eval_data: Any = None
    stats: SavedStatistics | None = None
    table: Table | None = None
    criteria: Criteria = field(default_factory=Criteria)
    """The task, labels, metric and budget. The mask and the outputs to judge are among the recipe's options."""
    min_verdict: str | None = None
    dim: GivenDims = None
    tune: bool = False
    builder: Builder | None = None
    """What builds the engines that tuning times. With none, it times onnxruntime's CPU provider."""
    is_part: bool = False
    """Whether the model is an encoder or a decoder, whose speed is measured with the other's."""
    executor: Executor = field(default_factory=Executor)

    @property
    def gates(self) -> Gates:
        """The accuracy budget. It is false if there is none."""
        return self.criteria.gates


def runnable_part(request: Request) -> Cut:
    """The model, cut before the first op that onnxruntime cannot run. With nothing to run, it stays whole."""
    has_samples = request.data is not None or request.eval_data is not None
    # Statistics that are not of the whole model may be of its front.
    has_other_stats = request.stats is not None and not request.stats.is_of(request.model)
    if has_samples or has_other_stats:
        return Cut.of(request.model, request.executor.runtime)
    return Cut(request.model, request.model)


def job_of(request: Request, cut: Cut, command: Literal["quantize", "sensitivity"]) -> Job:
    """What the options need to know of a request."""
    return Job(
        command=command,
        source=cut.front,
        has_data=request.data is not None,
        has_eval_data=request.eval_data is not None,
        has_stats=request.stats is not None,
        has_budget=bool(request.gates),
        table=request.table,
    )
