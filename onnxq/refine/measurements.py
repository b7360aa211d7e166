"""Refinement's passes over the calibration data."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

from onnxq.data.batch import Batch
from onnxq.evaluation.evaluator import Evaluator
from onnxq.graph.single_tokens import single_tokens
from onnxq.numerics.arrays import Array
from onnxq.passes.candidate import Candidate, PlannedModel
from onnxq.passes.collect import watched_by
from onnxq.progress import bar
from onnxq.refine.measuring.black_frame import black_frame, inner_values, is_within_reach, make_room
from onnxq.refine.measuring.cuts import sections_that_fit
from onnxq.refine.measuring.layer_inputs import ChannelLayout, channel_layouts
from onnxq.refine.measuring.relevance import Relevance
from onnxq.refine.measuring.statistics import RefinementStatistics, StatisticsRequest, collect_for_refinement
from onnxq.refine.rewrites.choice import RewriteChoice, row_regions
from onnxq.refine.rewrites.regions import rewritable_regions
from onnxq.runtime.crossing import CrossingTensors
from onnxq.runtime.executor import CalibrationData
from onnxq.runtime.padding import mask_of_ignored_padding

_MASK_EXAMPLES = 64  # they are held in memory, and one recording may have any number of steps


class Measurements:
    """The first pass, of the whole model before any rewrite, and the later ones, of a section at a time."""

    def __init__(self, planned: PlannedModel, data: CalibrationData, evaluator: Evaluator) -> None:
        self.data = data
        self._evaluator = evaluator
        self._mask = evaluator.criteria.output_mask
        if self._mask is None:
            examples = list(islice(evaluator.batches(), _MASK_EXAMPLES))
            self._mask = mask_of_ignored_padding(planned.model, examples, evaluator.runtime)
        self._regions = rewritable_regions(planned)
        self._black_frame: Batch | None = None
        self.first = self._first_pass(planned)
        """The histograms and the channels' ranges before any rewrite. `rewrite_choice` uses up its rows."""

    def rewrite_choice(self, unrewritten: Candidate) -> RewriteChoice:
        """The forms that each region could take."""
        choice = RewriteChoice(unrewritten, self._regions, self.first, self._evaluator)
        self.first.rows.clear()  # only that choice reads them
        return choice

    def relevance(self, planned: PlannedModel) -> Relevance:
        return Relevance(self._mask, single_tokens(planned.model))

    def by_section(self, planned: PlannedModel) -> Iterator[tuple[PlannedModel, RefinementStatistics]]:
        """For each section, the model with a plan of only its layers, and the statistics of what those read."""
        request = StatisticsRequest(
            layouts=channel_layouts(planned.model, planned.plan),
            relevance=self.relevance(planned),
            runs=self.data.batch_count(),
            with_rows=set(planned.plan.inputs),
            covariances=planned.settings.refine != "fast",
            magnitudes=planned.settings.remainder == "fp16",
        )
        frame_values = self._frame_values(planned)
        # A cluster's workers each hold the whole model, and read their own samples.
        sections = sections_that_fit(planned) if self.data.executor.task_count == 1 else None
        if sections is None:
            measured = self.data.run_pass(partial(collect_for_refinement, planned.model, planned.plan, request))
            yield planned, make_room(frame_values, measured.pool_twins(planned.model), request.layouts)
            return

        crossing = CrossingTensors(self.data.batches())
        runtime = self.data.executor.runtime
        for index in bar("fitting layers", "sections", range(len(sections))):
            model = sections.model(index, index)
            plan = planned.plan.only_nodes(model.nodes_by_name())
            inputs = crossing.batches([*(tensor.name for tensor in model.graph.inputs), self._mask or ""])
            keep = crossing.writer(sections.read_after(index))
            measured = collect_for_refinement(model, plan, request, inputs, runtime, keep)
            crossing.keep_only({*sections.read_after(index), self._mask or ""})
            yield replace(planned, plan=plan), make_room(frame_values, measured.pool_twins(model), request.layouts)
            del measured

    def _first_pass(self, planned: PlannedModel) -> RefinementStatistics:
        region_layouts: dict[str, ChannelLayout] = {}
        for region in self._regions:
            layout = ChannelLayout(region.axis, region.channels)
            region_layouts |= {tensor.name: layout for tensor in region.tensors}
        row_anchors = {region.anchor.name for region in row_regions(planned, self._regions)}
        request = StatisticsRequest(
            layouts=region_layouts | channel_layouts(planned.model, planned.plan),
            relevance=self.relevance(planned),
            runs=self.data.batch_count(),
            with_rows=row_anchors | planned.plan.float_inputs.keys(),
            is_first=True,
        )
        measured = self.data.run_pass(partial(collect_for_refinement, planned.model, planned.plan, request))

        measured.pool_twins(planned.model)
        # This pass decides, for all of them, whether the ranges get room for a black frame.
        if planned.plan.sites:
            self._black_frame = black_frame(next(self._evaluator.batches()), self.data.samples)
        frame_values = self._frame_values(planned)
        if is_within_reach(frame_values, measured):
            return make_room(frame_values, measured, request.layouts)
        self._black_frame = None
        return measured

    def _frame_values(self, planned: PlannedModel) -> dict[str, Array]:
        if self._black_frame is None:
            return {}
        return inner_values(planned.model, watched_by(planned.plan), self._black_frame, self._evaluator.runtime)
