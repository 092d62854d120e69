"""Cuts a long document into blocks of several passages each, at places that its text decides.

A splitter fills passages from the start, so one edit could move every later cut. Its time also
grows with the square of a text's length. Splitting each block by itself bounds both.
"""

import re
import zlib
from collections.abc import Callable, Iterator

from semantic_text_splitter import TextSplitter

Span = tuple[int, int]
"""A start and an end, in characters."""

# From the best place to cut to the worst: after a paragraph, a line, a sentence and a word.
_BREAKS = [
    re.compile(pattern)
    for pattern in (
        r"\n[^\S\n]*+\n\s*+",
        r"\n\s*+",
        r"""[.!?]["')\u2019\u201d]?\s++(?![a-z])"""
        r"""|[\u3002\uff01\uff1f][\u300d\u300f\u201d\uff09]?""",
        r"\s++",
    )
]
_HASHED_CHARACTERS = 32


def of(text: str, nbytes: int, may_share: Callable[[str], bool]) -> Iterator[Span]:
    """Each but the last adds about one to three times `nbytes` to those before it.

    A block begins with as much of the end of the one before as it `may_share`.
    """
    start = end = 0
    while len(text) - end > 3 * (least := _characters(text, end, nbytes)):
        breaks = _best_breaks(text, end, least)
        # The lowest hash picks the same break again after an edit has moved the text along.
        cut = min((at for at in breaks if at >= end + least), key=lambda at: _hash(text, at))
        yield start, cut
        start = end = cut
        for at in reversed(breaks[: breaks.index(cut)]):
            if not may_share(text[at:cut].strip()):
                break
            start = at
    yield start, len(text)


def _characters(text: str, start: int, nbytes: int) -> int:
    """Scripts with wider characters have more tokens in each. It is rounded, to outlast edits."""
    sample = text[start : start + nbytes]
    return nbytes // (min(round(len(sample.encode()) / len(sample)), 3) if sample else 1)


def _best_breaks(text: str, start: int, least: int) -> list[int]:
    """All of the best kind that has one at least `least` after `start`."""
    for kind in _BREAKS:
        breaks = [found.end() for found in kind.finditer(text, start, start + 3 * least)]
        if breaks and breaks[-1] >= start + least:
            return breaks
    # The library knows where a character ends, with its accents or the other parts of an emoji.
    pieces = TextSplitter(_HASHED_CHARACTERS, trim=False).chunk_indices(
        text[start : start + 2 * least + _HASHED_CHARACTERS]
    )
    return [start + at for at, _ in pieces[1:]]


def _hash(text: str, at: int) -> int:
    return zlib.crc32(text[at : at + _HASHED_CHARACTERS].encode())
