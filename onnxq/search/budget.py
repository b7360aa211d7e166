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
Finisher = Callable[[Candidate], Model]
_LONGEST_SCAN = 64


def meet_budget(
    candidate: Candidate, rank: Ranker, gates: Gates, finish: Finisher, first: Evaluator, wider: Evaluator | None
) -> tuple[Candidate, Sensitivity | None]:
    """The candidate with the least compute in float that keeps the gates on fresh data, 19 times in 20.

    The search goes by `first`, and `wider` confirms its choice. With the candidate comes the ranking of the layers,
    unless all can stay quantized.
    """
    if gates.min_score is None:
        first = first.without_task()
        wider = None if wider is None else wider.without_task()
    model = finish(candidate)
    result = first.score(model)
    if result.metric_ceiling is not None:
        require_enough_samples(Gates(min_metric=gates.min_metric), first, "--eval-data")
    if not gates.risks(result if wider is None else with_second_opinion(result, model, wider)):
        return candidate, None
    del model
    # An embedding table holds no compute, so float ones come free.
    candidate = candidate.keeping_float(dict.fromkeys(candidate.plan.embeddings, REVERTED))
    ranking = rank()
    search = _Search(candidate, ranking, gates, finish, first, wider)
    with search.progress:
        reverted = search.confirmed(search.least_compute())
    return search.variant(reverted), ranking


def require_enough_samples(gates: Gates, evaluator: Evaluator, option: str) -> None:
    """Refuse a budget that not even a model with no error could prove on the samples. `option` gives more of them."""
    best = evaluator.best_possible()
    for limit, needed in gates.samples_needed(best).items():
        if math.isinf(needed):
            raise Error(f"{limit} allows no miss, which no number of samples can prove for fresh data. Loosen it")
        raise Error(
            f"{limit} takes at least {max(math.ceil(needed), best.samples + 1)} samples to prove for fresh data, and "
            f"{best.samples} are judged. Give more with {option}, or loosen it"
        )


class _Search:
    """A search over sets of layer groups to leave in float.

    Every candidate is the finished file, FP16 remainder and all, so what is measured is what is written.
    """

    def __init__(
        self,
        candidate: Candidate,
        ranking: Sensitivity,
        gates: Gates,
        finish: Finisher,
        evaluator: Evaluator,
        wider: Evaluator | None,
    ) -> None:
        self._wider = wider
        self._candidate, self._gates, self._finish, self._evaluator = candidate, gates, finish, evaluator
        self._groups = groups = ranking.layers
        self._results: dict[frozenset[int], Comparison] = {}
        self._ranked = list(range(len(groups)))
        # Noise adds up, so the layers with the most of it for their size go first.
        noise = [10 ** (-max(group.sqnr_db, -100) / 10) for group in groups]
        self._by_harm_for_size = sorted(self._ranked, key=lambda index: -noise[index] / max(self._cost([index]), 1e-9))
        self.progress = bar("meeting the budget", "tries")

    def variant(self, reverted: Iterable[int]) -> Candidate:
        return self._candidate.keeping_float({name: REVERTED for i in reverted for name in self._groups[i].members})

    def least_compute(self) -> frozenset[int]:
        if self._meets(()):
            return frozenset()
        shortest = filter(None, map(self._shortest, (self._by_harm_for_size, self._ranked)))
        found = [self._pruned(chosen, self._meets) for chosen in shortest]
        if not found:
            raise self._refusal(self._results)
        best = min(found, key=self._cost)
        return self._pruned(plain, self._meets) if (plain := self._by_rank(self._cost(best))) else best

    def confirmed(self, reverted: frozenset[int]) -> frozenset[int]:
        """The choice with enough layers added to meet the budget with the second opinion too."""
        if (wider := self._wider) is None:
            return reverted
        results = {}

        @cache
        def holds(choice: frozenset[int]) -> bool:
            if not self._meets(choice):
                return False
            self.progress.update()
            results[choice] = with_second_opinion(self._results[choice], self._finish(self.variant(choice)), wider)
            return not self._gates.risks(results[choice])

        if holds(reverted):
            return reverted
        found = []
        for order in (self._by_harm_for_size, self._ranked):
            rest = [index for index in order if index not in reverted]
            choices = [reverted.union(rest[:length]) for length in range(1, len(rest))]
            if (enough := bisect_left(choices, True, key=holds)) < len(choices):
                found.append(self._pruned(choices[enough], holds))
        if not found:
            raise self._refusal(results)
        return min(found, key=self._cost)

    def _by_rank(self, under: float) -> frozenset[int] | None:
        """The shortest prefix of the ranking that is enough and costs under `under`.

        More layers in float do not always measure better, so bisection could miss it.
        """
        for length in range(1, min(len(self._groups), _LONGEST_SCAN)):
            if self._cost(self._ranked[:length]) >= under:
                break
            if self._meets(self._ranked[:length]):
                return frozenset(self._ranked[:length])
        return None

    def _shortest(self, order: list[int]) -> frozenset[int] | None:
        """The first of `order` that are enough, by doubling and then bisection. One unit at least stays quantized."""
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
        return sum(self._groups[index].multiply_add_percent for index in sorted(reverted))

    def _meets(self, reverted: Iterable[int]) -> bool:
        key = frozenset(reverted)
        if key not in self._results:
            self._results[key] = self._evaluator.score(self._finish(self.variant(key)))
            self.progress.update()
        result = self._results[key]
        provable = self._gates if self._wider is None else self._gates.for_few_samples()
        return not self._gates.failures(result) and not provable.risks(result)

    def _refusal(self, results: Mapping[frozenset[int], Comparison]) -> BudgetNotMet:
        missed = [(key, result) for key, result in results.items() if self._gates.risks(result)]
        key, best = max(missed, key=lambda item: item[1].sqnr_db)
        kept = sum(len(group.members) for index, group in enumerate(self._groups) if index not in key)
        name = spelled(layer.format for layer in self._candidate.plan.layers if layer.is_quantized)
        return BudgetNotMet(
            f"the budget cannot be met with any layer in {name}. At best, with {kept} layer(s) in {name}, "
            f"{'; '.join(self._gates.risks(best))}. No model was written: loosen the budget, or give more samples"
            f"{'. FP16 rounds too, which --remainder fp32 avoids' * (self._candidate.settings.remainder == 'fp16')}"
        )
