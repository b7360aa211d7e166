"""What refinement's steps measure on the data. Steps that need the same measurement share it."""

from collections.abc import Container, Sequence
from functools import partial
from itertools import islice

from onnxq.data.batch import Batch
from onnxq.evaluation.evaluator import Evaluator
from onnxq.graph.ir import Model
from onnxq.passes.candidate import Candidate, PlannedModel
from onnxq.passes.collect import watched_by
from onnxq.refine.measuring.black_frame import black_frame, inner_values, is_within_reach, make_room
from onnxq.refine.measuring.layer_inputs import ChannelLayout, channel_layouts
from onnxq.refine.measuring.relevance import Relevance, single_tokens
from onnxq.refine.measuring.statistics import RefinementStatistics, StatisticsRequest, collect_for_refinement
from onnxq.refine.rewrites.choice import RewriteChoice, row_regions
from onnxq.refine.rewrites.regions import Region, rewritable_regions
from onnxq.runtime.executor import CalibrationData
from onnxq.runtime.padding import mask_of_ignored_padding

_MASK_EXAMPLES = 64  # they are held in memory, and one recording may have any number of steps


class Measurements:
    """The passes over the calibration data, and the choice of rewrites that follows from the first."""

    def __init__(self, planned: PlannedModel, data: CalibrationData, evaluator: Evaluator) -> None:
        self._data = data
        self._evaluator = evaluator
        self._mask = evaluator.criteria.output_mask
        if self._mask is None:
            examples = list(islice(evaluator.batches(), _MASK_EXAMPLES))
            self._mask = mask_of_ignored_padding(planned.model, examples, evaluator.runtime)
        self._latest_model: Model | None = None
        self._latest_inputs: RefinementStatistics | None = None
        self._black_frame: Batch | None = None
        self._choice: RewriteChoice | None = None
        self._regions = rewritable_regions(planned)
        with_rows = {region.anchor.name for region in row_regions(planned, self._regions)}
        with_rows |= planned.plan.float_inputs.keys()
        self.first = self._run_pass(planned, self._regions, with_rows, is_first=True)
        """The histograms and the channels' ranges before any rewrite. `rewrite_choice` uses up its rows."""

    def rewrite_choice(self, unrewritten: Candidate) -> RewriteChoice:
        """The forms that each region could take."""
        if self._choice is None:
            self._choice = RewriteChoice(unrewritten, self._regions, self.first, self._evaluator)
            self.first.rows.clear()  # only that choice reads them
        return self._choice

    def layer_inputs(self, planned: PlannedModel) -> RefinementStatistics:
        """The means and covariances of what each layer reads. They are large, so only one model's are kept."""
        if self._latest_inputs is None or self._latest_model is not planned.model:
            self._latest_inputs = None  # frees the old ones before the pass
            self._latest_model = planned.model
            self._latest_inputs = self._run_pass(planned, [], set(planned.plan.inputs), is_first=False)
        return self._latest_inputs

    def _run_pass(
        self, planned: PlannedModel, regions: Sequence[Region], with_rows: Container[str], is_first: bool
    ) -> RefinementStatistics:
        layouts = {
            tensor.name: ChannelLayout(region.axis, region.channels) for region in regions for tensor in region.tensors
        }
        request = StatisticsRequest(
            layouts=layouts | channel_layouts(planned.model, planned.plan),
            relevance=Relevance(self._mask, single_tokens(planned.model)),
            runs=self._data.batch_count(),
            with_rows=with_rows,
            is_first=is_first,
            covariances=planned.settings.refine != "fast",
            magnitudes=planned.settings.remainder == "fp16" and not is_first,
        )
        measured = self._data.run_pass(partial(collect_for_refinement, planned.model, planned.plan, request))
        self._add_black_frame(planned, request, measured)
        return measured

    def _add_black_frame(
        self, planned: PlannedModel, request: StatisticsRequest, measured: RefinementStatistics
    ) -> None:
        """Widen the measured ranges for a black frame. The first pass decides whether to, for all the passes."""
        if request.is_first and planned.plan.sites:
            self._black_frame = black_frame(next(self._evaluator.batches()), self._data.samples)
        if self._black_frame is None:
            return
        values = inner_values(planned.model, watched_by(planned.plan), self._black_frame, self._evaluator.runtime)
        if request.is_first and not is_within_reach(values, measured):
            self._black_frame = None
        else:
            make_room(values, measured, request.layouts)
