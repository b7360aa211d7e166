"""Hugging Face's preprocessor_config.json, read as data. `images` and `audio` each carry out its steps."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxq.data.stored_array import StoredArray
from onnxq.errors import Error, quoted
from onnxq.files import read_json_object
from onnxq.graph.ir import Tensor
from onnxq.numerics.arrays import Array

# These name the class or its version, or are about labels or batches. None changes one sample's values.
_NOT_STEPS = frozenset(
    {
        "feature_extractor_type",
        "image_processor_type",
        "processor_class",
        "tokenizer_class",
        "transformers_version",
        "return_attention_mask",
        "padding_side",
        "do_convert_annotations",
        "do_reduce_labels",
        "reduce_labels",
        "format",
    }
)


class Preprocessor:
    """The settings in one file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._settings = read_json_object(path, "a preprocessor_config.json")

    @property
    def is_for_audio(self) -> bool:
        return self.has("sampling_rate")

    @property
    def class_name(self) -> str:
        return str(self.get("image_processor_type", None) or self.get("feature_extractor_type", ""))

    def has(self, key: str) -> bool:
        return self._settings.get(key) is not None

    def get(self, key: str, default: Any) -> Any:
        return self._settings[key] if self.has(key) else default

    def count(self, key: str, most: int, default: int | None = None) -> int:
        """A setting that must be a whole number from 1 to `most`."""
        value = self.get(key, default)
        if not is_count(value, most):
            raise self.refusal(key, f"a whole number from 1 to {most}")
        return int(value)

    def numbers(self, key: str, default: float, most_count: int = 1) -> Array:
        """A setting that must be one finite number, or `most_count` of them."""
        value = self.get(key, default)
        values = value if isinstance(value, list) else [value]
        are_numbers = all(isinstance(number, int | float) and np.isfinite(number) for number in values)
        if not are_numbers or len(values) not in (1, most_count):
            raise self.refusal(key, "a number" if most_count == 1 else f"one number, or {most_count}")
        return np.array(values, np.float32)

    def require_only(self, known: Collection[str]) -> None:
        """Refuse any setting that is turned on and that onnxq does not carry out."""
        turned_on = [key for key, value in self._settings.items() if value and not key.startswith("_")]
        unknown = [key for key in turned_on if key not in known and key not in _NOT_STEPS]
        if unknown:
            raise Error(
                f"{self.path}: got the step(s) {quoted(unknown)}, which onnxq does not know. Apply this preprocessor "
                "yourself, and give its arrays as .npz files"
            )

    def refusal(self, key: str, expected: str) -> Error:
        return Error(f"{self.path}: got {self._settings.get(key)!r:.80} for {key!r}, expected {expected}. Mend it")


def is_count(value: Any, most: int) -> bool:
    """Whether a value is a whole number from 1 to `most`."""
    return isinstance(value, int | float) and 1 <= value <= most and value == int(value)


def input_for(kind: str, inputs: Sequence[Tensor]) -> Tensor:
    """The one input that takes images or clips. Any other must be a mask of their padding."""
    takers = [tensor for tensor in inputs if "mask" not in tensor.name.lower()] if len(inputs) > 1 else inputs
    if len(takers) != 1:
        raise Error(
            f"data: got {kind}, which fill one input; the model has {quoted(tensor.name for tensor in inputs)}. "
            "Give .npz files or a script that fill them all"
        )
    return takers[0]


def unpadded_feed(inputs: Sequence[Tensor], taker: Tensor, values: Array | StoredArray) -> dict[str, Any]:
    """The feed of one sample. A mask is all ones, with the sample's last axes where the model fixes none."""
    feed: dict[str, Any] = {taker.name: values}
    for mask in inputs:
        if mask is not taker:
            later_axes = range(1 - (mask.rank or 2), 0)
            feed[mask.name] = np.ones([1, *(mask.dim(axis) or values.shape[axis] for axis in later_axes)], np.int64)
    return feed
