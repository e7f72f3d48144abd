"""Finding the token at which a completion's text first contains a stop string."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

from grpo_ext.models.tokenization import get_tokenizer

# It is decoded before each window, because a SentencePiece tokenizer drops the leading space of a text.
_ANCHOR_TOKEN_ID = 0


class StopStringMatcher:
    """Matches `strings` in the text of sampled tokens, special tokens included, however they are tokenized."""

    def __init__(self, strings: Sequence[str], processing_class: Any) -> None:
        self.strings, self._tokenizer = list(strings), get_tokenizer(processing_class)
        self.window_size = max(len(string.encode()) for string in strings)  # a token has at least one byte
        self._anchor_length = len(self._decode([]))

    def find_end(self, ids: list[int], checked_count: int = 0) -> int | None:
        """Return the length of the shortest prefix of `ids` that has a stop string, or None if `ids` has none.

        The first `checked_count` tokens are known to have none, so the time is linear over a completion's calls.
        """
        start = max(checked_count - self.window_size, 0)
        if not self.has_match(ids[start:]):
            return None
        return bisect_left(range(len(ids)), True, lo=checked_count, key=lambda end: self.has_match(ids[start:end]))

    def has_match(self, ids: list[int]) -> bool:
        text = self._decode(ids)[self._anchor_length :]
        return any(string in text for string in self.strings)

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode([_ANCHOR_TOKEN_ID, *ids], clean_up_tokenization_spaces=False)


def make_stop_string_matcher(strings: Sequence[str] | None, processing_class: Any) -> StopStringMatcher | None:
    return StopStringMatcher(strings, processing_class) if strings else None
