"""Outlier clipping: trying percentile ranges on a poor result.

The range search goes by squared error, which protects huge outliers even if the outputs do not depend on them.
"""

from dataclasses import replace

from onnxq.refine.in_turn import try_in_turn
from onnxq.refine.step import Context, State, Step
from onnxq.storage.table import PER_TOKEN


def _clip_outliers(state: State, context: Context) -> State:
    if not _could_help(state, context):
        return state
    candidate = context.planned.solved(context.measurements.first.at_all_positions, auto="percentile")
    clipped = context.trials.score("percentile ranges", candidate)
    if clipped.sqnr_db <= state.best.sqnr_db:
        return state
    # A rewrite would search the ranges again, and so undo the clipping.
    proposals = [proposal for proposal in state.proposals if not proposal.is_rewrite]
    return replace(state, best=try_in_turn(proposals, clipped, context, suffix=", with those ranges"))


STEP = Step(_clip_outliers)


def _could_help(state: State, context: Context) -> bool:
    searches_ranges = context.planned.settings.method == "auto" and bool(context.planned.uncalibrated)
    has_per_token_scales = any(rewrite.kind == PER_TOKEN for rewrite in state.best.candidate.rewrites)
    has_room_for_outliers = has_per_token_scales or context.is_fp8
    return state.is_poor and searches_ranges and not has_room_for_outliers
