"""Running a model under judgement on any backend, for the same samples as the FP32 reference."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from onnxq.evaluation.contender import Contender, Observed
from onnxq.evaluation.criteria import Outputs
from onnxq.evaluation.pairing import retyped
from onnxq.evaluation.reference import OutputLayout, ReferenceRun
from onnxq.graph.ir import Model
from onnxq.passes.half_rounding import with_half_rounding
from onnxq.runtime.ort_backends import Runtime
from onnxq.runtime.runner import Backend, run_batches


def contender_on(
    backend: Backend, model: Model, layout: OutputLayout, *, runs_free: bool, twins: Mapping[str, str] | None = None
) -> Contender:
    """A finished model in the form in which it is judged on a backend.

    A simulation follows FP32's discrete choices, and rounds FP16 as a GPU does. The real thing runs the model as it is.
    """
    if not backend.is_simulation:
        layout = replace(layout, choices=())
    elif isinstance(backend, Runtime):
        model = with_half_rounding(model, backend)
    return Contender(model, layout, runs_free, twins)


class Observer:
    """A contender that is open on a backend, and takes the reference's runs in order.

    In a model with state, each step gets the model's own state from the step before, as errors build up there.
    """

    def __init__(self, contender: Contender, backend: Backend) -> None:
        self._contender = contender
        self._runner = backend.open(contender.model)
        self._last_outputs: Outputs = {}

    def observe(self, runs: Iterable[ReferenceRun]) -> Iterator[Observed]:
        """What the model gives for each run."""
        for run in runs:
            yield self.observe_with_taps(run)[0]

    def observe_with_taps(self, run: ReferenceRun) -> tuple[Observed, Outputs]:
        """What the model gives for one run, and all that its graph returns, the tapped inner tensors too."""
        with_own_state = replace(run, batch=run.batch.after(self._last_outputs))
        batches = [retyped(batch, self._contender.model) for batch in self._contender.batches([with_own_state])]
        results = list(run_batches(self._runner, batches))
        (observed,) = self._contender.observed(results)
        self._last_outputs = observed.held
        return observed, results[0]
