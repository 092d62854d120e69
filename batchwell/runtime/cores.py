"""Decides how many micro-batches are in the model at once, and how many cores each gets.

Threads that share one call wait for each other after every operator, so anything else on the
machine holds them all up. Calls that have their own cores never wait. On a GPU, a second call
prepares and copies while the first computes.
"""

from typing import NamedTuple

from batchwell.runtime.scheduler import BULK_SHARE, BulkSlots

MOST_AT_ONCE = 4
_AT_ONCE_ON_A_GPU = 2


class Share(NamedTuple):
    slots: int
    part: float
    """The fraction of the device."""
    threads: int


class Cores:
    """Not for use from two threads at once."""

    bulk_slots = BulkSlots()

    def __init__(self, overlaps: bool, is_cpu: bool) -> None:
        self._is_cpu = is_cpu
        self.most_at_once = (MOST_AT_ONCE if is_cpu else _AT_ONCE_ON_A_GPU) if overlaps else 1
        self.threads = 0
        """What the worker gives this process. 0 leaves it to torch."""
        self._taken = 0

    @property
    def at_once(self) -> int:
        """The most micro-batches among which the cores divide evenly."""
        fits = range(self.most_at_once, 0, -1)
        return next(n for n in fits if not self._is_cpu or self.threads % n == 0)

    def has_room(self, thread: int) -> bool:
        """Whether this thread may take a micro-batch. The first threads have the warmest caches."""
        return thread <= self._taken < self.at_once

    def take(self, is_lone: bool) -> Share:
        """A lone request on an idle processor gets every core, as only its latency counts."""
        if is_lone and self._is_cpu and not self._taken:
            return self.take_all()
        self._taken += 1
        return Share(1, 1 / self.at_once, -(-self.threads // self.at_once))

    def take_all(self) -> Share:
        """Micro-batches that have begun go on, so the taker must wait until it `is_alone`."""
        self._taken += self.most_at_once
        return Share(self.most_at_once, 1.0, self.threads)

    def is_alone(self, share: Share) -> bool:
        return self._taken == share.slots

    def give_back(self, share: Share) -> None:
        self._taken -= share.slots


class Slots(Cores):
    """For rows that finish alone. Each takes one slot, and all share the cores."""

    def __init__(self, slots: int, spare: int, is_rate_limited: bool) -> None:
        super().__init__(overlaps=False, is_cpu=False)
        self.most_at_once = slots
        self.bulk_slots = BulkSlots(
            least=max(int(slots * BULK_SHARE), 1),
            most=max(slots - spare, 1),
            # Under a rate limit most slots stand empty, so a job's share is of the turns to begin.
            gap=round(1 / BULK_SHARE) - 1 if is_rate_limited else 0,
        )

    @property
    def at_once(self) -> int:
        return self.most_at_once

    def take(self, is_lone: bool) -> Share:
        return super().take(is_lone)._replace(threads=self.threads)
