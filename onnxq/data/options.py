"""Where samples come from, and how to read them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from onnxq.data.dims import GivenDims, parse_dims
from onnxq.errors import Error, quoted

PREPROCESSING = ("imagenet", "yolo")
LARGEST_IMAGE_SIDE = 16384


@dataclass(frozen=True)
class Data:
    """A source of samples with options for reading it. Each is the command-line option of the same name."""

    source: Any
    _: KW_ONLY
    max_samples: int | None = None
    batch_size: int | None = None
    preprocess: str | None = None
    size: int | Sequence[int] | None = None
    """One side, or height and width."""
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    bgr: bool = False
    preprocessor: str | os.PathLike[str] | None = None
    """A preprocessor_config.json, for a folder of images or of clips."""
    tokenizer: str | os.PathLike[str] | None = None
    """A tokenizer.json. The source is then a file of texts, a list of texts, pairs or rows, or a dict of columns."""
    column: str | Sequence[str] = ()
    """The column that holds the texts, or two for pairs."""
    max_tokens: int | None = None
    state: str | Sequence[str] | Mapping[str, str] = ()
    """Each as "INPUT=OUTPUT", with globs: that output is the next step's input."""
    dim: GivenDims = ()
    """The sizes of symbolic dimensions, in state that onnxq makes and in the shapes that TensorRT builds for."""

    def __post_init__(self) -> None:
        for option_field in fields(self):
            if option_field.kw_only:
                object.__setattr__(self, option_field.name, _plain(getattr(self, option_field.name)))
        self._check_counts()
        self._check_image_options()
        self._check_text_options()
        parse_dims(self.dim)
        if isinstance(self.state, Mapping):
            pairs = tuple(f"{name}={output}" for name, output in self.state.items())
            object.__setattr__(self, "state", pairs)
        if not all(_is_state_pair(pair) for pair in as_tuple(self.state)):
            raise Error(f"state: got {self.state!r}, expected INPUT=OUTPUT, such as 'past.*=present.*'")

    @property
    def has_image_options(self) -> bool:
        return self.bgr or any(value is not None for value in (self.preprocess, self.size, self.mean, self.std))

    def _check_counts(self) -> None:
        for option in ("max_samples", "batch_size", "max_tokens"):
            count = getattr(self, option)
            if count is not None and (not isinstance(count, int) or count < 1):
                raise Error(f"{option}: got {count!r}, expected a whole number from 1 up")

    def _check_image_options(self) -> None:
        if not isinstance(self.preprocessor, str | os.PathLike | None):
            found = type(self.preprocessor).__name__
            raise Error(f"preprocessor: got {found}, expected the path of a preprocessor_config.json")
        if self.preprocessor is not None and self.has_image_options:
            raise Error("got --preprocessor beside --preprocess, --size, --mean, --std or --bgr. Give one or the other")
        if self.preprocess not in (None, *PREPROCESSING):
            raise Error(f"preprocess: got {self.preprocess!r}, expected one of {quoted(PREPROCESSING)}")
        sides = as_tuple(self.size)
        if len(sides) > 2 or not all(isinstance(side, int) and 0 < side <= LARGEST_IMAGE_SIDE for side in sides):
            raise Error(f"size: got {self.size!r}, expected a side, or height and width, up to {LARGEST_IMAGE_SIDE}")
        for option in ("mean", "std"):
            given = getattr(self, option)
            numbers = as_tuple(given)
            if len(numbers) not in (0, 1, 3) or not all(isinstance(number, int | float) for number in numbers):
                raise Error(f"{option}: got {given!r}, expected one number, or one for each of R, G, B")
        if 0 in as_tuple(self.std):
            raise Error(f"std: got {self.std!r}, expected numbers that are not zero")

    def _check_text_options(self) -> None:
        if not isinstance(self.tokenizer, str | os.PathLike | None):
            raise Error(f"tokenizer: got {type(self.tokenizer).__name__}, expected the path of a tokenizer.json")
        columns = as_tuple(self.column)
        if len(columns) > 2 or not all(isinstance(name, str) for name in columns):
            raise Error(f"column: got {self.column!r}, expected the name of one column, or of two for pairs")

    def require_tokenizer_for_options(self) -> None:
        """A model's folder may bring the tokenizer, so this waits until the data is opened."""
        for flag, value in (("--max-tokens", self.max_tokens), ("--column", self.column)):
            if value and self.tokenizer is None:
                raise Error(f"{flag} is about text, and got no --tokenizer. Drop it, or give texts and a --tokenizer")


def _is_state_pair(pair: Any) -> bool:
    """Whether it has the form "INPUT=OUTPUT"."""
    if not isinstance(pair, str):
        return False
    name, _, output = pair.partition("=")
    return bool(name and output)


def _plain(value: Any) -> Any:
    """Python's own numbers in place of numpy's or torch's, also inside a list or a tuple."""
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, tuple):
        return tuple(_plain(item) for item in value)
    return value.tolist() if hasattr(value, "tolist") else value


def as_tuple(value: Any) -> tuple[Any, ...]:
    """An option that may be absent, one value or several, as a tuple."""
    if value is None:
        return ()
    return tuple(value) if isinstance(value, list | tuple) else (value,)
