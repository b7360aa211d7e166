"""Leaving in float the least compute that meets a budget."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache

from onnxq.analysis.bench import Bench
from onnxq.analysis.calibrated import Calibrated
from onnxq.analysis.comparison import Comparison, Gates
from onnxq.analysis.finishing import Finished
from onnxq.analysis.judge import Judge
from onnxq.analysis.sensitivity import LayerSensitivity, Sensitivity, rank_layers
from onnxq.analysis.summary import REVERTED
from onnxq.errors import BudgetNotMet
from onnxq.passes.plan.selection import without_flags
from onnxq.progress import bar
from onnxq.recipe import Override, Recipe

Finisher = Callable[[Calibrated], Finished]
_LONGEST_SCAN = 64


def meet_budget(
    bench: Bench, calibrated: Calibrated, gates: Gates, finish: Finisher
) -> tuple[Calibrated, Finished, Sensitivity | None]:
    finished = finish(calibrated)
    assert finished.summary.comparison is not None
    if not gates.failures(finished.summary.comparison):
        return calibrated, finished, None
    ranking = rank_layers(bench, calibrated)
    search = _Search(calibrated, ranking.layers, gates, finish, finished.summary.comparison)
    with search.progress:
        reverted = search.least_compute()
        # The user's metric may expect the same runs each time, so only the other limits get a second opinion.
        if replace(gates, min_metric=None) and (judge := bench.confirming_judge()):
            reverted = search.confirmed(reverted, judge)
    calibrated = replace(search.variant(reverted), before_budget=calibrated)
    return calibrated, finish(calibrated), ranking


def rebuilding_recipe(bench: Bench, calibrated: Calibrated) -> Recipe:
    """With the same data, it gives the same file with no search."""
    recipe = calibrated.recipe
    known = {one.nodes for one in recipe.overrides if one.after_calibration}
    names = [x.name for x in calibrated.plan.layers if x.float_reason == REVERTED and x.name not in known]
    if names and recipe.include:
        recipe = without_flags(bench.prepared, recipe)
    overrides = [*recipe.overrides, *(Override(nodes=name, quantize=False, after_calibration=True) for name in names)]
    return replace(recipe, overrides=overrides, set_aside=bool(bench.selection.without))


class _Search:
    """Every candidate is the finished file, FP16 remainder and all, so what is measured is what is written."""

    def __init__(
        self,
        calibrated: Calibrated,
        units: Sequence[LayerSensitivity],
        gates: Gates,
        finish: Finisher,
        first: Comparison,
    ) -> None:
        self._calibrated, self._units, self._gates, self._finish = calibrated, units, gates, finish
        self._results: dict[frozenset[int], Comparison] = {frozenset(): first}
        self._ranked = list(range(len(units)))
        # Noise adds up, so the layers with the most of it for their size go first.
        noise = [10 ** (-max(unit.sqnr_db, -100) / 10) for unit in units]
        self._thrifty = sorted(self._ranked, key=lambda index: -noise[index] / max(self._cost([index]), 1e-9))
        self.progress = bar("meeting the budget", "tries")

    def variant(self, reverted: Iterable[int]) -> Calibrated:
        return self._calibrated.keeping_float({name: REVERTED for i in reverted for name in self._units[i].members})

    def least_compute(self) -> frozenset[int]:
        shortest = filter(None, map(self._shortest, (self._thrifty, self._ranked)))
        found = [self._pruned(chosen, self._meets) for chosen in shortest]
        if not found:
            raise self._refusal()
        best = min(found, key=self._cost)
        return self._pruned(plain, self._meets) if (plain := self._by_rank(self._cost(best))) else best

    def confirmed(self, reverted: frozenset[int], judge: Judge) -> frozenset[int]:
        """A choice fits the few samples that it was made on. Add layers until it meets the budget on `judge`'s too.

        That never takes more compute than plain ranked order does.
        """

        @cache
        def holds(choice: frozenset[int]) -> bool:
            if not self._meets(choice):
                return False
            self.progress.update()
            tally, least = judge.tally_by_run(self._finish(self.variant(choice)).model), self._gates.min_sqnr
            # Pruning stops just at the limit, so with no margin the choice would fit these samples' luck instead.
            return not self._gates.failures(tally.result()) and (least is None or tally.assured_sqnr_db() >= least)

        if holds(reverted):
            return reverted
        limit, choices = self._cost(self._by_rank(math.inf) or self._shortest(self._ranked) or ()), [reverted]
        for index in self._thrifty:
            more = choices[-1] | {index}
            if index not in reverted and self._cost(more) <= limit and len(more) < len(self._units):
                choices.append(more)
        enough = bisect_left(choices, True, key=holds)
        if enough < len(choices):
            return self._pruned(choices[enough], holds)
        return next(filter(self._meets, reversed(choices)))

    def _by_rank(self, under: float) -> frozenset[int] | None:
        """One at a time. More layers in float do not always measure better, so bisection can miss a short prefix."""
        for length in range(1, min(len(self._units), _LONGEST_SCAN)):
            if self._cost(self._ranked[:length]) >= under:
                break
            if self._meets(self._ranked[:length]):
                return frozenset(self._ranked[:length])
        return None

    def _shortest(self, order: list[int]) -> frozenset[int] | None:
        """The first of `order` that are enough, by doubling and then bisection. One unit at least stays INT8."""
        failing, length, longest = 0, 1, len(order) - 1
        while failing < longest and not self._meets(order[:length]):
            failing, length = length, min(2 * length, longest)
        if failing >= longest:
            return None
        while length - failing > 1:
            middle = (failing + length) // 2
            failing, length = (failing, middle) if self._meets(order[:middle]) else (middle, length)
        return frozenset(order[:length])

    def _pruned(self, reverted: frozenset[int], meets: Callable[[frozenset[int]], bool]) -> frozenset[int]:
        """Take back, largest first, whatever turns out not to be needed."""
        for index in sorted(reverted, key=lambda index: (-self._cost([index]), -index)):
            if meets(reverted - {index}):
                reverted -= {index}
        return reverted

    def _cost(self, reverted: Iterable[int]) -> float:
        return sum(self._units[index].multiply_add_percent for index in sorted(reverted))

    def _meets(self, reverted: Iterable[int]) -> bool:
        key = frozenset(reverted)
        if key not in self._results:
            comparison = self._finish(self.variant(key)).summary.comparison
            assert comparison is not None
            self._results[key] = comparison
            self.progress.update()
        return not self._gates.failures(self._results[key])

    def _refusal(self) -> BudgetNotMet:
        key, best = max(self._results.items(), key=lambda item: item[1].sqnr_db)
        kept = sum(len(unit.members) for index, unit in enumerate(self._units) if index not in key)
        return BudgetNotMet(
            f"the budget cannot be met with any layer in INT8. At best, with {kept} layer(s) in INT8, "
            f"{'; '.join(self._gates.failures(best))}. No model was written: loosen the budget"
        )
