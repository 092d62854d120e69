"""Takes messages off the queues, with a thread for each group of queues.

Each model's requests have a fetcher of their own, and so have its chunks. So a request waits
neither for a job nor for another model. The main fetcher takes the rest, such as gathers.
"""

import random
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from batchwell.celery_ext import envelopes
from batchwell.store.queues import Queues
from batchwell.store.server import REDIS_ERRORS
from batchwell.system.threads import Periodic
from worker_config.node.host import Host
from worker_config.runner import Prefetch

Deliver = Callable[[dict[str, Any], str, "Fetcher"], None]
"""Takes a decoded message, its lease, and the fetcher through which to settle that."""

_MOST_UNCOUNTED = 512
# A sender that has only Celery's code wakes no worker, so fetchers also poll.
_LOOK_EVERY_S = 0.2


class Fetcher:
    def __init__(
        self, queues: Queues, holder: str, lease_s: float, prefetch: int, at_once: int
    ) -> None:
        self._queues, self._holder, self._lease_s, self._at_once = queues, holder, lease_s, at_once
        self.prefetch = prefetch
        self._room = threading.Condition()
        self._has_emptied = False
        """Whether it found no more messages last time, and so may wait to be woken."""
        self._held: set[str] = set()
        self._uncounted: set[str] = set()
        """Streams, messages with an ETA, and work that only waits for its last rows in flight.
        They are held for long, and keep no model busy, so `prefetch` omits them."""

    def leases(self) -> list[str]:
        with self._room:
            return list(self._held)

    def fill(self, sources: Callable[[], list[str]], deliver: Deliver) -> None:
        """Wait for room and for messages, and deliver those that fit."""
        with self._room:
            room = min(self._room.wait_for(self._free_places, _LOOK_EVERY_S), self._at_once)
        if not room:
            return
        if not (queues := sources()):
            time.sleep(0.02)
            return
        wait_s = _LOOK_EVERY_S * self._has_emptied
        taken = self._queues.take(queues, room, self._lease_s, wait_s, self._holder)
        self._has_emptied = len(taken) < room
        if taken and not set(queues) <= set(sources()):  # One was closed during the wait.
            for each in reversed(taken):
                self._queues.give_back(each.lease)
            self._has_emptied = False
            return
        for lease, encoded, record, moment in taken:
            message = envelopes.decode(encoded)
            message["properties"]["record"] = record and (moment, record)
            with self._room:
                self._held.add(lease)
                if message["headers"].get("eta"):
                    self._uncounted.add(lease)
            if message["headers"].get(envelopes.STREAM_HEADER):
                self.stop_counting(lease)
            deliver(message, lease, self)

    def stop_counting(self, lease: str) -> None:
        with self._room:
            if lease in self._held and len(self._uncounted) < _MOST_UNCOUNTED:
                self._uncounted.add(lease)
                self._room.notify()

    def settle(self, lease: str, step: Callable[[Queues, str], Any]) -> None:
        """Stop holding a lease, after `step`. Only the first call for a lease counts."""
        if lease not in self._held:
            return
        with suppress(*REDIS_ERRORS):  # The lease then lapses, which is safe.
            step(self._queues, lease)
        with self._room:
            self._held.discard(lease)
            self._uncounted.discard(lease)
            self._room.notify()

    def _free_places(self) -> int:
        return max(self.prefetch + len(self._uncounted) - len(self._held), 0)


class Fetchers:
    def __init__(self, host: Host, queues: Queues) -> None:
        self._host, self._queues = host, queues
        self._fetchers: dict[str | None, Fetcher] = {}
        """By the first of their queues. The main one, None, reads all that the others do not."""
        self._fetcher_of: dict[str, str] = {}
        self._threads: dict[str | None, Periodic] = {}
        self._fit()

    @property
    def most_held(self) -> int:
        return sum(fetcher.prefetch + _MOST_UNCOUNTED for fetcher in self._fetchers.values())

    def leases(self) -> list[str]:
        return [lease for fetcher in self._fetchers.values() for lease in fetcher.leases()]

    def stop_counting(self, lease: str) -> None:
        """Fetch another message in this one's place, though it is still held."""
        for fetcher in self._fetchers.values():
            fetcher.stop_counting(lease)

    def forget(self, lease: str) -> None:
        """It has been released in Redis, so Celery's acknowledgement has nothing left to do."""
        for fetcher in self._fetchers.values():
            fetcher.settle(lease, lambda *_: None)

    def start(self, wanted: Callable[[], Iterable[str]], deliver: Deliver) -> None:
        """Call it again after a reload. `wanted` gives the queues that the worker now reads."""
        self._fit()
        for name in self._fetchers.keys() - self._threads.keys():
            fill = partial(self._fetchers[name].fill, partial(self._sources, name, wanted), deliver)
            (thread := Periodic("take work from Redis", fill)).start()
            self._threads = self._threads | {name: thread}

    def stop(self) -> None:
        """Whatever is still held goes back to its queue."""
        for thread in (threads := self._threads.values()):
            thread.stop()
        for thread in threads:
            thread.join()
        for fetcher in self._fetchers.values():
            for lease in fetcher.leases():
                fetcher.settle(lease, Queues.give_back)

    def _fit(self) -> None:
        """Make a fetcher for each of the host's prefetches, as they are now."""
        prefetches = self._host.prefetches
        new = partial(Fetcher, self._queues, self._host.holder, self._host.settings.lease_s)
        main = Prefetch.of_requests()
        fetchers = {None: new(main.messages, main.at_once), **self._fetchers}
        for (first, *_), messages, at_once in prefetches:
            fetchers.setdefault(first, new(messages, at_once)).prefetch = messages
        self._fetchers = fetchers
        self._fetcher_of = {queue: queues[0] for queues, *_ in prefetches for queue in queues}

    def _sources(self, fetcher: str | None, wanted: Callable[[], Iterable[str]]) -> list[str]:
        if self._host.state != "ready":
            return []
        queues = self._host.open_queues(q for q in wanted() if self._fetcher_of.get(q) == fetcher)
        random.shuffle(queues)  # The first would otherwise starve the rest.
        return queues
