"""A predictor's tracebacks as text, at a cost that does not grow with the number of bad rows.

An exception's message may quote a row. So there are two forms: the whole traceback, for the row's
own caller, and its outline, which has only the frames and the exceptions' types.
"""

import threading
import time
import traceback
from collections.abc import Hashable, Iterable
from pathlib import Path
from types import TracebackType
from typing import NamedTuple

from batchwell.data.failures import encodable

MAX_CHARACTERS = 8000
_MAX_CHARACTERS_IN_A_PART = 1000
_MAX_PLACES = 16
_LOG_AGAIN_AFTER_S = 60
_RUNTIME = f"{Path(__file__).parent}/"


class _First(NamedTuple):
    messages: list[list[str]]
    whole: str
    outline: str


class Tracebacks:
    """Those of one request or chunk. Each place that raises is formatted once."""

    def __init__(self) -> None:
        self._firsts: dict[Hashable, _First] = {}

    def of(self, error: BaseException) -> str | None:
        """A row gets the outline if the whole traceback has the messages of another row."""
        messages = [traceback.format_exception_only(each) for each in _chain(error)]
        if (first := self._firsts.get(where := place(error))) is None:
            if len(self._firsts) >= _MAX_PLACES:
                return None
            first = self._firsts[where] = _First(messages, whole(error), outline(error))
        return first.whole if first.messages == messages else first.outline


class Logged:
    """The places that have been logged lately, in the whole process."""

    def __init__(self) -> None:
        self._places: set[Hashable] = set()
        self._until, self._lock = 0.0, threading.Lock()

    def add(self, error: BaseException) -> bool:
        """True if the error is to be logged."""
        where = place(error)
        with self._lock:
            if (now := time.monotonic()) > self._until:
                self._places, self._until = set(), now + _LOG_AGAIN_AFTER_S
            if where in self._places or len(self._places) >= _MAX_PLACES:
                return False
            self._places.add(where)
            return True


def place(error: BaseException) -> Hashable:
    """Equal for errors with the same outline, and far quicker to make."""
    return tuple(
        (type(each), *((frame.f_code, line) for frame, line in traceback.walk_tb(own_frames(each))))
        for each in _chain(error)
    )


def whole(error: BaseException) -> str:
    return _bounded(traceback.format_exception(type(error), error, own_frames(error)))


def outline(error: BaseException) -> str:
    parts: list[str] = []
    for each in reversed(_chain(error)):
        parts += ["\nThat led to:\n\n"] if parts else []
        parts += ["Traceback (most recent call last):\n", *traceback.format_tb(own_frames(each))]
        parts += [f"{type(each).__name__}\n"]
    return _bounded(parts)


def _chain(error: BaseException) -> list[BaseException]:
    """The error, and then those that led to it: its cause, or the members of its group."""
    chain = [error]
    for each in chain:
        earlier = [each.__cause__ if each.__suppress_context__ else each.__context__]
        earlier += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        chain += [e for e in earlier if e is not None and not any(e is seen for seen in chain)]
    return chain


def own_frames(error: BaseException) -> TracebackType | None:
    """From the predictor's own method on, unless the error arose before that."""
    first = entry = error.__traceback__
    while entry:
        if entry.tb_frame.f_code.co_filename.startswith(_RUNTIME):
            first = entry.tb_next
        entry = entry.tb_next
    return first or error.__traceback__


def _bounded(parts: Iterable[str]) -> str:
    """Each part is cut first, so that a long message cannot push the frames out."""
    text = "".join(_cut(encodable(part), _MAX_CHARACTERS_IN_A_PART) for part in parts)
    return _cut(text.rstrip(), MAX_CHARACTERS)


def _cut(text: str, most: int) -> str:
    gap = "\n  [...]\n"
    half = (most - len(gap)) // 2
    return text if len(text) <= most else text[:half] + gap + text[-half:]
