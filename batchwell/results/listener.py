"""Listens for the result under one id, and meanwhile downloads a job's finished chunks."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from batchwell.data.wire import Parcel
from batchwell.errors import BatchwellError
from batchwell.results.outcomes import Backend, Meta, is_final
from batchwell.results.waiter import Deadline, Pause
from batchwell.store.notifications import Notification, Waiter
from batchwell.store.payloads import Download, names_in
from batchwell.store.records import Order

_POLL_EVERY_S, _DOWNLOAD_EVERY_S = 1.0, 0.1
_RECEIPTS_AT_ONCE = 32


class Listener:
    """For one wait at a time. A later wait goes on with the chunks that it has downloaded."""

    def __init__(self, backend: Backend, id: str) -> None:
        self._backend, self._id, self._key = backend, id, backend.get_key_for_task(id)
        self._order: Order | None = None
        self._download: Download | None = None
        self._may_be_a_job = True
        self._early: Notification | None = None
        self.is_inline = False
        """Whether it has found a result that holds its outputs, as only a request's does."""

    @contextmanager
    def expecting(self) -> Iterator[Waiter | None]:
        """Around the sending and the wait. Send the work with the waiter that it yields."""
        store, early = self._backend.store, Notification()
        workers = store.view.last_seen.workers
        if store.separate_results or not (workers and all(w.notifies_sender for w in workers)):
            yield None
            return
        self._early = early
        try:
            yield store.notifier.expect(self._key, early)
        finally:
            store.notifier.unwatch(self._key, early)

    @contextmanager
    def listening(self, deadline: Deadline) -> Iterator[None]:
        self._store, self._deadline = self._backend.store, deadline
        self._notification = self._early or Notification()
        self._began = self._polled = time.monotonic()
        self._has_polled = self._has_state = False
        try:
            yield
        finally:
            self._store.notifier.unwatch(self._key, self._notification)

    def look(self, failure: Callable[[], Meta | None]) -> Meta | None:
        """The outcome, if there is one. `failure` finds an outcome that no worker has stored."""
        if self._has_polled and self._may_be_a_job and not self._is_due():
            with suppress(BatchwellError):  # The outcome will tell of any error that matters.
                self._download_chunks()
        if self._has_polled and not self._is_due():
            return None
        self._polled = time.monotonic()
        # Most results come within a second, and asking for failures sooner would slow them.
        meta = self._stored() or (
            failure() if self._has_polled or self._deadline.has_passed else None
        )
        self._has_polled = True
        return meta

    def pause(self) -> Pause:
        now = time.monotonic()
        seconds = self._polled + _POLL_EVERY_S - now
        if self._may_be_a_job:
            seconds = min(seconds, max(_DOWNLOAD_EVERY_S, (now - self._began) / 20))
        return Pause(seconds, self._notification)

    def _is_due(self) -> bool:
        is_time_to_poll = time.monotonic() - self._polled >= _POLL_EVERY_S
        return self._notification.done() or is_time_to_poll or self._deadline.has_passed

    def _stored(self) -> Meta | None:
        """The result that the notification carried, or else the one in Redis."""
        early, self._early = self._early, None
        if early and not early.done():
            return None
        self._store.notifier.unwatch(self._key, self._notification)
        last, self._notification = self._notification, Notification()
        meta = self._backend.decode(last.result() or None) if last.done() else None
        if not is_final(meta):
            stored = self._store.notifier.watch(self._key, self._notification, self._has_state)
            meta = self._backend.decode(stored)
        if meta is None or not is_final(meta):
            self._has_state = meta is not None
            return None
        begun, result = self._download, meta["result"]
        self.is_inline = isinstance(result, Parcel) and not names_in(result)
        # The parts differ if the id was forgotten and sent again while this waited.
        if begun and isinstance(result, Parcel) and begun.is_start_of(result):
            meta["result"] = self._store.payloads.open(result, begun)
        return self._backend.meta_from_decoded(meta)

    def _download_chunks(self) -> None:
        """Fetch the next finished chunks, in order, so that little is left for the job's end."""
        store = self._store
        if self._order is None and (record := store.records.get(self._id)):
            self._order = record.order
        if not (self._order and self._order.chunks):
            self._may_be_a_job = False
            return
        download = self._download = self._download or Download(self._order.rows)
        while not self._is_due() and (wanted := range(len(download.parts), self._order.chunks)):
            for receipt in store.records.receipts(self._id, wanted[:_RECEIPTS_AT_ONCE]):
                if receipt is None or self._is_due():
                    return
                download.add(receipt.outputs, store.payloads)
