"""Outlier clipping: trying percentile ranges on a poor result.

The range search goes by squared error, which protects huge outliers even if the outputs do not depend on them.
"""

from dataclasses import dataclass

from onnxq.numerics.metrics import is_worse
from onnxq.passes.candidate import Candidate, PlannedModel
from onnxq.refine.layer_fit import fit_layers
from onnxq.refine.measuring.statistics import RefinementStatistics
from onnxq.refine.step import Context, Step
from onnxq.refine.trials import ENOUGH_DB, Scored, better_of
from onnxq.storage.table import PER_TOKEN


@dataclass(frozen=True)
class OutlierConstants:
    """The tuned constants of outlier clipping."""

    least_gain_db: float = 3.0
    """It gives up the rewrites. A near tie means that one layer's noise hides what those do for all the others."""


CONSTANTS = OutlierConstants()


def _clip_outliers(best: Scored, context: Context) -> Scored:
    if not _could_help(best, context.planned):
        return best
    clipped = context.trials.score("percentile ranges", _percentile_ranges(context.planned, context.measurements.first))
    if not is_worse(best.noises, clipped.noises, CONSTANTS.least_gain_db):
        return best
    candidate, names = fit_layers(context.planned, _percentile_ranges, context)
    if not names:
        return clipped
    names = [f"{name}, with those ranges" for name in names]
    fitted = context.trials.score_together(names, candidate, built_on=clipped.techniques)
    return better_of(clipped, fitted)


STEP = Step(_clip_outliers)


def _percentile_ranges(planned: PlannedModel, measured: RefinementStatistics) -> Candidate:
    return planned.solved(measured.at_all_positions, auto="percentile")


def _could_help(best: Scored, planned: PlannedModel) -> bool:
    searches_ranges = planned.settings.method == "auto" and bool(planned.uncalibrated)
    has_per_token_scales = any(rewrite.kind == PER_TOKEN for rewrite in best.candidate.rewrites)
    is_fp8 = all(group.spec.format.relative_noise for group in planned.plan.groups)
    has_room_for_outliers = has_per_token_scales or is_fp8
    return best.sqnr_db < ENOUGH_DB and searches_ranges and not has_room_for_outliers
