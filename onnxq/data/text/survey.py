"""Checking and measuring the texts, before they are truncated or padded."""

from collections import Counter
from collections.abc import Iterable, Iterator

from onnxq.data.text.records import Text
from onnxq.data.text.tokenizer import TokenizerFile
from onnxq.errors import Error


class Survey:
    """Counts of the texts' tokens, which grow as the texts go through `checked`."""

    def __init__(self, tokenizer: TokenizerFile, vocabulary: int | None) -> None:
        self.lengths: Counter[int] = Counter()
        """How many texts have each length."""
        self.longest: list[int] = []
        """The ids of the longest text."""
        self.most_special = 0
        """The most special tokens that a text got."""

        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        empty_text, empty_pair = tokenizer.whole.encode(["", ("", "")], str(tokenizer.path))
        self._special_of_text = empty_text.ids
        self._special_of_pair = empty_pair.ids
        self._total_tokens = 0
        self._unknown_tokens = 0
        self._tokenless_texts = 0

    def checked(self, texts: Iterable[tuple[str, Text]]) -> Iterator[tuple[str, Text]]:
        """The texts that give tokens, each counted as it goes by."""
        for origin, text in texts:
            (encoding,) = self._tokenizer.whole.encode([text], origin)
            ids = encoding.ids
            if not ids:
                self._tokenless_texts += 1
                continue
            if self._vocabulary is not None and max(ids) >= self._vocabulary:
                raise Error(
                    f"{origin}: got the token id {max(ids)}, expected one under {self._vocabulary}, the size of "
                    f"the model's vocabulary. Give the model's own tokenizer, not {self._tokenizer.path}"
                )
            self._count(ids, special=self._special_of_pair if isinstance(text, tuple) else self._special_of_text)
            yield origin, text

    @property
    def unknown_share(self) -> float:
        """The share of the tokens that the tokenizer does not know. Special tokens do not count."""
        return self._unknown_tokens / max(self._total_tokens, 1)

    def count_longer_than(self, limit: int) -> int:
        return sum(count for length, count in self.lengths.items() if length > limit)

    def notes(self) -> list[str]:
        """What was skipped."""
        if not self._tokenless_texts:
            return []
        return [f"Skipped {self._tokenless_texts} text(s) that gave no tokens"]

    def _count(self, ids: list[int], special: list[int]) -> None:
        self.lengths[len(ids)] += 1
        self.longest = max(self.longest, ids, key=len)
        self.most_special = max(self.most_special, len(special))
        self._total_tokens += len(ids) - len(special)
        unknown_id = self._tokenizer.unknown_id
        if unknown_id is not None:
            self._unknown_tokens += ids.count(unknown_id) - special.count(unknown_id)
