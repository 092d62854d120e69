"""Renews this worker's leases, and recovers the work of workers that have stopped doing so."""

import time

from batchwell.launch import life_locks
from batchwell.store import names
from batchwell.store.store import Store
from batchwell.system.threads import Periodic
from worker_config.intake.fetchers import Fetchers

_EVERY_S = 0.5
# A longer round means that Redis, or this process, was away.
_GAP_S = 2.0
# After an outage every lease and report looks old. Their owners get this long to renew them.
_GRACE_S = 3.0


class Leases(Periodic):
    """It has its own thread, as Celery's timers stand still while Celery reconnects."""

    def __init__(self, fetchers: Fetchers, store: Store, lease_s: float) -> None:
        super().__init__("renew leases", self._round, _EVERY_S)
        self._fetchers, self._store, self._lease_s = fetchers, store, lease_s
        self._in_touch_since = self._last_round = 0.0

    def _round(self) -> None:
        queues = self._store.queues
        queues.renew(self._fetchers.leases(), self._lease_s)
        life_locks.hand_over_from_the_dead(self._store)
        now = time.monotonic()
        if now - self._last_round > _GAP_S:
            self._in_touch_since = now
        self._last_round = now
        if now - self._in_touch_since > _GRACE_S:
            queues.reclaim()
            cluster = self._store.cluster()
            ready = (worker for worker in cluster.workers if worker.state == "ready")
            queues.reroute(queue for worker in ready for queue in worker.request_queues)
            # If no CPU worker is left for a query's pieces, they move to the model's bulk queue.
            stranded = [model for model in cluster.chunk_rows if not cluster.takes_pieces(model)]
            queues.move({names.piece_queue(model): names.bulk_queue(model) for model in stranded})
