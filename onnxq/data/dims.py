"""`--dim`: the sizes that the user gives to a model's symbolic dimensions."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from typing import TYPE_CHECKING, Any

from onnxq.errors import Error, quoted

if TYPE_CHECKING:  # `--help` reads this file, and onnx takes long to import
    from onnxq.graph.ir import Model

Range = tuple[int, int]
AxisRanges = Mapping[tuple[str, int], Range]
"""The least and the greatest length, by an input's name and its axis."""
Ends = dict[str, tuple[list[int], list[int]]]
"""For each input, the least and the greatest of some integers: its axes' lengths, or its values."""
GivenDims = str | Sequence[str] | Mapping[str, Any] | None
"""Each as "NAME=N" or "NAME=MIN:MAX", or a dict of sizes and of (least, greatest) pairs."""

_DIM = re.compile(r"\s*(.+?)\s*=\s*([0-9]{1,9})\s*(?::\s*([0-9]{1,9})\s*)?")


def parse_dims(given: GivenDims) -> dict[str, Range]:
    """Each dimension's range. A single size is a range of one."""
    dims: dict[str, Range] = {}
    for text in _as_texts(given):
        found = _DIM.fullmatch(text) if isinstance(text, str) else None
        if found is None:
            raise Error(f"dim: got {text!r}, expected NAME=N or NAME=MIN:MAX, such as sequence_length=1:512")
        name = found[1]
        least = int(found[2])
        most = int(found[3] or least)
        if most < max(least, 1):
            raise Error(f"dim: got {text!r}, expected a greatest size of at least {max(least, 1)}")
        if dims.setdefault(name, (least, most)) != (least, most):
            raise Error(f"dim: got {name!r} twice, with different sizes. Give one range, as {name}=MIN:MAX")
    return dims


def _as_texts(given: GivenDims) -> Sequence[Any]:
    if isinstance(given, Mapping):
        return [f"{name}={_sizes_text(sizes)}" for name, sizes in given.items()]
    if given is None:
        return []
    return given if isinstance(given, list | tuple) else [given]


def _sizes_text(sizes: Any) -> str:
    return ":".join(map(str, sizes)) if isinstance(sizes, list | tuple) else str(sizes)


def axis_ranges(model: "Model", given: GivenDims) -> AxisRanges:
    """The range of each input axis that is named after one of the dimensions, or after a sum of them."""
    dims = parse_dims(given)
    names = {}
    for tensor in model.graph.inputs:
        for axis, name in enumerate(tensor.shape or ()):
            if isinstance(name, str) and name not in ("", "?"):
                names[tensor.name, axis] = name
    if unknown := [name for name in dims if name not in names.values()]:
        raise _unknown_dims(unknown, dict.fromkeys(names.values()))

    ranges = {}
    for place, name in names.items():
        terms = [name] if name in dims else [term.strip() for term in name.split("+")]
        if all(term in dims for term in terms):
            ranges[place] = (sum(dims[term][0] for term in terms), sum(dims[term][1] for term in terms))
    return ranges


def dims_of_each(models: Sequence["Model"], given: GivenDims) -> list[dict[str, Range]]:
    """For each of several models, the dimensions that it has. One that none has is refused."""
    dims = parse_dims(given)
    names = [{name for tensor in model.graph.inputs for name in tensor.shape or ()} for model in models]
    known = {name: None for own in names for name in sorted(own, key=str) if isinstance(name, str)}
    if unknown := [name for name in dims if name not in known]:
        raise _unknown_dims(unknown, known)
    return [{name: ends for name, ends in dims.items() if name in own} for own in names]


def _unknown_dims(unknown: Iterable[str], known: Iterable[str]) -> Error:
    return Error(
        f"--dim: got {quoted(unknown)}, expected a symbolic dimension of the model's inputs. It has {quoted(known, 32)}"
    )


def with_ranges(shapes: Ends, ranges: AxisRanges) -> Ends:
    """The shapes with these ranges. An axis that varied as one of them, or as the sum of two axes, still does.

    So a decoder's mask stays as long as its cache and its new tokens together.
    """
    seen: dict[tuple[str, int], Range] = {}
    for name, (least, most) in shapes.items():
        seen |= {(name, axis): ends for axis, ends in enumerate(zip(least, most, strict=True))}
    varying = {place: ends for place, ends in seen.items() if ends[0] < ends[1]}
    changed = {varying[place]: ends for place, ends in ranges.items() if place in varying}
    for first, second in combinations(dict.fromkeys(varying.values()), 2):
        total = _added(first, second)
        if total in varying.values() and (first in changed or second in changed):
            changed.setdefault(total, _added(changed.get(first, first), changed.get(second, second)))

    result: Ends = {name: ([], []) for name in shapes}
    for place, ends in seen.items():
        low, high = ranges.get(place) or changed.get(ends, ends)
        name, _ = place
        result[name][0].append(low)
        result[name][1].append(high)
    return result


def _added(first: Range, second: Range) -> Range:
    return first[0] + second[0], first[1] + second[1]
