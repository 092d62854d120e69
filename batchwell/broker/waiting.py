"""Waits for the outcome under an id, blocking or in asyncio, and explains a wait that runs out."""

import asyncio
import math
import time
from collections.abc import Callable
from concurrent import futures
from typing import Any

from celery import states

from batchwell.broker.app import App
from batchwell.broker.routing import Cluster
from batchwell.errors import (
    BatchwellError,
    CancelledError,
    DeadlineError,
    RedisUnavailableError,
    ResultTimeoutError,
    UnknownIdError,
)
from batchwell.store.records import Progress, Record
from batchwell.wire import Parcel

Meta = dict[str, Any]
"""Celery's record of an outcome: its "status", its "result" and more."""

_LOOK_AGAIN_S = 1.0
_OUTAGE_S = 60.0
_START_ONE = "Start one with `celery -A tasks worker -Q {}`"


class Wait:
    def __init__(self, app: App, id: str, timeout: float | None) -> None:
        self._app, self._link, self._id, self._timeout = app, app.link, id, timeout
        self._key = app.backend.get_key_for_task(id)
        self._ends = time.monotonic() + (math.inf if timeout is None else timeout)
        self._bell: futures.Future[None] = futures.Future()
        self._has_state = False
        self._reached: float | None = None

    def block(self, on_interval: Callable[[], None] | None = None) -> Meta:
        try:
            while (meta := self._look()) is None:
                futures.wait([self._bell], self._pause())
                if on_interval:
                    on_interval()
            return meta
        finally:
            self._link.bells.unwatch(self._key, self._bell)

    async def in_asyncio(self) -> Meta:
        try:
            while (meta := await asyncio.to_thread(self._look)) is None:
                await asyncio.wait([asyncio.wrap_future(self._bell)], timeout=self._pause())
            return meta
        finally:
            self._link.bells.unwatch(self._key, self._bell)

    def _pause(self) -> float:
        return max(0.0, min(_LOOK_AGAIN_S, self._ends - time.monotonic()))

    def _look(self) -> Meta | None:
        """The outcome, if there is one yet. A wait that has begun outlasts a short outage."""
        now = time.monotonic()
        try:
            with self._link.reaching():
                meta = self._outcome(is_late=self._reached is not None or now >= self._ends)
                if meta is None and now >= self._ends:
                    raise ResultTimeoutError(self._explain())
        except RedisUnavailableError:
            if self._reached is None or now >= min(self._ends, self._reached + _OUTAGE_S):
                raise
            return None
        self._reached = now
        return meta

    def _outcome(self, is_late: bool) -> Meta | None:
        self._link.bells.unwatch(self._key, self._bell)
        self._bell = futures.Future()
        stored = self._link.bells.watch(self._key, self._bell, again=self._has_state)
        meta = self._app.backend.decode(stored)
        if meta is not None and meta["status"] in states.READY_STATES:
            return meta
        self._has_state = meta is not None
        # A job's failure is known long before its last chunk has been skipped.
        record = self._link.records.get(self._id) if is_late else None
        if record and (error := verdict(record, self._link.router.now())):
            return {"status": states.FAILURE, "result": error, "task_id": self._id}
        return None

    def _explain(self) -> str:
        record = self._link.records.get(self._id)
        why = _waiting_for(record, self._link.router.cluster())
        return f"No result for {self._id} after {self._timeout:.3g} s. {why}"


def verdict(record: Record, now: float) -> BatchwellError | None:
    """Why the work should not go on, if it should not."""
    deadline = record.order.deadline
    if record.error is None and deadline is not None and now > deadline:
        return DeadlineError("The deadline passed before the work was done.")
    return record.error


def _waiting_for(record: Record | None, cluster: Cluster) -> str:
    if record is None:
        return "No batch was sent under this id: it is unknown, expired, or a later step's."
    order = record.order
    model = f"model {order.model!r}" if order.model else "the default model"
    workers = [
        worker
        for worker in cluster.workers
        if order.queue in (None, worker.queue) and order.model in (None, *worker.models)
    ]
    if not workers:
        where = f" on queue {order.queue!r}" if order.queue else ""
        start = _START_ONE.format(order.queue or "gpu0")
        return f"No live worker serves {model}{where}. {start} or `batchwell up`."
    if all(worker.state == "loading" for worker in workers):
        return f"No worker serves {model} yet: {workers[0].name} is still loading."
    return f"{record.done:,} of {order.rows:,} rows are done. `batchwell status` shows the load."


def progress(app: App, id: str) -> Progress:
    with app.link.reaching():
        record, meta = app.link.records.get(id), app.backend.peek(id)
    status = meta["status"] if meta else states.PENDING
    if record is None and meta and isinstance(meta["result"], Parcel):
        # A result is stored after its record, and so outlives it.
        return Progress(meta["result"].rows, meta["result"].rows, "done")
    if record is None:
        raise UnknownIdError(f"No batch was sent under the id {id!r}, or it has expired.")
    total = record.order.rows
    if status == states.SUCCESS:
        return Progress(total, total, "done")
    if status == states.REVOKED or isinstance(record.error, CancelledError):
        return Progress(record.done, total, "cancelled")
    has_failed = status == states.FAILURE or record.error is not None
    return Progress(record.done, total, "failed" if has_failed else "pending")
