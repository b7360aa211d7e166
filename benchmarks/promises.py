"""What onnxq says of random graphs, beside what fresh data gives in ONNX's reference evaluator, which rounds FP16.

`python -m benchmarks.promises [FIRST_SEED [GRAPHS]]` prints the table alone, and each promise that was broken.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from tabulate import tabulate

import onnxq
from benchmarks.random_graphs import HEAVY_TAILS, Feed, RandomModel, random_model

FIRST_SEED = 100_000
GRAPHS = 400
FRESH_SAMPLES = 2000
_SAMPLE_COUNTS = (12, 16, 24, 48, 64, 128, 128, 256)
_FORMATS = ("int8", "int8", "int8", "int8", "fp16", "fp16", "fp8", "int4")
_GOOD_SCORES = {"classify": 95, "embed": 90}
_GOOD_DB = 25
_GOOD_DB_WITH_SCORE = 10
_NEIGHBOURS = 10
_WRONG_LABELS = 0.1


@dataclass(frozen=True)
class Fresh:
    """A file's figures on fresh data."""

    sqnr_db: float
    score: float | None
    drop: float | None
    mean_error: float


@dataclass(frozen=True)
class Case:
    """One graph, quantized by default and then under one budget."""

    seed: int
    head: str
    distribution: str
    layer_format: str
    samples: int
    verdict: str
    said_db: float
    bound_db: float
    fresh: Fresh
    is_really_good: bool
    budget: dict[str, float]
    budget_holds: bool | None
    """None where onnxq refused the budget."""

    @property
    def is_overstated(self) -> bool:
        return self.verdict == "good" and self.fresh.sqnr_db < self.said_db - 6

    @property
    def breaks_a_promise(self) -> bool:
        return (self.verdict == "good" and not self.is_really_good) or self.is_overstated or self.budget_holds is False


def case(seed: int) -> Case:
    random = np.random.default_rng(seed)
    model = random_model(random)
    samples = int(random.choice(_SAMPLE_COUNTS))
    layer_format = str(random.choice(_FORMATS))
    is_textbook = layer_format == "int8" and random.random() < 0.2
    choices: dict[str, object] = {"format": layer_format}
    if layer_format == "int4":
        choices["block_size"] = 32
    if is_textbook:
        choices["method"] = "percentile"
    recipe = onnxq.Recipe(**choices)
    data = model.draw(samples)
    unseen = model.draw(FRESH_SAMPLES)
    want = _outputs(model.proto, unseen)
    unseen_labels = _labels(want["y"], random)

    def quantized(**options: object) -> onnxq.Quantized:
        return onnxq.quantize(model.proto, data, recipe, task=model.task, **options)

    def on_fresh_data(result: onnxq.Quantized) -> Fresh:
        return _fresh(model, unseen, unseen_labels, want, _outputs(result.model, unseen))

    result = quantized()
    said = result.summary.comparison
    fresh = on_fresh_data(result)
    budget, is_kept = _budget(model, fresh, random)
    judging = {"labels": _labels(_outputs(model.proto, data)["y"], random)} if "max_drop" in budget else {}
    if "min_metric" in budget:
        judging["metric"] = _negated_error if model.task == "raw" else _same_classes
    try:
        budget_holds = bool(is_kept(on_fresh_data(quantized(**budget, **judging))))
    except onnxq.Error:
        budget_holds = None
    if model.task == "raw":
        is_good = fresh.sqnr_db >= _GOOD_DB
    else:
        is_good = fresh.score >= _GOOD_SCORES[model.task] and fresh.sqnr_db >= _GOOD_DB_WITH_SCORE
    return Case(
        seed=seed,
        head=model.head,
        distribution=model.distribution,
        layer_format=layer_format,
        samples=samples,
        verdict=said.verdict,
        said_db=said.sqnr_db,
        bound_db=said.sqnr_low_db,
        fresh=fresh,
        is_really_good=is_good,
        budget=budget,
        budget_holds=budget_holds,
    )


def _budget(model: RandomModel, fresh: Fresh, random: np.random.Generator) -> tuple[dict, Callable[[Fresh], bool]]:
    """A budget near what the default really gives, where it is easiest to be wrong, and the test of it."""
    loss = random.uniform(0.6, 1.6)  # as a multiple of the default's
    if model.task == "raw":
        if model.head != "raw" or random.random() < 0.6:
            limit = round(fresh.sqnr_db - 20 * np.log10(loss), 1)
            return {"min_sqnr": limit}, lambda one: one.sqnr_db >= limit
        limit = -loss * fresh.mean_error
        return {"min_metric": limit}, lambda one: -one.mean_error >= limit
    limit = round(100 - loss * max(100 - fresh.score, 1), 1)
    kind = "min_score" if model.task == "embed" else random.choice(["min_score", "min_agreement", "max_drop", "metric"])
    if kind == "max_drop":
        return {"max_drop": 100 - limit}, lambda one: one.drop <= 100 - limit
    if kind == "metric":
        limit -= 10  # a count of right answers has no near misses, so few samples prove only a loose limit
        return {"min_metric": limit / 100}, lambda one: one.score >= limit
    return {str(kind): limit}, lambda one: one.score >= limit


def _negated_error(fp32: list[Feed], quantized: list[Feed]) -> float:
    return -np.mean([np.abs(a["y"] - b["y"]).mean() for a, b in zip(fp32, quantized, strict=True)])


def _same_classes(fp32: list[Feed], quantized: list[Feed]) -> float:
    return np.mean([a["y"].argmax() == b["y"].argmax() for a, b in zip(fp32, quantized, strict=True)])


def _labels(scores: np.ndarray, random: np.random.Generator) -> np.ndarray:
    best = scores.argmax(-1)
    return np.where(random.random(best.shape) < _WRONG_LABELS, random.integers(scores.shape[-1], size=best.shape), best)


def _outputs(proto: onnx.ModelProto, feed: Feed) -> Feed:
    """The outputs that a user reads. A model with state is run step by step, on its own state."""
    evaluator = ReferenceEvaluator(proto)
    names = [output.name for output in proto.graph.output]
    with np.errstate(all="ignore"):
        if "next_state" not in names:
            return dict(zip(names, map(np.float64, evaluator.run(None, feed)), strict=True))
        state = np.zeros_like(feed["x"][:, 0])
        steps = []
        for x in feed["x"].swapaxes(0, 1):
            y, state = evaluator.run(None, {"x": x, "state": state})
            steps.append(y)
    return {"y": np.float64(np.concatenate(steps))}


def _fresh(model: RandomModel, feed: Feed, labels: np.ndarray, want: Feed, got: Feed) -> Fresh:
    sqnr_db = min(_sqnr_db(want[name], got[name], feed.get("allowed", True)) for name in want)
    score = drop = None
    if model.task == "classify":
        first = want["y"].argmax(-1)
        second = got["y"].argmax(-1)
        score = 100 * float(np.mean(first == second))
        drop = 100 * float(np.mean(first == labels) - np.mean(second == labels))
    if model.task == "embed":
        score = 100 * float((_nearest(want["y"]) & _nearest(got["y"])).sum(1).mean()) / _NEIGHBOURS
    return Fresh(sqnr_db, score, drop, float(np.abs(want["y"] - got["y"]).mean()))


def _sqnr_db(want: np.ndarray, got: np.ndarray, is_real: np.ndarray | bool) -> float:
    """The variance over the samples against the squared error, where no mask applies."""
    real = np.ma.masked_array(want, ~np.broadcast_to(is_real, want.shape))
    noise = np.nan_to_num(np.square(real - got).sum(), nan=np.inf)
    return float(10 * np.log10(np.square(real - real.mean(0)).sum()) - 10 * np.log10(max(noise, 1e-300)))


def _nearest(vectors: np.ndarray) -> np.ndarray:
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    similarities = units @ units.T
    np.fill_diagonal(similarities, -np.inf)
    return similarities >= np.partition(similarities, -_NEIGHBOURS)[:, [-_NEIGHBOURS]]


def promises(_: object = None) -> Iterator[dict[str, object]]:
    """400 random graphs, each scored on 2,000 fresh samples by ONNX's reference evaluator."""
    return rows(cases(range(FIRST_SEED, FIRST_SEED + GRAPHS)))


def cases(seeds: Iterable[int]) -> list[Case]:
    found = []
    for seed in seeds:
        try:
            found.append(case(seed))
        except onnxq.Error as refusal:  # as where a format can take none of the layers
            print(f"seed {seed}: {refusal}", file=sys.stderr)
    return found


def rows(every: Sequence[Case]) -> Iterator[dict[str, object]]:
    groups = {
        "12 to 24 samples": [one for one in every if one.samples <= 24],
        "48 or 64": [one for one in every if 24 < one.samples <= 64],
        "128 or 256": [one for one in every if one.samples > 64],
        "light tails": [one for one in every if one.distribution not in HEAVY_TAILS],
        "heavy tails": [one for one in every if one.distribution in HEAVY_TAILS],
        "all": every,
    }
    for label, some in groups.items():
        good = [one for one in some if one.verdict == "good"]
        yield {
            "graphs": f"{label} ({len(some)})",
            '"good" holds': _count(one.is_really_good for one in good),
            "good, and 6 dB under what was said": sum(one.is_overstated for one in good),
            '"met" holds': _count(one.budget_holds for one in some if one.budget_holds is not None),
            "SQNR's bound holds": _count(one.fresh.sqnr_db >= one.bound_db for one in some),
            "really good, and called so": _count(one.verdict == "good" for one in some if one.is_really_good),
            "really good, and called bad": sum(one.verdict == "bad" for one in some if one.is_really_good),
        }


def _count(flags: Iterable[bool]) -> str:
    listed = list(flags)
    return f"{sum(listed)} of {len(listed)}"


def main(first_seed: int = FIRST_SEED, graphs: int = GRAPHS) -> None:
    every = cases(range(first_seed, first_seed + graphs))
    print(tabulate(list(rows(every)), "keys", "github"))
    for one in every:
        if one.breaks_a_promise:
            print(one)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
