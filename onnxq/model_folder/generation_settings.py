"""What greedy generation takes from a folder's settings: how a text starts and ends, and the banned tokens."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from onnxq.errors import Error
from onnxq.model_folder.settings import FolderSettings

MOST_NEW_TOKENS = 64
_NOT_GREEDY = {"num_beams": 1, "do_sample": False, "repetition_penalty": 1, "no_repeat_ngram_size": 0, "min_length": 0}


@dataclass(frozen=True)
class GenerationSettings:
    """Token ids, all of them."""

    prompt: list[int | None]
    """None stands for the language, which the model chooses among `languages`."""
    languages: list[int]
    ends: list[int]
    suppressed: list[int]
    suppressed_at_start: list[int]
    notes: list[str]

    @staticmethod
    def of(folder: FolderSettings) -> "GenerationSettings":
        given = folder.generation()
        try:
            settings = _from(given)
        except (TypeError, ValueError, AttributeError, KeyError) as cause:
            raise Error(
                f"{folder.root}: got settings for generation that cannot be used ({cause!r:.100}), expected token ids "
                "in generation_config.json or config.json, as transformers writes them"
            ) from cause
        return settings

    @property
    def largest_id(self) -> int:
        return max(token or 0 for token in (*self.prompt, *self.languages, *self.ends))


def _from(given: Mapping[str, Any]) -> GenerationSettings:
    start = given.get("decoder_start_token_id")
    prompt: list[int | None] = [_id(given["bos_token_id"] if start is None else start)]
    forced = dict(given.get("forced_decoder_ids") or ())
    languages = {name.strip("<|>"): _id(token) for name, token in (given.get("lang_to_id") or {}).items()}
    if languages:  # a speech model of many languages
        prompt.append(languages.get(str(given.get("language")).strip("<|>"), forced.get(1)))
        task = given.get("task")
        prompt.append(_id(forced[2] if task is None and forced.get(2) else given["task_to_id"][task or "transcribe"]))
    else:
        while forced.get(len(prompt)) is not None:
            prompt.append(_id(forced[len(prompt)]))
    last = given.get("no_timestamps_token_id") or given.get("forced_bos_token_id")
    if last is not None and last not in prompt[1:]:
        prompt.append(_id(last))

    banned = [word[0] for word in given.get("bad_words_ids") or () if len(word) == 1]
    unused = [key for key, greedy in _NOT_GREEDY.items() if given.get(key) not in (None, greedy)]
    if given.get("language") and None in prompt:  # it is given by its name, so the model detects it
        unused.append("language")
    how = f"Generation is greedy, for up to {MOST_NEW_TOKENS} tokens"
    return GenerationSettings(
        prompt,
        list(languages.values()),
        ends=_ids(given["eos_token_id"]),
        suppressed=_ids(given.get("suppress_tokens")) + _ids(banned),
        suppressed_at_start=_ids(given.get("begin_suppress_tokens")),
        notes=[f"{how}, without the folder's {', '.join(unused)}" if unused else how],
    )


def _id(token: Any) -> int:
    if not isinstance(token, int) or token < 0:
        raise ValueError(f"{token!r} is no token id")
    return token


def _ids(tokens: Any) -> list[int]:
    if tokens is None:
        return []
    return list(map(_id, tokens if isinstance(tokens, list) else [tokens]))
