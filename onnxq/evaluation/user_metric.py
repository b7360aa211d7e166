"""The user's own metric: a function, or one in a script."""

import inspect
import math
import os
import re
import runpy
from dataclasses import replace
from functools import wraps
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from onnxq.data.python_objects import running_script
from onnxq.errors import Error, one_line
from onnxq.evaluation.criteria import Metric, Outputs
from onnxq.evaluation.reference import ReferenceRun
from onnxq.files import PathLike
from onnxq.numerics.arrays import Array, along
from onnxq.numerics.intervals import SCORE_LEVEL
from onnxq.results.comparison import Comparison

_EXTRAS = ("inputs", "indices")
_GROUPS = 10
_UNSEEN_MISSES = -math.log(1 - SCORE_LEVEL)  # how many may be expected where none was seen


class UserMetric:
    """Collects both models' outputs for the user's function, with the inputs and indices if it asks for them."""

    def __init__(self, function: Metric) -> None:
        self._function = function
        self._wanted: list[Outputs] = []
        self._given: list[Outputs] = []
        self._samples: list[Array] = []
        """For each run, the numbers of its samples."""
        self._sample_count = 0
        self._extras: dict[str, list[Any]] = {name: [] for name in wanted_extras(function)}

    def add(self, expected: ReferenceRun, outputs: Outputs) -> None:
        batch = expected.batch
        self._wanted.append(expected.outputs)
        self._given.append(outputs)
        self._sample_count += batch.samples
        self._samples.append(np.arange(self._sample_count - batch.count, self._sample_count))
        if "inputs" in self._extras:
            self._extras["inputs"].append(batch.feed)
        if "indices" in self._extras:
            self._extras["indices"].append(batch.numbers)

    def fill(self, result: Comparison, with_bound: bool) -> Comparison:
        """The result with the metric. Its bound takes a dozen more calls of the function."""
        score = self._call(self._wanted, self._given, self._extras)
        if not with_bound:
            return replace(result, metric=score)
        # A metric that counts right answers stays the same when the error shrinks a little. It shows no chance of a
        # miss until it has seen one, so it is allowed a few, each of which costs one sample's share of its scale.
        is_stepwise = self._with_error_scaled(0.99) == score
        perfect = self._call(self._wanted, self._wanted, self._extras) if is_stepwise else math.inf
        unseen = _UNSEEN_MISSES * max(abs(perfect), 1) / self._sample_count if math.isfinite(perfect) else 0
        with np.errstate(invalid="ignore"):  # an infinite score has no spread
            low = score - math.hypot(self._margin_for_chance(), unseen)
        return replace(result, metric=score, metric_low=low, metric_ceiling=perfect if unseen else None)

    def _margin_for_chance(self) -> float:
        """How far the score may be too high by chance, from a jackknife over groups of samples.

        A function with neither `inputs` nor `indices` may pair the runs with labels of its own by their position.
        So there a group keeps its place, and only loses its error.
        """
        from scipy.special import stdtrit  # slow to import

        groups = min(_GROUPS, self._sample_count)
        if groups < 2:
            return math.inf
        if self._extras and all(len(numbers) == 1 for numbers in self._samples):
            scores = [self._without_runs(group, groups) for group in range(groups)]
            standard_error = np.std(scores) * math.sqrt(groups - 1)
        else:
            scores = [self._without_error(group, groups) for group in range(groups)]
            standard_error = np.std(scores, ddof=1) * math.sqrt(groups)
        return float(stdtrit(groups - 1, SCORE_LEVEL) * standard_error)

    def _with_error_scaled(self, factor: float) -> float:
        runs = zip(self._wanted, self._given, strict=True)
        scaled = [_error_scaled(want, got, factor) for want, got in runs]
        return self._call(self._wanted, scaled, self._extras)

    def _without_runs(self, group: int, groups: int) -> float:
        kept = [numbers[0] % groups != group for numbers in self._samples]
        wanted = list(compress(self._wanted, kept))
        given = list(compress(self._given, kept))
        extras = {name: list(compress(values, kept)) for name, values in self._extras.items()}
        return self._call(wanted, given, extras)

    def _without_error(self, group: int, groups: int) -> float:
        runs = zip(self._wanted, self._given, self._samples, strict=True)
        mixed = [_exact_in_rows(want, got, numbers % groups == group) for want, got, numbers in runs]
        return self._call(self._wanted, mixed, self._extras)

    def _call(self, wanted: list[Outputs], given: list[Outputs], extras: dict[str, list[Any]]) -> float:
        score = self._function(wanted, given, **extras)
        try:
            return float(score)
        except (TypeError, ValueError) as cause:
            raise Error(f"metric: got {one_line(repr(score))} from it, expected one number") from cause


def _error_scaled(want: Outputs, got: Outputs, factor: float) -> Outputs:
    """A model's outputs with their error multiplied. Only float arrays of FP32's shape change."""
    found = dict(got)
    for name, values in want.items():
        if isinstance(values, np.ndarray) and values.dtype.kind == "f" and values.shape == np.shape(got[name]):
            with np.errstate(all="ignore"):
                moved = np.asarray(values + factor * (got[name] - values), values.dtype)
            found[name] = np.where(np.isfinite(moved), moved, got[name])
    return found


def _exact_in_rows(want: Outputs, got: Outputs, rows: Array) -> Outputs:
    """One run's outputs, with FP32's for the chosen samples."""
    if rows.all():
        return want
    mixed = dict(got)
    for name, values in want.items():
        has_rows = isinstance(values, np.ndarray) and values.shape[:1] == rows.shape
        if has_rows and values.shape == np.shape(got[name]):
            mixed[name] = np.where(along(rows, 0, values.ndim), values, got[name])
    return mixed


def wanted_extras(function: Metric) -> list[str]:
    """Which of `inputs` and `indices` the function asks for. One that has a default of its own keeps that."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # some built-in functions have none
        return []
    extras = []
    for position, parameter in enumerate(signature.parameters.values()):
        follows_outputs = position >= 2 or parameter.kind is parameter.KEYWORD_ONLY
        has_own_default = parameter.default is not parameter.empty and parameter.default is not None
        if parameter.name in _EXTRAS and follows_outputs and not has_own_default:
            extras.append(parameter.name)
    try:
        signature.bind([], [], **dict.fromkeys(extras))
    except TypeError:
        raise Error(
            f"metric: got a function of {signature}, expected one of (fp32, quantized), "
            "which may also take `inputs` and `indices`"
        ) from None
    return extras


def script_of(metric: PathLike) -> tuple[Path, str]:
    """The file and the function that `script.py[:function]` names."""
    named = re.fullmatch(r"(.+\.py)(?::(\w+))?", os.fspath(metric))
    if named is None or not Path(named[1]).is_file():
        raise Error(f"metric: got {os.fspath(metric)!r}, expected a function, or an existing script.py[:function]")
    return Path(named[1]), named[2] or "metric"


def load_metric(metric: PathLike) -> Metric:
    """The function in a script. Whatever it raises becomes one message."""
    path, name = script_of(metric)
    with running_script(path):
        function = runpy.run_path(str(path), run_name=path.stem).get(name)
    if not callable(function):
        raise Error(f"{path}: got no function {name!r}, expected one that returns a score. Name it as {path}:NAME")

    @wraps(function)
    def guarded(*runs: list[Outputs], **extras: Any) -> float:
        with running_script(path):
            return function(*runs, **extras)

    return guarded
