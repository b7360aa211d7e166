"""Reading what `trtexec` writes: the reason in its log, and its file of outputs."""

import math
import re
from collections.abc import Container
from contextlib import suppress

import numpy as np

from onnxq.numerics.arrays import Array

# A message goes on until the next line that has a date, or until the last line.
_FAILURE = re.compile(r"\[[EF]\] (?:\[TRT\] )?(.*(?:\n(?!\[\d+/\d+/\d+|&&&&).*)*)")
# The file is no valid JSON where a value is not finite or is a character, or where the data decides a shape.
_OUTPUT = re.compile(
    rb'"name" : "(?P<name>[^\r\n]*)"\s*, "dimensions" : "(?P<shape>[^"]*)"\s*, "values" : \[ '
    rb"(?:Final shape is (?P<final_shape>\S*) reported by the output allocator\.\r?\n)?"
)
_SEPARATOR = b", "


def failure_reason(log: str) -> str:
    """Why a run failed."""
    messages = _FAILURE.findall(log)
    # The parser first prints the node that it failed on, which would crowd out the reason.
    reasons = [message for message in messages if "ERROR" in message]
    return " ".join(reasons or messages or log.splitlines()[-3:])


def read_outputs(content: bytes, characters: Container[str]) -> dict[str, Array]:
    """The flattened values of each output that has them. Those named in `characters` were printed as bytes."""
    outputs = {}
    for found in _OUTPUT.finditer(content):
        name = found["name"].decode(errors="replace")
        shape = found["final_shape"] or found["shape"]
        if b"-1" in shape:  # before 10.4, it does not learn the shape that the data gave
            continue
        with suppress(ValueError):
            if name in characters:
                outputs[name] = _characters(content, found.end(), math.prod(map(int, re.findall(rb"\d+", shape))))
            else:
                numbers = content[found.end() : content.index(b"]", found.end())]
                outputs[name] = np.array(numbers.decode().replace(",", " ").split(), float)
    return outputs


def _characters(content: bytes, start: int, count: int) -> Array:
    step = 1 + len(_SEPARATOR)
    values = content[start : start + step * count : step]
    if not content.startswith(_SEPARATOR.join(bytes([value]) for value in values) + b" ]", start):
        raise ValueError("they are not single characters")
    return np.frombuffer(values, np.uint8).astype(float)
