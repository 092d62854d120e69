"""Counts a text's tokens with the model's own tokenizer: exactly, or quickly by its words."""

import re
from collections.abc import Sequence
from functools import lru_cache

from tokenizers import Tokenizer

from batchwell.data.text_limit import TextLimit

_LINE = re.compile(r"\s*+[^\n]++")
# Text with no spaces is counted in pieces, which recur as the splitter tries each end. A piece
# that begins at a CJK comma or full stop recurs wherever its passage begins.
_STOPS = "\u3001\u3002\uff01\uff0c\uff1f"
_WORD = re.compile(rf"\s{{0,32}}+\S[^\s{_STOPS}]{{0,31}}+|\s{{1,32}}+")
_KEPT_LINES, _KEPT_WORDS = 2**10, 2**17
_WORDS_AT_ONCE = 16


class TokenCounter:
    def __init__(self, limit: TextLimit, most: int) -> None:
        self._limit = limit
        self._tokenizer = tokenizer = Tokenizer.from_str(limit.tokenizer)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = limit.spells_special
        self._of_letter, wrapped = self._exact(["a", f"{limit.before}a{limit.after}"])
        self.most = min(most, limit.tokens - (wrapped - self._of_letter))
        """The tokens that a passage may have: as asked, if the model has room for so many."""
        self._of_known_line = lru_cache(_KEPT_LINES)(self._of_line)
        self._of_known_word = lru_cache(_KEPT_WORDS)(self._of_word)

    def sizes(self, texts: Sequence[str]) -> list[int]:
        """Each text's tokens, or a number above `most` if the model would cut it short."""
        limit, sizes = self._limit, self._exact(texts)
        if not (limit.before or limit.after):
            return sizes
        wrapped = self._exact([limit.before + text + limit.after for text in texts])
        spare = limit.tokens - self.most
        return [max(own, n - spare) for own, n in zip(sizes, wrapped, strict=True)]

    def estimate(self, text: str) -> int:
        """As a rule it is exact, since few tokenizers look beyond a word and the space before."""
        return sum(map(self._of_known_line, _LINE.findall(text)))

    def _of_line(self, line: str) -> int:
        """It stops counting once there are too many, as the line may be far too long."""
        words, tokens = _WORD.findall(line), 0
        for at in range(0, len(words), _WORDS_AT_ONCE):
            tokens += sum(map(self._of_known_word, words[at : at + _WORDS_AT_ONCE]))
            if tokens > self.most:
                break
        return tokens

    def _of_word(self, word: str) -> int:
        # Some tokenizers add a space to the start of a text, which must not count in its middle.
        before = "a" * (word[0].isspace() or word[0] in _STOPS)
        tokens = len(self._tokenizer.encode(before + word, add_special_tokens=False))
        return max(tokens - self._of_letter * len(before), 0)

    def _exact(self, texts: Sequence[str]) -> list[int]:
        return list(map(len, self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)))
