"""Trying refinement's steps in order, and keeping those that the model's outputs bear out.

A technique that lowers a layer's own error can raise the model's, so each is judged on samples set aside.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from onnxq.evaluation.evaluator import Evaluator
from onnxq.graph.attention import attention_of
from onnxq.numerics.arrays import Array
from onnxq.numerics.metrics import is_vague, is_worse, sqnr_of_noises
from onnxq.passes.candidate import Candidate, PlannedModel
from onnxq.passes.collect import collect
from onnxq.passes.plan.selection import user_choices
from onnxq.progress import bar
from onnxq.refine.measurements import Measurements
from onnxq.refine.rescue import POOR_DB, by_rising_harm, harmful_layers, is_poor, tiny_layers
from onnxq.refine.steps import STEPS, Step, search_ranges
from onnxq.results.summary import RESCUED, Trial
from onnxq.runtime.executor import CalibrationData
from onnxq.storage.table import PER_TOKEN
from onnxq.targets import target_named
from onnxq.targets.formats import spelled
from onnxq.targets.formats.base import LayerFormat

_ALLOWANCE_DB = 0.3  # each technique helps far more often than it hurts
_ATTENTION_ALLOWANCE_DB = 1.0
_ATTENTION_REASON = f"{{}} attention costs over {_ATTENTION_ALLOWANCE_DB:g} dB here; --include forces it"
_RESCUE, _LEAST_RESCUE_DB = "harmful layers in float", 0.5
_LEAST_CPU_RESCUE_DB = 2.0  # between integer kernels, a float layer also costs two conversions and two layout changes
_TINY_REASON = "adds error, and holds next to none of the compute (--max-float)"
_MASKING_DB = 3.0  # a harm this large hid what the steps do to the other layers, so they are judged again


@dataclass(frozen=True)
class _Scored:
    candidate: Candidate
    noises: Array
    """Each sample's noise, relative to the whole signal."""
    techniques: tuple[str, ...]
    """The trials that it is built from."""

    @property
    def sqnr_db(self) -> float:
        return sqnr_of_noises(self.noises)

    def loses_to(self, other: "_Scored") -> bool:
        return is_worse(self.noises, other.noises, _ALLOWANCE_DB)


def refine(
    planned: PlannedModel,
    data: CalibrationData,
    evaluator: Evaluator,
    multiply_adds: Mapping[str, float],
    more_samples: Callable[[], Evaluator | None] = lambda: None,
) -> tuple[Candidate, list[Trial]]:
    """The best candidate, and all the trials."""
    measured = Measurements(planned, data, evaluator)
    planned = planned.without_unusable(measured.first.statistics).without_short_attention(data.samples.profile.shapes)
    attention, settings = _optional_attention(planned), planned.settings
    search = _Search(
        measured, evaluator, {x: _ATTENTION_REASON.format(one.name.upper()) for x, one in attention.items()}
    )
    total = sum(multiply_adds.values()) or 1
    shares = {name: 100 * count / total for name, count in multiply_adds.items()}
    is_fp8 = {bool(group.spec.format.relative_noise) for group in planned.plan.groups} == {True}
    may_leave_float = settings.max_float and planned.frozen.allows_rewrites
    with search.progress:
        textbook, ranged = search.first_ranges(planned)
        best = search.take_steps(STEPS, ranged)
        clips = settings.method == "auto" and not any(one.kind == PER_TOKEN for one in best.candidate.rewrites)
        was_poor = is_poor(best.candidate.keeping_float(search.in_float), best.sqnr_db, evaluator)
        if was_poor and planned.uncalibrated and clips and not is_fp8:  # FP8 has room for outliers
            best = search.with_outliers_clipped(best, planned)
        if best.loses_to(textbook) or (best.sqnr_db < textbook.sqnr_db and not is_vague(best.noises)):
            best = replace(textbook, candidate=_with_magnitudes(textbook.candidate, data))
        if may_leave_float and was_poor and best.sqnr_db < POOR_DB:
            more = more_samples() if is_vague(best.noises) else None
            best = search.rescued(best, ranged, shares, more or evaluator)
        elif may_leave_float and is_fp8:
            best = search.with_tiny_layers_float(best, shares)
        if attention:
            best = search.with_quantized_attention(best, attention)
    trials = [Trial(name, sqnr_db, name in best.techniques) for name, sqnr_db in search.scores.items()]
    return best.candidate.keeping_float(search.in_float), trials


class _Search:
    """The trials of one refinement."""

    def __init__(self, measured: Measurements, evaluator: Evaluator, in_float: Mapping[str, str]) -> None:
        self._measured, self._evaluator = measured, evaluator
        self._proposals: dict[tuple[Step, int], tuple[Candidate, Candidate | None]] = {}
        self.in_float = in_float
        """The layers that every trial leaves in float, each with the reason. Their scales are chosen all the same."""
        self.scores: dict[str, float] = {}
        self.progress = bar("refining", "trials")

    def first_ranges(self, planned: PlannedModel) -> tuple[_Scored, _Scored]:
        """Textbook calibration, and the ranges that the steps start from."""
        first, settings = self._measured.first, planned.settings
        everywhere = first.everywhere or first.statistics
        best = textbook = self._score("textbook calibration", planned.solved(everywhere))
        # Where the bias is quantized, a weight's scale also depends on its input's.
        weights = None if target_named(settings.target).quantizes_bias else textbook.candidate.solution.weights
        if planned.uncalibrated and (settings.method == "auto" or first.everywhere):
            best = self._score("ranges", search_ranges(planned, first, weights=weights))
        return textbook, textbook if settings.method == "auto" and best.loses_to(textbook) else best

    def with_outliers_clipped(self, poor: _Scored, planned: PlannedModel) -> _Scored:
        """Squared error protects huge outliers, also those that the model's outputs do not depend on."""
        first = self._measured.first
        clipped = self._score(
            "percentile ranges", planned.solved(first.everywhere or first.statistics, auto="percentile")
        )
        if clipped.sqnr_db <= poor.sqnr_db:
            return poor
        return self.take_steps([step for step in STEPS if not step.without], clipped, ", with those ranges")

    def take_steps(self, steps: Sequence[Step], best: _Scored, label: str = "") -> _Scored:
        """Keep each step unless it is clearly worse than the best so far."""
        peak = best  # or small losses could follow one another
        for index, step in enumerate(steps):
            if (proposal := self._proposal(step, best.candidate)) is not None:
                tried = self._score(step.name + label, proposal, best)
                if tried.sqnr_db >= best.sqnr_db or not (step.must_gain or tried.loses_to(peak)):
                    best, peak = tried, max(peak, tried, key=lambda one: one.sqnr_db)
                elif step.without:
                    with_it = self.take_steps(steps[index + 1 :], tried, label)
                    without_it = self.take_steps(steps[index + 1 :], best, f"{label}, {step.without}")
                    return max(with_it, without_it, key=lambda one: one.sqnr_db)
        if best.candidate.statistics.magnitudes or best.candidate.settings.remainder != "fp16":
            return best
        # Only the later pass has the magnitudes that the FP16 remainder needs.
        statistics = self._measured.layer_inputs(best.candidate).statistics
        return replace(best, candidate=replace(best.candidate, statistics=statistics))

    def rescued(self, poor: _Scored, ranged: _Scored, shares: Mapping[str, float], meter: Evaluator) -> _Scored:
        """With the most harmful layers in float, if that helps. `meter` has the samples that harm is measured on."""
        before, limit = self.in_float, poor.candidate.settings.max_float
        harmful = harmful_layers(poor.candidate.keeping_float(before), meter, shares, limit, poor.sqnr_db)
        if not harmful:
            return poor
        self.in_float = {**before, **dict.fromkeys(harmful, RESCUED)}
        best = self._score(_RESCUE, poor.candidate, poor)
        gain_db = best.sqnr_db - poor.sqnr_db
        if target_named(poor.candidate.settings.target).quantizes_outputs:
            is_wasted = gain_db < _LEAST_CPU_RESCUE_DB
        else:  # where harm was measured on more samples than these, only a clear loss speaks against it
            is_wasted = gain_db < _LEAST_RESCUE_DB if meter is self._evaluator else best.loses_to(poor)
        if is_wasted:
            self.in_float = before
            return poor
        if gain_db < _MASKING_DB:
            return best
        label = ", with those in float"
        start = self._score(ranged.techniques[-1] + label, ranged.candidate, replace(best, techniques=(_RESCUE,)))
        again = self.take_steps(STEPS, start, label)
        return again if again.sqnr_db > best.sqnr_db else best

    def with_tiny_layers_float(self, best: _Scored, shares: Mapping[str, float]) -> _Scored:
        """No scale makes an FP8 layer finer than about 30 dB, so a model's head can be much of its error."""
        before = self.in_float
        if tiny := tiny_layers(best.candidate.keeping_float(before), shares):
            self.in_float = {**before, **dict.fromkeys(tiny, _TINY_REASON)}
            tried = self._score("tiny layers in float", best.candidate, best)
            if tried.sqnr_db >= best.sqnr_db + _LEAST_RESCUE_DB:
                return tried
        self.in_float = before
        return best

    def with_quantized_attention(self, best: _Scored, attention: Mapping[str, LayerFormat]) -> _Scored:
        """With all attention quantized if that costs little, or else as much of it as its format allows."""
        before, label = self.in_float, f"{spelled(one.name for one in attention.values())} attention"

        def trial(names: Container[str], name: str) -> _Scored:
            self.in_float = {layer: reason for layer, reason in before.items() if layer not in names}
            return self._score(name, best.candidate, best)

        # The next layer in float leaves an attention no fused INT8 kernel.
        able = best.candidate.keeping_float({name: why for name, why in before.items() if name not in attention})
        if not attention.keys() - able.plan.float_reasons.keys():
            return best
        whole, least_db = trial(attention, label), best.sqnr_db - _ATTENTION_ALLOWANCE_DB
        if whole.sqnr_db >= least_db:
            return whole
        ranked = by_rising_harm(able, self._evaluator, {x for x, one in attention.items() if one.splits_attention})
        own, allowed, with_all = (10 ** (-x / 10) for x in (best.sqnr_db, least_db, whole.sqnr_db))
        count = int(np.searchsorted(np.cumsum([share for _, share in ranked]), (allowed - own) / (with_all - own)))
        while count:
            names = {name for group, _ in ranked[:count] for name in group}
            if (some := trial(names, f"{label} in {count} of {len(ranked)}")).sqnr_db >= least_db:
                return some
            count = count * 2 // 3
        self.in_float = before
        return best

    def _proposal(self, step: Step, best: Candidate) -> Candidate | None:
        """What a step makes of a candidate. It is the same whichever layers stay in float, so it is made once."""
        if (step, id(best)) not in self._proposals:
            self._proposals[step, id(best)] = best, step.propose(best, self._measured)
        return self._proposals[step, id(best)][1]

    def _score(self, name: str, candidate: Candidate, base: _Scored | None = None) -> _Scored:
        noises = self._evaluator.noises(candidate.keeping_float(self.in_float).emit()[0])
        self.progress.update()
        self.scores[name] = sqnr_of_noises(noises)
        return _Scored(candidate, noises, (*(base.techniques if base else ()), name))


def _with_magnitudes(candidate: Candidate, data: CalibrationData) -> Candidate:
    if candidate.settings.remainder != "fp16":
        return candidate
    magnitudes = data.run_pass(partial(collect, candidate.model, {}, True)).magnitudes
    return replace(candidate, statistics=replace(candidate.statistics, magnitudes=magnitudes))


def _optional_attention(planned: PlannedModel) -> dict[str, LayerFormat]:
    """Attention's products, each with its format. The steps judge them in float, as no step lowers their error."""
    asked, uncalibrated = user_choices(planned.model, planned.settings).nodes, set(planned.uncalibrated)
    layers = [x for x in planned.plan.quantized_layers(planned.model) if x.weight_index is None and x.node not in asked]
    optional = [x.node for x in layers if attention_of(x.node) and all(y.name in uncalibrated for y in x.node.inputs)]
    others = sum(layer.is_quantized for layer in planned.plan.layers) - len(optional)
    formats, names = target_named(planned.settings.target).formats, {node.name for node in optional if others}
    return {layer.name: formats[layer.format] for layer in planned.plan.layers if layer.name in names}
