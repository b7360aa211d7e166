"""A tokenizer.json, run by the `tokenizers` library with its own settings for cutting and padding."""

import importlib.util
import json
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from onnxq.data.text_records import Text
from onnxq.errors import Error, one_line
from onnxq.files import read_text

Settings = dict[str, Any]
_LARGEST_FILE = 1 << 30
_CONFIG_FILES = ("special_tokens_map.json", "tokenizer_config.json")
_PAD_TOKENS = ("<pad>", "[PAD]", "<|pad|>", "<|padding|>", "<PAD>", "[pad]")
_END_TOKEN = re.compile(r"end_?of_?text|</s>|eos", re.IGNORECASE)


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
            """It neither cuts nor pads."""
            if self._settings.get("padding") or self._settings.get("truncation"):
                Encoder(self._settings)
        except Exception as cause:
            raise Error(f"{path}: got another kind of file ({one_line(cause)}), expected a tokenizer.json") from None
        self._padding: Settings = self._settings.get("padding") or {}
        self._truncation: Settings = self._settings.get("truncation") or {}

    @property
    def pads(self) -> bool:
        return bool(self._padding)

    @property
    def limit(self) -> int | None:
        """The length at which it cuts."""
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
        """Its own, else that of its pad token. CLIP and GPT-2 have none, and pad with the token that ends a text."""
        if self._padding:
            return self._padding["pad_id"]
        named = self._config.get("pad_token")
        special = [token["content"] for token in self._settings.get("added_tokens") or () if token.get("special")]
        tokens = [named.get("content") if isinstance(named, dict) else named, *_PAD_TOKENS]
        tokens += [token for token in special if _END_TOKEN.search(token)]
        return next((found for found in map(self.whole.id_of, tokens) if found is not None), None)

    def encoder(self, limit: int, pads: bool, length: int | None, multiple: int) -> Encoder:
        """One that cuts at `limit`. With `pads`, it pads to `length`, or else to the longest text of a batch."""
        truncation = {"direction": self._side("truncation_side"), "strategy": "LongestFirst"} | self._truncation
        truncation |= {"max_length": limit, "stride": 0}  # the stride is only about the part that is cut off
        padding = {"direction": self._side("padding_side"), "pad_type_id": 0, "pad_token": ""} | self._padding
        padding |= {
            "strategy": {"Fixed": length} if length else "BatchLongest",
            "pad_to_multiple_of": multiple,
            "pad_id": self.pad_id or 0,
        }
        return Encoder(self._settings | {"truncation": truncation, "padding": padding if pads else None})

    def _side(self, key: str) -> str:
        return "Left" if self._config.get(key) == "left" else "Right"

    @cached_property
    def _config(self) -> Settings:
        config: Settings = {}
        for path in filter(Path.is_file, (self.path.with_name(name) for name in _CONFIG_FILES)):
            try:
                config |= json.loads(read_text(path, "a tokenizer's settings", _LARGEST_FILE))
            except (ValueError, TypeError) as cause:
                raise Error(f"{path}: got {one_line(cause)}, expected a JSON object. Mend or remove it") from cause
        return config
