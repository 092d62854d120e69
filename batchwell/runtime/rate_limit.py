"""Keeps a predictor process to its model's `max_rows_per_s`, by asking its worker for rows."""

import queue
import threading
import time

from batchwell.runtime.protocol import Ask, Pipe

# Each ask is a trip to Redis, so at a high rate it asks for this many seconds' rows at once.
_ASK_FOR_S = 0.02
# Rows that were granted long ago would make a burst.
_KEPT_FOR_S = 0.1


class RateLimit:
    def __init__(self, rows_per_s: float | None, pipe: Pipe) -> None:
        self._rows_per_s, self._pipe = rows_per_s, pipe
        self._asking = threading.Lock()
        self._grants: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._left, self._lapses = 0, 0.0

    def wait_for(self, rows: int) -> None:
        """Block until so many rows may begin."""
        if not self._rows_per_s:
            return
        with self._asking:
            if time.monotonic() > self._lapses:
                self._left = 0
            if rows > self._left:
                asked = max(rows - self._left, int(self._rows_per_s * _ASK_FOR_S))
                self._pipe.send(Ask(asked))
                self._grants.get()
                self._left, self._lapses = self._left + asked, time.monotonic() + _KEPT_FOR_S
            self._left -= rows

    def grant(self) -> None:
        self._grants.put(None)
