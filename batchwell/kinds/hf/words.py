"""Finds the whole words among a text's tokens."""

import functools
import unicodedata
from typing import Any

from tokenizers.models import WordPiece

# Scripts that put no spaces between words, by their characters' names. Each token is then a word.
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "HALFWIDTH KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")
# A soft hyphen, and the joiners of Persian and of India's scripts.
_JOINERS = "\xad\u200c\u200d"

Word = tuple[int, int, int]
"""The place of its first token, and its start and end in the text's characters."""


def of(text: str, encoding: Any, tokenizer: Any) -> list[Word]:
    """Only WordPiece knows its words. Other tokenizers join them to spaces or punctuation."""
    knows_words = isinstance(tokenizer.model, WordPiece)
    words: list[Word] = []
    ids, space = encoding.word_ids, None
    for place, (start, end) in enumerate(encoding.offsets):
        piece = text[start:end]
        if ids[place] is None or not (bare := piece.strip()):
            space = place if piece in ("", " ") else None
            continue
        start += piece.index(bare)
        end = _after_accents(text, start + len(bare))
        is_same_id = place > 0 and ids[place] == ids[place - 1]
        first, begun, ended = words[-1] if words else (0, 0, -1)
        if knows_words:
            continues = is_same_id and bool(words)
        else:  # The bytes of one character may be several tokens, which then overlap.
            continues = start < ended or (
                start == ended and _is_in_word(text[start - 1]) and _is_in_word(text[start])
            )
        if not continues:
            # A rare word's space is a token of its own, and training puts the word's label on it.
            has_space = space == place - 1 and is_same_id and not piece[0].isspace()
            words.append((place - has_space, start, end))
        else:
            words[-1] = first, begun, end
    return words


def _after_accents(text: str, end: int) -> int:
    """A tokenizer that composes or strips a letter's accents leaves them out of its offsets."""
    while end < len(text) and _is_accent(text[end]):
        end += 1
    return end


@functools.lru_cache(2**14)
def _is_accent(character: str) -> bool:
    name = unicodedata.name(character, "")
    return name.startswith(("COMBINING", "HANGUL JUNGSEONG", "HANGUL JONGSEONG"))


@functools.lru_cache(2**14)
def _is_in_word(character: str) -> bool:
    is_unspaced = unicodedata.name(character, "").startswith(_UNSPACED)
    is_letter = unicodedata.category(character)[0] in "LMN" or character in _JOINERS
    return is_letter and not is_unspaced
