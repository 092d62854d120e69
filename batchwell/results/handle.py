"""A caller's handle on work that has been sent: its outcome, its progress, and what delays it."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from batchwell.data.wire import Parcel
from batchwell.data.work import WorkKind
from batchwell.errors import (
    BatchwellError,
    CancelledError,
    DeadlineError,
    LostError,
    ResultTimeoutError,
    UnknownIdError,
)
from batchwell.results.listener import Listener
from batchwell.results.outcomes import (
    FAILURE,
    REVOKED,
    SUCCESS,
    Backend,
    Meta,
    is_final,
    outputs_of,
)
from batchwell.results.waiter import BLOCKING, IO, Deadline, block, wait
from batchwell.store import names
from batchwell.store.notifications import Waiter
from batchwell.store.records import Order, Progress, Record
from batchwell.timings import Timings

_SEARCH_EVERY_S = 3.0
_CAUSES = "Redis restarted without persistence, failed over, evicted it, or was emptied"

_Check = Callable[[], object] | None


class Handle:
    def __init__(self, backend: Backend, id: str, is_known: bool = True) -> None:
        """`is_known` says that the id has had a record, so a missing record means a loss."""
        self.backend, self.id, self.is_known = backend, id, is_known
        self._searched = time.monotonic()
        self._missed: Order | None = None
        self._idle_listeners: list[Listener] = []
        self._own_listener: Listener | None = None

    def expecting(self) -> AbstractContextManager[Waiter | None]:
        """Enter it before the work is sent, and its first wait saves a round trip."""
        self._own_listener = Listener(self.backend, self.id)
        self._idle_listeners.append(self._own_listener)
        return self._own_listener.expecting()

    def discard(self) -> None:
        """Delete what `expecting` has waited for."""
        self.backend.discard(self.id, bool(self._own_listener and self._own_listener.is_inline))

    def get(self, timeout: float | None, check: _Check = None) -> Any:
        """The outputs, or the error raised."""
        return outputs_of(block(self.outcome(BLOCKING, timeout, check)))

    async def outcome(self, io: IO, timeout: float | None, check: _Check = None) -> Meta:
        try:
            listener = self._idle_listeners.pop()
        except IndexError:  # This is the first wait, or other threads are waiting too.
            listener = Listener(self.backend, self.id)
        deadline = Deadline(timeout)
        try:
            with listener.listening(deadline):
                return await wait(
                    io,
                    partial(listener.look, self.failure),
                    deadline,
                    partial(self.timed_out, timeout),
                    listener.pause,
                    through_outages_of=self.backend.store,
                    check=check,
                )
        except ResultTimeoutError:
            self._idle_listeners.append(listener)
            raise

    def timed_out(self, timeout: float | None) -> Exception:
        cause = self.waiting_for()
        return ResultTimeoutError(f"No result for {self.id} after {timeout:.3g} s. {cause}")

    def failure(self) -> Meta | None:
        """An outcome that no worker has stored. Ask after finding no result under the id."""
        if (error := self._error()) is None:
            return None
        state = REVOKED if isinstance(error, CancelledError) else FAILURE
        return {"status": state, "result": error, "task_id": self.id}

    def progress(self) -> Progress:
        record, meta = self.backend.store.records.get(self.id), self.backend.peek(self.id)
        if record is None and meta and isinstance(meta["result"], Parcel):
            # A result is stored after its record, and so outlives it.
            return Progress(meta["result"].rows, meta["result"].rows, "done")
        if record is None:
            raise UnknownIdError(f"No batch was sent under the id {self.id!r}, or it has expired.")
        self.is_known, total = True, record.order.rows
        status = meta["status"] if meta else None
        if not is_final(meta):
            status = (self.failure() or {}).get("status")
        if status == SUCCESS:
            return Progress(total, total, "done")
        if status == REVOKED:
            return Progress(record.done, total, "cancelled")
        return Progress(record.done, total, "failed" if status else "pending")

    def timings(self) -> Timings | None:
        return self.backend.store.records.timings(self.id)

    def waiting_for(self) -> str:
        """Why there is no result yet, for a timeout's message."""
        record = self.backend.store.records.get(self.id)
        if record is None:
            return "No batch was sent under this id: it is unknown, expired, or a later step's."
        order = record.order
        model = f"model {order.model!r}" if order.model else "the default model"
        workers = [
            worker
            for worker in self.backend.store.cluster().workers
            if order.queue in (None, worker.queue) and order.model in (None, *worker.models)
        ]
        if not workers:
            where = f" on queue {order.queue!r}" if order.queue else ""
            return (
                f"No live worker serves {model}{where}. Start one with "
                f"`celery -A tasks worker -Q {order.queue or 'gpu0'}` or `batchwell up`."
            )
        if all(worker.state == "loading" for worker in workers):
            return f"No worker serves {model} yet: {workers[0].name} is still loading."
        if order.kind is WorkKind.STREAM and self.backend.store.streams.stored(self.id)[0]:
            return (
                "The stream had begun. Either its model is slow to make the next piece, or its "
                "worker or predictor has stopped and another has yet to take it over."
            )
        return (
            f"{record.done:,} of {order.rows:,} rows are done. `batchwell status` shows the load."
        )

    def _error(self) -> BatchwellError | None:
        store, backend = self.backend.store, self.backend
        record = store.records.get(self.id)
        if record is None:
            if not self.is_known:
                return None
            return LostError(
                f"{self.id} is gone from Redis: it was forgotten, or older than retention_s, or "
                f"{_CAUSES}. Send the batch again, and run `batchwell doctor`."
            )
        self.is_known = True
        if record.error:
            return record.error
        if late := overdue(record, store.now()):
            return backend.withdraw(self.id, late)
        if self._is_on_no_queue(record.order):
            lost = LostError(
                f"{self.id} has no result, and is on no queue: {_CAUSES}. "
                "Send the batch again, and run `batchwell doctor`."
            )
            return backend.withdraw(self.id, lost) or lost
        return None

    def _is_on_no_queue(self, order: Order) -> bool:
        """True once two searches in a row miss it. One miss may mean that it has just ended."""
        if time.monotonic() - self._searched < _SEARCH_EVERY_S:
            return False
        places = [order.sent_to, names.INBOX, names.request_queue(order.model or "")]
        places += [names.bulk_queue(order.model or "")] if order.kind is WorkKind.QUERY else []
        places += [order.queue] if order.queue else []
        is_missing = not self.backend.store.queues.may_hold(order.label, places)
        was_missing, self._missed = self._missed == order, order if is_missing else None
        self._searched = time.monotonic()
        return is_missing and was_missing


def overdue(record: Record, now: float) -> DeadlineError | None:
    deadline, limit_s = record.order.deadline, record.order.time_limit_s
    if record.has_ended:
        return None
    if deadline is not None and now > deadline:
        return DeadlineError("The deadline passed before the work was done.")
    if limit_s and record.began and now > record.began + limit_s:
        return DeadlineError(f"The work ran for more than its time limit of {limit_s:g} s.")
    return None
