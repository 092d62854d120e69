"""How a model has used its device, as a worker reports it for the metrics."""

from bisect import bisect_left
from collections.abc import Sequence

import msgspec

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120, 600)
ROWS = tuple(2**power for power in range(13))


class Histogram(msgspec.Struct, array_like=True):
    count: int = 0
    sum: float = 0.0
    buckets: dict[float, int] = {}
    """Counts by upper bound. Empty buckets are left out, as every caller reads every report."""

    def add(self, value: float, bounds: Sequence[float]) -> None:
        self.count, self.sum = self.count + 1, self.sum + value
        if value <= bounds[-1]:
            bound = float(bounds[bisect_left(bounds, value)])
            # A new dict, as a report may be holding the last.
            self.buckets = self.buckets | {bound: self.buckets.get(bound, 0) + 1}

    def up_to(self, bound: float) -> int:
        return sum(count for own, count in self.buckets.items() if own <= bound)


class Usage(msgspec.Struct, kw_only=True):
    """Totals since this version of the model was loaded. The two shares cover recent work."""

    busy_s: float
    busy_share: float
    tokens: int
    """All that the model was given, padding included."""
    padding: int
    padding_share: float
    micro_batch_rows: Histogram
    micro_batch_s: Histogram
    waited_s: dict[str, Histogram]
    """By lane: from the sending of a request or chunk to its first micro-batch."""
    held_rows: dict[str, int]
    """By lane: taken off the queues, and not yet answered."""
    answered: int = 0
    answered_s: float = 0.0
    """The requests that have had their outputs, and the sum of their times since their sending."""
