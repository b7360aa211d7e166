"""Texts as a source. `source` opens them, `files` and `records` read them, and `tokenizer` encodes them."""

from typing import Any

from onnxq.data.options import Data
from onnxq.data.token_inputs import mask_input
from onnxq.graph.ir import Model


def text_mask(model: Model, *sources: Any) -> str | None:
    """The input that is 0 at padding, if any of these sources is text. Opened samples have it as `Samples.mask`."""
    is_text = any(isinstance(source, Data) and source.tokenizer is not None for source in sources)
    return mask_input(model.graph.inputs) if is_text else None
