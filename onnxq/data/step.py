"""One step of a model with state, as `streams` and `decoding` cut it from the user's data."""

from collections.abc import Callable
from dataclasses import dataclass

from onnxq.data.batch import RawFeed


@dataclass(frozen=True)
class Step:
    """A step's inputs, without the state. Read it before the next step is drawn, which may close its file."""

    read: Callable[[], RawFeed]
    starts_sequence: bool
    """Whether the state starts empty here."""
    starts_sample: bool
    """Whether a new sample is counted from here. A long recording is one sequence and many samples."""
