"""What refinement's steps measure on the data. Each measurement is made once."""

from collections.abc import Container, Sequence
from functools import partial
from itertools import islice

from onnxq.data.batch import Batch
from onnxq.evaluation.evaluator import Evaluator
from onnxq.graph.ir import Model
from onnxq.passes.candidate import Candidate, PlannedModel
from onnxq.passes.collect import watched_by
from onnxq.refine.black_frame import black_frame, inner_values, is_within_reach, make_room
from onnxq.refine.regions import Region, find_regions
from onnxq.refine.relevance import Relevance, padding_mask, single_tokens
from onnxq.refine.rewrite_choice import RewriteChoice, row_regions
from onnxq.refine.statistics import RefinementStatistics, StatisticsRequest, channel_axes, collect_for_refinement
from onnxq.runtime.executor import CalibrationData
from onnxq.targets import target_named

_MASK_EXAMPLES = 64  # they are held in memory, and one recording may have any number of steps


class Measurements:
    """The passes over the calibration data, and the choice of rewrites that follows from the first."""

    def __init__(self, planned: PlannedModel, data: CalibrationData, evaluator: Evaluator) -> None:
        self._data, self._evaluator, self._mask = data, evaluator, evaluator.criteria.output_mask
        if self._mask is None:
            examples = list(islice(evaluator.batches(), _MASK_EXAMPLES))
            self._mask = padding_mask(planned.model, examples, evaluator.runtime)
        self._latest: tuple[Model, RefinementStatistics] | None = None
        self._black: Batch | None = None
        self._choice: RewriteChoice | None = None
        self._regions = _rewritable_regions(planned)
        with_rows = {region.anchor.name for region in row_regions(planned, self._regions)}
        with_rows |= planned.plan.float_inputs.keys()
        self.first = self._run_pass(planned, self._regions, with_rows, is_first=True)
        """The ranges of the channels, before any rewrite."""

    def rewrite_choice(self, unrewritten: Candidate) -> RewriteChoice:
        if self._choice is None:
            self._choice = RewriteChoice(unrewritten, self._regions, self.first, self._evaluator)
            self.first.rows.clear()
        return self._choice

    def layer_inputs(self, planned: PlannedModel) -> RefinementStatistics:
        """The means and covariances of what each layer reads. They are large, so only one model's are kept."""
        if self._latest is None or self._latest[0] is not planned.model:
            self._latest = None
            self._latest = planned.model, self._run_pass(planned, [], set(planned.plan.inputs), is_first=False)
        return self._latest[1]

    def _run_pass(
        self, planned: PlannedModel, regions: Sequence[Region], with_rows: Container[str], is_first: bool
    ) -> RefinementStatistics:
        model, plan, settings, data = planned.model, planned.plan, planned.settings, self._data
        axes = {x.name: (region.axis, region.channels) for region in regions for x in region.tensors}
        request = StatisticsRequest(
            axes | channel_axes(model, plan),
            Relevance(self._mask, single_tokens(model)),
            data.batch_count(),
            with_rows,
            is_first,
            covariances=settings.refine != "fast",
            magnitudes=settings.remainder == "fp16" and not is_first,
        )
        measured = data.run_pass(partial(collect_for_refinement, model, plan, request))
        if is_first and plan.sites:
            self._black = black_frame(next(self._evaluator.batches()), data.samples.profile.ranges)
        if self._black is not None:
            values = inner_values(model, watched_by(plan), self._black, self._evaluator.runtime)
            if is_first and not is_within_reach(values, measured):
                self._black = None
            else:
                make_room(values, measured, request.axes)
        return measured


def _rewritable_regions(planned: PlannedModel) -> list[Region]:
    """The regions that may be rewritten: those where the user has given no scale and named no tensor."""
    if not planned.frozen.allows_rewrites:
        return []
    free = set(planned.uncalibrated)
    named = {*planned.settings.quantize_tensor, *(x.tensor for x in planned.settings.overrides)}

    def is_free(region: Region) -> bool:
        names = {tensor.name for tensor in (region.anchor, *region.tensors)}
        return named.isdisjoint(names) and names & planned.plan.sites.keys() <= free

    return list(filter(is_free, find_regions(planned.model, planned.plan, target_named(planned.settings.target))))
