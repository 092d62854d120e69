"""Counts a text's tokens with the model's own tokenizer: exactly, or quickly by its words."""

import re
from collections.abc import Sequence
from functools import lru_cache

from tokenizers import Tokenizer

from batchwell.data.text_limit import TextLimit

_WORD = re.compile(r"\s*+\S++")
_KEPT_WORDS, _LONGEST_KEPT = 2**17, 64


class TokenCounter:
    def __init__(self, limit: TextLimit) -> None:
        self._limit = limit
        self._tokenizer = tokenizer = Tokenizer.from_str(limit.tokenizer)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = limit.spells_special
        self._of_letter, wrapped = self._exact(["a", f"{limit.before}a{limit.after}"])
        self.room = limit.tokens - (wrapped - self._of_letter)
        """The most tokens that the model takes of a text, unless some merge with its prefix's."""
        self._of_known_word = lru_cache(_KEPT_WORDS)(self._of_word)

    def sizes(self, texts: Sequence[str], most: int) -> list[int]:
        """Each text's tokens, or a number above `most` if the model would cut it short."""
        limit, sizes = self._limit, self._exact(texts)
        if not (limit.before or limit.after):
            return sizes
        wrapped = self._exact([limit.before + text + limit.after for text in texts])
        return [max(own, n - limit.tokens + most) for own, n in zip(sizes, wrapped, strict=True)]

    def estimate(self, text: str) -> int:
        """As a rule it is exact, since few tokenizers look beyond a word and the space before."""
        words = _WORD.findall(text)
        if max(map(len, words), default=0) > _LONGEST_KEPT:
            return self._exact([text])[0]
        return sum(map(self._of_known_word, words))

    def _of_word(self, word: str) -> int:
        # Some tokenizers add a space to the start of a text, which must not count in its middle.
        before = "a" * word[0].isspace()
        tokens = len(self._tokenizer.encode(before + word, add_special_tokens=False))
        return max(tokens - self._of_letter * len(before), 0)

    def _exact(self, texts: Sequence[str]) -> list[int]:
        return list(map(len, self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)))
