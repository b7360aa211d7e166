"""The user's own metric: a function, or one in a script."""

import inspect
import os
import re
import runpy
from functools import wraps
from pathlib import Path
from typing import Any

from onnxq.data.python_objects import running_script
from onnxq.errors import Error, one_line
from onnxq.evaluation.criteria import Metric, Outputs
from onnxq.evaluation.reference import ReferenceRun
from onnxq.files import PathLike

_EXTRAS = ("inputs", "indices")


class UserMetric:
    """Collects both models' outputs for the user's function, with the inputs and indices if it asks for them."""

    def __init__(self, function: Metric) -> None:
        self._function = function
        self._runs: tuple[list[Outputs], list[Outputs]] = ([], [])
        self._extras: dict[str, list[Any]] = {name: [] for name in wanted_extras(function)}

    def add(self, expected: ReferenceRun, outputs: Outputs) -> None:
        batch = expected.batch
        self._runs[0].append(expected.outputs)
        self._runs[1].append(outputs)
        for name, values in self._extras.items():
            values.append(batch.feed if name == "inputs" else list(range(batch.first, batch.first + batch.count)))

    def result(self) -> float:
        score = self._function(*self._runs, **self._extras)
        try:
            return float(score)
        except (TypeError, ValueError) as cause:
            raise Error(f"metric: got {one_line(repr(score))} from it, expected one number") from cause


def wanted_extras(function: Metric) -> list[str]:
    """Which of `inputs` and `indices` the function asks for. One that has a default of its own keeps that."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # some built-in functions have none
        return []
    later = [x for i, x in enumerate(signature.parameters.values()) if i > 1 or x.kind is x.KEYWORD_ONLY]
    extras = [x.name for x in later if x.name in _EXTRAS and (x.default is x.empty or x.default is None)]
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
