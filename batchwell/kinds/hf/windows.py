"""Cuts a text of any length into overlapping windows, and joins the outputs of their tokens."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwell.kinds.hf.pretrained import Tokens


class Windows:
    """Each has up to `limit` tokens, special ones included. A quarter are also in the next."""

    def __init__(self, encoding: Any, limit: int) -> None:
        ids, types, is_special = encoding.ids, encoding.type_ids, encoding.special_tokens_mask
        self.tokens: list[Tokens] = []
        if all(is_special):
            return
        self._head, self._tail = is_special.index(0), is_special[::-1].index(0)
        size, end = limit - self._head - self._tail, len(ids) - self._tail
        self._overlap = size // 4
        for start in range(
            self._head, max(end - self._overlap, self._head + 1), size - self._overlap
        ):
            own = slice(start, min(start + size, end))
            self.tokens.append(window := Tokens(ids[: self._head] + ids[own] + ids[end:]))
            window.types = types[: self._head] + types[own] + types[end:]

    def join(self, outputs: list[NDArray[Any]], may_end: list[NDArray[np.bool_]]) -> NDArray[Any]:
        """One output for each of the text's tokens, from those of the windows.

        A seam is at the token nearest an overlap's middle at which both windows `may_end`.
        """
        parts, start = [], 0
        for at, output in enumerate(outputs[:-1]):
            shared = len(output) - self._tail - self._overlap
            is_free = may_end[at][shared:][: self._overlap]
            is_free = is_free & may_end[at + 1][self._head :][: self._overlap]
            free, middle = np.flatnonzero(is_free), self._overlap // 2
            seam = free[abs(free - middle).argmin()] if len(free) else middle
            parts.append(output[start : shared + seam])
            start = self._head + seam
        return np.concatenate([*parts, outputs[-1][start:]])
