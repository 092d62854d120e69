"""Counts what one model has done on this worker, and how fast it has been lately."""

import time
from collections import Counter, deque

from batchwell.runtime.protocol import Ended

_RATE_WINDOW_S = 10
# The weight of the past in the pace, after each micro-batch.
_MEMORY = 0.9


class _Pace:
    _rows = _seconds = 0.0

    def add(self, rows: int, seconds: float) -> None:
        self._rows = self._rows * _MEMORY + rows
        self._seconds = self._seconds * _MEMORY + seconds

    @property
    def seconds_per_row(self) -> float:
        return self._seconds and self._seconds / self._rows


class Meter:
    """Not for use from two threads at once."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.micro_batch_s = 0.0
        self._predicting, self._preparing = _Pace(), _Pace()
        self._by_second: deque[list[int]] = deque(maxlen=_RATE_WINDOW_S + 1)

    def add(self, ran: Ended) -> None:
        if ran.prepared_rows:
            self._preparing.add(ran.prepared_rows, ran.seconds)
        if not ran.rows:
            return
        self.counts.update(rows=ran.rows, micro_batches=1)
        self.micro_batch_s = ran.seconds
        self._predicting.add(ran.rows, ran.seconds)
        second = int(time.monotonic())
        if not self._by_second or self._by_second[-1][0] != second:
            self._by_second.append([second, 0])
        self._by_second[-1][1] += ran.rows

    @property
    def seconds_per_row(self) -> float | None:
        return self._predicting.seconds_per_row or None

    @property
    def prepare_s_per_row(self) -> float:
        return self._preparing.seconds_per_row

    @property
    def rows_per_s(self) -> float:
        """Over the last ten seconds, or since the model left off idling if that is later."""
        now = time.monotonic()
        recent = [entry for entry in self._by_second if now - entry[0] <= _RATE_WINDOW_S]
        return sum(rows for _, rows in recent) / max(now - recent[0][0], 1) if recent else 0.0
