"""Counts what one model has done on this worker, and how fast it has been lately."""

import time
from collections import Counter, deque
from copy import copy
from dataclasses import dataclass

from batchwell.data.usage import ROWS, SECONDS, Histogram, Usage
from batchwell.data.work import Lane
from batchwell.runtime.protocol import Ended

_WINDOW_S = 10
# The weight of the past in a ratio, after each micro-batch.
_MEMORY = 0.9


class _Ratio:
    _above = _below = 0.0

    def add(self, above: float, below: float) -> None:
        self._above = self._above * _MEMORY + above
        self._below = self._below * _MEMORY + below

    @property
    def lately(self) -> float:
        return self._above and self._above / self._below


@dataclass
class _Second:
    start: int
    rows: int = 0
    busy_s: float = 0.0


class Meter:
    """Not for use from two threads at once."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.micro_batch_s = self._busy_s = self._answered_s = 0.0
        self._predicting, self._preparing, self._padding = _Ratio(), _Ratio(), _Ratio()
        self._sizes, self._durations = Histogram(), Histogram()
        self._waits = {lane: Histogram() for lane in Lane}
        self._seconds: deque[_Second] = deque(maxlen=_WINDOW_S + 1)

    def add(self, ran: Ended) -> None:
        if ran.prepared_rows:
            self._preparing.add(ran.seconds, ran.prepared_rows)
            return
        now = int(time.monotonic())
        if not self._seconds or self._seconds[-1].start != now:
            self._seconds.append(_Second(now))
        self._seconds[-1].rows += ran.rows
        self._seconds[-1].busy_s += ran.seconds
        self._busy_s += ran.seconds
        if not ran.rows:
            return
        self.counts.update(rows=ran.rows, micro_batches=1, tokens=ran.tokens, padding=ran.padding)
        self.micro_batch_s = ran.seconds
        self._predicting.add(ran.seconds, ran.rows)
        self._padding.add(ran.padding, ran.tokens)
        self._sizes.add(ran.rows, ROWS)
        self._durations.add(ran.seconds / ran.part, SECONDS)

    def add_answer(self, lane: Lane, sent: float, started: float) -> None:
        self._waits[lane].add(max(started - sent, 0), SECONDS)
        if lane is Lane.INTERACTIVE:
            self._answered_s += time.monotonic() - min(sent, started)

    @property
    def seconds_per_row(self) -> float | None:
        return self._predicting.lately or None

    @property
    def prepare_s_per_row(self) -> float:
        return self._preparing.lately

    @property
    def rows_per_s(self) -> float:
        """Over the last ten seconds, or since the model left off idling if that is later."""
        recent = [second for second in self._recent() if second.rows]
        rows = sum(second.rows for second in recent)
        return rows / max(time.monotonic() - recent[0].start, 1) if recent else 0.0

    def usage(self, replicas: int, held_rows: dict[str, int]) -> Usage:
        busy_s = sum(second.busy_s for second in self._recent())
        window_s = _WINDOW_S - 1 + time.monotonic() % 1  # Whole seconds, and a part of this one.
        return Usage(
            busy_s=self._busy_s / replicas,
            busy_share=min(busy_s / replicas / window_s, 1),
            tokens=self.counts["tokens"],
            padding=self.counts["padding"],
            padding_share=self._padding.lately,
            micro_batch_rows=copy(self._sizes),
            micro_batch_s=copy(self._durations),
            waited_s={lane.value: copy(waits) for lane, waits in self._waits.items()},
            held_rows=held_rows,
            answered=self._waits[Lane.INTERACTIVE].count,
            answered_s=self._answered_s,
        )

    def _recent(self) -> list[_Second]:
        now = time.monotonic()
        return [second for second in self._seconds if now - second.start <= _WINDOW_S]
