"""Cuts a long document into blocks of several passages each, at places that its text decides.

A splitter fills passages from the start, so one edit could move every later cut. Its time also
grows with the square of a text's length. Splitting each block by itself bounds both.
"""

import re
import zlib
from collections.abc import Callable, Iterator
from itertools import chain, pairwise

import numpy as np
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
_HASHED_CHARACTERS, _SEGMENTED_CHARACTERS = 32, 256

_Cut = tuple[int, np.ndarray]
"""Where a block ends, and the breaks of the same kind before that."""


def of(text: str, nbytes: int, may_share: Callable[[str], bool]) -> Iterator[Span]:
    """Each adds about one to three times `nbytes` to those before it.

    A block begins with as much of the end of the one before as it `may_share`.
    """
    start = 0
    for cut, earlier in _cuts(text, 0, len(text), nbytes, kind=0):
        yield start, cut
        first, start = start, cut
        for at in map(int, earlier[::-1]):
            if at <= first or not may_share(text[at:cut].strip()):
                break
            start = at
    yield start, len(text)


def _cuts(text: str, start: int, end: int, nbytes: int, kind: int) -> Iterator[_Cut]:
    """At this kind of break, and at worse kinds in any part that is still too long."""
    # Bytes, since scripts with wider characters have more tokens in each.
    is_short = end - start <= 3 * nbytes and len(text[start:end].encode()) <= 3 * nbytes
    if is_short or kind > len(_BREAKS):
        return
    breaks = np.fromiter(_breaks(text, start, end, kind), np.int64)
    for index in _spaced(text, start, end, breaks, nbytes):
        cut = int(breaks[index])
        yield from _cuts(text, start, cut, nbytes, kind + 1)
        yield cut, breaks[:index]
        start = cut
    yield from _cuts(text, start, end, nbytes, kind + 1)


def _breaks(text: str, start: int, end: int, kind: int) -> Iterator[int]:
    if kind < len(_BREAKS):
        yield from (found.end() for found in _BREAKS[kind].finditer(text, start, end))
        return
    # The library knows where a character ends, with its accents or the other parts of an emoji.
    splitter = TextSplitter(_HASHED_CHARACTERS, trim=False)
    while end - start > _HASHED_CHARACTERS:
        pieces = splitter.chunk_indices(text[start : min(start + _SEGMENTED_CHARACTERS, end)])
        yield from (start + at for at, _ in pieces[1:])
        start += pieces[-1][0]


def _spaced(text: str, start: int, end: int, breaks: np.ndarray, nbytes: int) -> list[int]:
    """The indices of the breaks that are taken: by lowest hash, each `nbytes` from any other.

    So a break is taken for the text around it. Taking them from left to right would let an edit
    move one cut after another.
    """
    edges = pairwise(chain([start], breaks, [end]))
    offsets = np.cumsum(np.fromiter((len(text[a:b].encode()) for a, b in edges), np.int64))
    hashes = (zlib.crc32(text[at : at + _HASHED_CHARACTERS].encode()) for at in breaks)
    is_free = (offsets >= nbytes) & (offsets <= offsets[-1] - nbytes)
    taken = []
    for index in np.argsort(np.fromiter(hashes, np.uint32), kind="stable"):
        if is_free[index]:
            taken.append(int(index))
            near = offsets.searchsorted([offsets[index] - nbytes + 1, offsets[index] + nbytes])
            is_free[slice(*near)] = False
    return sorted(taken)
