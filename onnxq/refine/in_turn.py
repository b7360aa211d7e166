"""Trying proposals one after another, and keeping each unless it makes the outputs clearly worse."""

from collections.abc import Sequence
from dataclasses import replace

from onnxq.refine.step import Context, Proposal, State, Step
from onnxq.refine.trials import Scored, better_of


def in_turn(*proposals: Proposal) -> Step:
    """The step that tries these proposals in order."""

    def run(state: State, context: Context) -> State:
        best = try_in_turn(proposals, state.best, context)
        return replace(state, best=best, proposals=state.proposals + proposals)

    return Step(run)


def try_in_turn(proposals: Sequence[Proposal], start: Scored, context: Context, suffix: str = "") -> Scored:
    """The result of the proposals that are kept. `suffix` is added to the name of each trial."""
    best = start
    peak = start  # a loss is counted from the highest score so far, or small losses could pile up
    for index, proposal in enumerate(proposals):
        candidate = context.proposal_cache.apply(proposal, best.candidate, context.measurements)
        if candidate is None:
            continue
        tried = context.trials.score(proposal.name + suffix, candidate, built_on=best.techniques)
        if _is_kept(proposal, tried, best, peak):
            best = tried
            peak = better_of(peak, tried)
        elif proposal.is_rewrite:
            later = proposals[index + 1 :]
            with_it = try_in_turn(later, tried, context, suffix)
            without_it = try_in_turn(later, best, context, f"{suffix}, {proposal.label_without}")
            return better_of(with_it, without_it)
    return _with_later_statistics(best, context)


def _is_kept(proposal: Proposal, tried: Scored, best: Scored, peak: Scored) -> bool:
    if tried.sqnr_db >= best.sqnr_db:
        return True
    return not proposal.must_gain and not tried.loses_to(peak)


def _with_later_statistics(scored: Scored, context: Context) -> Scored:
    """With the statistics of the proposals' pass. Its magnitudes spare an FP16 remainder a pass of its own."""
    candidate = scored.candidate
    if candidate.statistics.magnitudes or candidate.settings.remainder != "fp16":
        return scored
    statistics = context.measurements.layer_inputs(candidate).statistics
    return replace(scored, candidate=replace(candidate, statistics=statistics))
