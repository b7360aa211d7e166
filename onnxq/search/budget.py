"""Leaving in float the least compute that meets a budget."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from functools import cache

from onnxq.errors import BudgetNotMet, Error
from onnxq.evaluation.evaluator import Evaluator
from onnxq.evaluation.gates import Gates
from onnxq.evaluation.second_opinion import with_second_opinion
from onnxq.graph.ir import Model
from onnxq.passes.candidate import Candidate
from onnxq.progress import bar
from onnxq.results.comparison import Comparison
from onnxq.results.sensitivity import Sensitivity
from onnxq.results.summary import REVERTED
from onnxq.targets.formats import spelled

Ranker = Callable[[], Sensitivity]
Finish = Callable[[Candidate], Model]
_Choice = frozenset[int]
"""The layer groups to leave in float, by their places in the ranking."""
_LONGEST_SCAN = 64  # prefixes of the ranking are tried one by one up to this length


def meet_budget(
    candidate: Candidate, rank: Ranker, gates: Gates, finish: Finish, first: Evaluator, wider: Evaluator | None
) -> tuple[Candidate, Sensitivity | None]:
    """The candidate with the least compute in float that passes the gates on fresh data, with 95% confidence.

    The search goes by the samples of `first`, and those of `wider` confirm its choice. The ranking of the layers is
    returned too, unless all can stay quantized.
    """
    if gates.min_score is None:
        first = first.without_task()
        wider = None if wider is None else wider.without_task()
    model = finish(candidate)
    result = first.score(model)
    if result.metric_ceiling is not None:
        require_enough_samples(Gates(min_metric=gates.min_metric), first, "--eval-data")
    if wider is not None:
        result = with_second_opinion(result, model, wider)
    if not gates.risks(result):
        return candidate, None
    del model
    # An embedding table holds no compute, so leaving it in float costs nothing.
    candidate = candidate.keeping_float(dict.fromkeys(candidate.plan.embeddings, REVERTED))
    ranking = rank()
    search = _BudgetSearch(candidate, ranking, gates, finish, first, wider)
    with search.progress:
        reverted = search.confirmed(search.least_compute())
    return search.variant(reverted), ranking


def require_enough_samples(gates: Gates, evaluator: Evaluator, option: str) -> None:
    """Refuse a budget that not even a model with no error could prove on the samples. `option` gives more of them."""
    best = evaluator.best_possible()
    for limit, needed in gates.samples_needed(best).items():
        if math.isinf(needed):
            raise Error(f"{limit} allows no miss, which no number of samples can prove for fresh data. Loosen it")
        least = max(math.ceil(needed), best.samples + 1)
        raise Error(
            f"{limit} takes at least {least} samples to prove for fresh data, and "
            f"{best.samples} are judged. Give more with {option}, or loosen it"
        )


class _BudgetSearch:
    """A search over sets of layer groups to leave in float.

    Every candidate is the finished file, FP16 remainder and all, so what is measured is what is written.
    """

    def __init__(
        self,
        candidate: Candidate,
        ranking: Sensitivity,
        gates: Gates,
        finish: Finish,
        evaluator: Evaluator,
        wider: Evaluator | None,
    ) -> None:
        self._candidate = candidate
        self._groups = ranking.layers
        self._gates = gates
        self._finish = finish
        self._evaluator = evaluator
        self._wider = wider
        self._results: dict[_Choice, Comparison] = {}
        self._ranked = list(range(len(self._groups)))
        # Noise adds up, so the groups with the most of it for their compute are the best to leave in float.
        self._by_noise_for_cost = sorted(self._ranked, key=lambda index: -self._noise_for_cost(index))
        self.progress = bar("meeting the budget", "tries")

    def variant(self, reverted: Iterable[int]) -> Candidate:
        """The candidate with these groups in float."""
        reasons = {name: REVERTED for index in reverted for name in self._groups[index].members}
        return self._candidate.keeping_float(reasons)

    def least_compute(self) -> _Choice:
        """The cheapest choice found that meets the budget on the first samples."""
        if self._meets(()):
            return frozenset()
        found = []
        for order in (self._by_noise_for_cost, self._ranked):
            prefix = self._shortest_prefix(order)
            if prefix:
                found.append(self._pruned(prefix, self._meets))
        if not found:
            raise self._refusal(self._results)
        best = min(found, key=self._cost)
        cheaper = self._scan_ranking(under=self._cost(best))
        return self._pruned(cheaper, self._meets) if cheaper else best

    def confirmed(self, reverted: _Choice) -> _Choice:
        """The choice with enough groups added to meet the budget on the wider samples too."""
        wider = self._wider
        if wider is None:
            return reverted
        results: dict[_Choice, Comparison] = {}

        @cache
        def holds(choice: _Choice) -> bool:
            if not self._meets(choice):
                return False
            self.progress.update()
            model = self._finish(self.variant(choice))
            results[choice] = with_second_opinion(self._results[choice], model, wider)
            return not self._gates.risks(results[choice])

        if holds(reverted):
            return reverted
        found = []
        for order in (self._by_noise_for_cost, self._ranked):
            rest = [index for index in order if index not in reverted]
            growing = [reverted.union(rest[:length]) for length in range(1, len(rest))]
            first_that_holds = bisect_left(growing, True, key=holds)
            if first_that_holds < len(growing):
                found.append(self._pruned(growing[first_that_holds], holds))
        if not found:
            raise self._refusal(results)
        return min(found, key=self._cost)

    def _shortest_prefix(self, order: list[int]) -> _Choice | None:
        """The shortest prefix of `order` that is enough, by doubling and then bisection. One group stays quantized."""
        longest = len(order) - 1
        too_short = 0
        length = 1
        while too_short < longest and not self._meets(order[:length]):
            too_short = length
            length = min(2 * length, longest)
        if too_short >= longest:
            return None
        while length - too_short > 1:
            middle = (too_short + length) // 2
            if self._meets(order[:middle]):
                length = middle
            else:
                too_short = middle
        return frozenset(order[:length])

    def _scan_ranking(self, under: float) -> _Choice | None:
        """The shortest prefix of the ranking that is enough and costs less than `under`.

        More layers in float do not always measure better, so bisection could miss it.
        """
        for length in range(1, min(len(self._groups), _LONGEST_SCAN)):
            prefix = self._ranked[:length]
            if self._cost(prefix) >= under:
                break
            if self._meets(prefix):
                return frozenset(prefix)
        return None

    def _pruned(self, reverted: _Choice, meets: Callable[[_Choice], bool]) -> _Choice:
        """Quantize again, largest first, each group that turns out not to be needed in float."""
        for index in sorted(reverted, key=lambda index: (-self._cost([index]), -index)):
            if meets(reverted - {index}):
                reverted -= {index}
        return reverted

    def _cost(self, reverted: Iterable[int]) -> float:
        """The percentage of the multiply-adds in these groups."""
        return sum(self._groups[index].multiply_add_percent for index in sorted(reverted))

    def _noise_for_cost(self, index: int) -> float:
        sqnr_db = max(self._groups[index].sqnr_db, -100)
        return 10 ** (-sqnr_db / 10) / max(self._cost([index]), 1e-9)

    def _meets(self, reverted: Iterable[int]) -> bool:
        """Whether a choice meets the budget on the first samples, as far as so few can prove it."""
        choice = frozenset(reverted)
        if choice not in self._results:
            self._results[choice] = self._evaluator.score(self._finish(self.variant(choice)))
            self.progress.update()
        result = self._results[choice]
        provable = self._gates if self._wider is None else self._gates.for_few_samples()
        return not self._gates.failures(result) and not provable.risks(result)

    def _refusal(self, results: Mapping[_Choice, Comparison]) -> BudgetNotMet:
        missed = [choice for choice, result in results.items() if self._gates.risks(result)]
        closest = max(missed, key=lambda choice: results[choice].sqnr_db)
        quantized = sum(len(group.members) for index, group in enumerate(self._groups) if index not in closest)
        formats = spelled(layer.format for layer in self._candidate.plan.layers if layer.is_quantized)
        risks = "; ".join(self._gates.risks(results[closest]))
        message = (
            f"the budget cannot be met with any layer in {formats}. At best, with {quantized} layer(s) in {formats}, "
            f"{risks}. No model was written: loosen the budget, or give more samples"
        )
        if self._candidate.settings.remainder == "fp16":
            message += ". FP16 rounds too, which --remainder fp32 avoids"
        return BudgetNotMet(message)
