"""A tokenizer.json, run by the `tokenizers` library with its own settings for truncation and padding."""

import importlib.util
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from onnxq.data.text.records import Text
from onnxq.errors import Error, one_line
from onnxq.files import read_text

Settings = dict[str, Any]
_LARGEST_FILE = 1 << 30
_CONFIG_FILES = ("special_tokens_map.json", "tokenizer_config.json")
_PAD_TOKENS = ("<pad>", "[PAD]", "<|pad|>", "<|padding|>", "<PAD>", "[pad]")
_END_TOKEN = re.compile(r"end_?of_?text|</s>|eos", re.IGNORECASE)


@dataclass(frozen=True)
class Lengths:
    """How texts are truncated and padded."""

    limit: int
    """The length at which a text is truncated."""
    pads: bool
    padded: int | None
    """The length that every text is padded to. With None, it is that of the longest text in the batch."""
    multiple: int
    """Padding rounds the length up to a multiple of this."""


class Encoder:
    """The library's tokenizer for some settings."""

    def __init__(self, settings: Settings) -> None:
        from tokenizers import Tokenizer

        # Release 1 encodes only once compiled. Python 3.10 and transformers still need the releases before it.
        tokenizer: Any = Tokenizer.from_str(json.dumps(settings))
        self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

    def encode(self, texts: Sequence[Text], origin: str) -> list[Any]:
        try:
            return self._tokenizer.encode_batch(list(texts))
        except Exception as cause:  # the library raises no narrower class
            fix = "Raise --max-tokens, or mend that text" if "Truncation" in str(cause) else "Mend that text"
            raise Error(f"{origin}: got a text that the tokenizer refuses ({one_line(cause)}). {fix}") from None

    def decode(self, ids: Sequence[int]) -> str:
        """The text, without the special tokens."""
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=True)).strip()

    def id_of(self, token: Any) -> int | None:
        return self._tokenizer.token_to_id(token) if isinstance(token, str) else None


class TokenizerFile:
    """A tokenizer.json. What it leaves unset comes from the files that transformers saves beside it."""

    def __init__(self, path: Path) -> None:
        if importlib.util.find_spec("tokenizers") is None:
            raise Error(
                "text needs the tokenizers library, which is not installed. Install onnxq with its extra `text`"
            )
        self.path = path
        content = read_text(path, "a tokenizer.json", _LARGEST_FILE)
        try:
            self._settings: Settings = json.loads(content)
            self.whole = Encoder(self._settings | {"padding": None, "truncation": None})
            """An encoder that neither truncates nor pads."""
            if self._settings.get("padding") or self._settings.get("truncation"):
                Encoder(self._settings)  # only to have the library check those settings too
        except Exception as cause:
            raise Error(f"{path}: got another kind of file ({one_line(cause)}), expected a tokenizer.json") from None
        self._padding: Settings = self._settings.get("padding") or {}
        self._truncation: Settings = self._settings.get("truncation") or {}

    @property
    def pads(self) -> bool:
        return bool(self._padding)

    @property
    def limit(self) -> int | None:
        """The length at which it truncates."""
        return self._truncation.get("max_length")

    @property
    def fixed_length(self) -> int | None:
        """The length that it pads every text to."""
        strategy = self._padding.get("strategy")
        return strategy["Fixed"] if isinstance(strategy, dict) else None

    @property
    def multiple(self) -> int:
        """It pads to a multiple of this."""
        return self._padding.get("pad_to_multiple_of") or 1

    @cached_property
    def unknown_id(self) -> int | None:
        model = self._settings["model"]
        return model["unk_id"] if "unk_id" in model else self.whole.id_of(model.get("unk_token"))

    @cached_property
    def pad_id(self) -> int | None:
        """The id that it pads with. CLIP and GPT-2 have no pad token, and pad with the token that ends a text."""
        if self._padding:
            return self._padding["pad_id"]
        configured = self._config.get("pad_token")
        if isinstance(configured, dict):
            configured = configured.get("content")
        special = [token["content"] for token in self._settings.get("added_tokens") or () if token.get("special")]
        end_tokens = [token for token in special if _END_TOKEN.search(token)]
        for token in (configured, *_PAD_TOKENS, *end_tokens):
            token_id = self.whole.id_of(token)
            if token_id is not None:
                return token_id
        return None

    def encoder(self, lengths: Lengths) -> Encoder:
        """An encoder with these lengths, and otherwise the file's own settings."""
        truncation = {"direction": self._side("truncation_side"), "strategy": "LongestFirst"} | self._truncation
        truncation |= {"max_length": lengths.limit, "stride": 0}  # a stride is only about what is cut off
        padding = {"direction": self._side("padding_side"), "pad_type_id": 0, "pad_token": ""} | self._padding
        padding |= {
            "strategy": {"Fixed": lengths.padded} if lengths.padded else "BatchLongest",
            "pad_to_multiple_of": lengths.multiple,
            "pad_id": self.pad_id or 0,
        }
        return Encoder(self._settings | {"truncation": truncation, "padding": padding if lengths.pads else None})

    def _side(self, key: str) -> str:
        return "Left" if self._config.get(key) == "left" else "Right"

    @cached_property
    def _config(self) -> Settings:
        config: Settings = {}
        for name in _CONFIG_FILES:
            path = self.path.with_name(name)
            if not path.is_file():
                continue
            try:
                config |= json.loads(read_text(path, "a tokenizer's settings", _LARGEST_FILE))
            except (ValueError, TypeError) as cause:
                raise Error(f"{path}: got {one_line(cause)}, expected a JSON object. Mend or remove it") from cause
        return config
