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


def read_outputs(content: bytes, as_characters: Container[str]) -> dict[str, Array]:
    """The values of each output that has them, as float64. Those in `as_characters` were printed as raw bytes."""
    outputs = {}
    for found in _OUTPUT.finditer(content):
        name = found["name"].decode(errors="replace")
        printed_shape = found["final_shape"] or found["shape"]
        if b"-1" in printed_shape:  # before 10.4, it does not learn the shape that the data gave
            continue
        shape = [int(length) for length in re.findall(rb"\d+", printed_shape)]
        size = math.prod(shape)
        start = found.end()
        with suppress(ValueError):
            values = _characters(content, start, size) if name in as_characters else _numbers(content, start)
            outputs[name] = values.reshape(shape) if values.size == size else values
    return outputs


def _numbers(content: bytes, start: int) -> Array:
    text = content[start : content.index(b"]", start)].decode()
    return np.array(text.replace(",", " ").split(), float)


def _characters(content: bytes, start: int, count: int) -> Array:
    step = 1 + len(_SEPARATOR)
    values = content[start : start + step * count : step]
    expected_text = _SEPARATOR.join(bytes([value]) for value in values) + b" ]"
    if not content.startswith(expected_text, start):
        raise ValueError("they are not single characters")
    return np.frombuffer(values, np.uint8).astype(float)
