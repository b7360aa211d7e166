"""Trying the techniques one after another, and keeping those that the model's outputs bear out.

A technique that lowers a layer's own error can raise the model's, so each is judged on samples set aside.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from onnxq.analysis.bench import Bench
from onnxq.analysis.calibrated import Calibrated, Start, float_reasons
from onnxq.analysis.contest import Contest, Entry, Onlooker
from onnxq.formats.table import Rewrite
from onnxq.graph.attention import attention_of
from onnxq.graph.layers import CONVOLUTIONS
from onnxq.passes.collect import collect
from onnxq.passes.plan import make_plan
from onnxq.passes.plan.selection import user_choices
from onnxq.passes.refine.bias import allow_for_centring, correct_biases
from onnxq.passes.refine.ranges import channel_gains, least_harmful_threshold
from onnxq.passes.refine.regions import Region, find_regions
from onnxq.passes.refine.relevance import Relevance, padding_mask, single_tokens
from onnxq.passes.refine.rewriting import apply_rewrites
from onnxq.passes.refine.rounding import compensate_rounding
from onnxq.passes.refine.smoothing import Grids, choose_rewrite, exact_in_half
from onnxq.passes.refine.survey import Survey, Wanted, channel_axes, survey
from onnxq.targets import target_named

_ATTENTION_ALLOWANCE_DB = 1.0
_ATTENTION_REASON = f"INT8 attention costs over {_ATTENTION_ALLOWANCE_DB:g} dB here; --include forces it"
_COMPENSATED_NOISE = 0.5  # the share of the weights' rounding noise that compensation typically leaves


def refine(bench: Bench, start: Start, onlooker: Onlooker | None = None) -> Calibrated:
    """`onlooker` sees every candidate, so that a benchmark can score them on other data."""
    recipe, judge = bench.recipe, bench.refining_judge
    mask = judge.judging.output_mask or padding_mask(start.model, list(judge.batches()), bench.runtime)
    regions, contest = _regions(bench, start), Contest(judge, onlooker)
    first = _survey(bench, start, mask, regions)
    start = start.usable(bench, first.statistics)
    ranged = plain = contest.enter("textbook calibration", start.solved(recipe, first.everywhere or first.statistics))
    attention = contest.left_float = _optional_attention(bench, start)
    if start.unknown(recipe) and (recipe.method == "auto" or attention or first.everywhere):
        ranged = contest.enter("ranges", _with_ranges(bench, start, first, plain.calibrated))
    # Squared error protects huge outliers, also those that the model's outputs do not depend on.
    if recipe.method == "auto" and ranged.loses_to(plain):
        ranged = contest.enter("percentile ranges", plain.calibrated)

    best, is_settled = None, False
    if rewrites := _choose_rewrites(bench, start, regions, first):
        model, changes = apply_rewrites(start.model, rewrites)
        rewritten = Start(model, make_plan(model, recipe, float_reasons(start.plan)), start.frozen, rewrites, changes)
        second = _survey(bench, rewritten, mask, [], first.runs)
        rewritten = rewritten.usable(bench, second.statistics)
        best = contest.enter("smoothing and centring", _with_ranges(bench, rewritten, second, None), ranged)
        is_settled = not best.loses_to(ranged)
        best = _with_tuned_weights(contest, best, second)
        del second
    # Rewrites that lose at first may still win once the weights are tuned, so then both ways are taken to the end.
    if best is None or not is_settled:
        second = _survey(bench, start, mask, [], first.runs)
        ranged = replace(ranged, calibrated=replace(ranged.calibrated, statistics=second.statistics))
        unsmoothed = _with_tuned_weights(contest, ranged, second, ", unsmoothed" if best else "")
        best = unsmoothed if best is None or unsmoothed.sqnr_db > best.sqnr_db else best

    contest.left_float = {}
    whole = contest.enter("INT8 attention", best.calibrated, best) if attention else best
    if whole.sqnr_db >= max(best.sqnr_db - _ATTENTION_ALLOWANCE_DB, plain.sqnr_db):
        return contest.won_by(whole)
    if best.sqnr_db >= plain.sqnr_db:
        return contest.won_by(best).keeping_float(attention)
    if recipe.remainder == "fp16":
        plain.calibrated.statistics.magnitudes = bench.gather(partial(collect, start.model, {}, True)).magnitudes
    return contest.won_by(plain)


def _with_tuned_weights(contest: Contest, entry: Entry, seen: Survey, note: str = "") -> Entry:
    corrected = contest.enter(f"bias correction{note}", _corrected(entry.calibrated, seen), entry)
    best = entry if corrected.loses_to(entry) else corrected
    if entry.calibrated.recipe.refine != "full":
        return best
    candidate = _compensated(best.calibrated, seen)
    candidate = _corrected(candidate, seen) if best is corrected else candidate
    compensated = contest.enter(f"compensated rounding{note}", candidate, best)
    return best if compensated.loses_to(best) else compensated


def _survey(bench: Bench, start: Start, mask: str | None, regions: Sequence[Region], runs: int = 0) -> Survey:
    """The first pass finds the channels' ranges. The second knows how many runs to spread its samples of rows over."""
    axes = {x.name: (region.axis, region.channels) for region in regions for x in region.tensors}
    relevance, recipe = Relevance(mask, single_tokens(start.model)), bench.recipe
    full, half = recipe.refine == "full", recipe.remainder == "fp16"
    wanted = Wanted(axes | channel_axes(start.model, start.plan), relevance, runs, full, half and bool(runs))
    return bench.gather(partial(survey, start.model, start.plan, wanted))


def _regions(bench: Bench, start: Start) -> list[Region]:
    """Not where a scale is given or the user has named a tensor, as the rewrite would change what that means."""
    if not start.frozen.allows_rewrites:
        return []
    free = set(start.unknown(bench.recipe)) - {name for name, x in start.plan.overridden.items() if x.amax}
    named = {*bench.recipe.quantize_tensor, *(x.tensor for x in bench.recipe.overrides)}

    def is_free(region: Region) -> bool:
        names = {tensor.name for tensor in (region.anchor, *region.tensors)}
        return named.isdisjoint(names) and names & start.plan.sites.keys() <= free

    return list(filter(is_free, find_regions(start.model, start.plan)))


def _choose_rewrites(bench: Bench, start: Start, regions: Sequence[Region], first: Survey) -> list[Rewrite]:
    recipe = bench.recipe
    weight_levels = min(2 ** (recipe.weight_bits - 1) - 1, 64 if target_named(recipe.target).integer_kernels else 127)
    noise = _COMPENSATED_NOISE if recipe.refine == "full" else 1.0
    grids = Grids(2 ** (recipe.activation_bits - 1) - 1, weight_levels, recipe.per_tensor_weights, noise)
    channels = {name: one for name, one in first.channels.items() if name in start.plan.sites}
    int8, rewrites = {layer.name for layer in start.plan.layers if layer.int8}, []
    for region in regions:
        if (region.folds or all(x.node.name in int8 for x in region.sinks)) and (
            chosen := choose_rewrite(region, channels, grids)
        ):
            if recipe.remainder == "fp16" and not region.folds:
                chosen = exact_in_half(*chosen)
            between_convolutions = any(source.kind in CONVOLUTIONS for source in region.sources)
            kind = "centring" if chosen[0] is None else "equalization" if between_convolutions else "smoothing"
            consumers = [sink.node.name for sink in region.sinks if sink.data is region.anchor]
            (factors, shifts), means = chosen, None
            if shifts is not None:
                means = ((channels[region.anchor.name].mean - shifts) / (1 if factors is None else factors)).astype(
                    "f4"
                )
            rewrites.append(Rewrite(kind, region.anchor.name, region.axis, region.folds, consumers, *chosen, means))
    return rewrites


def _with_ranges(bench: Bench, start: Start, seen: Survey, same_weights: Calibrated | None) -> Calibrated:
    histograms = seen.statistics.histograms
    search = partial(least_harmful_threshold, histograms, seen.channels, channel_gains(start.model, start.plan))
    # An integer kernel's weight scale also depends on its input's.
    reuse = same_weights is not None and not target_named(bench.recipe.target).integer_kernels
    weights = same_weights.solution.weights if same_weights and reuse else None
    return start.solved(bench.recipe, seen.statistics, search=search, weights=weights)


def _corrected(calibrated: Calibrated, seen: Survey) -> Calibrated:
    return replace(calibrated, solution=correct_biases(calibrated.model, calibrated.plan, calibrated.solution, seen))


def _compensated(calibrated: Calibrated, seen: Survey) -> Calibrated:
    solution = compensate_rounding(calibrated.model, calibrated.plan, calibrated.solution, seen)
    return replace(calibrated, solution=allow_for_centring(calibrated.model, solution, calibrated.rewrites))


def _optional_attention(bench: Bench, start: Start) -> dict[str, str]:
    """Attention's probabilities are mostly under one step of 1/127, which no technique here can mend."""
    asked = user_choices(start.model, bench.recipe).nodes
    layers = [x for x in start.plan.int8_layers(start.model) if x.weight_index is None and x.node not in asked]
    unknown = set(start.unknown(bench.recipe))
    optional = [x.node for x in layers if attention_of(x.node) and all(y.name in unknown for y in x.node.inputs)]
    others = sum(layer.int8 for layer in start.plan.layers) - len(optional)
    return {node.name: _ATTENTION_REASON for node in optional} if others else {}
