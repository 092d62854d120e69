"""Puts a batch in Redis, all or nothing: no worker sees any of it until all of it is there."""

import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from batchwell.celery_ext.app import SERIALIZER, App
from batchwell.celery_ext.envelopes import STREAM_HEADER
from batchwell.data.wire import Parcel, Reference
from batchwell.data.work import WorkKind
from batchwell.errors import BatchwellError, LostError, RedisUnavailableError
from batchwell.store import names, pins, queues
from batchwell.store.cluster import Cluster
from batchwell.store.notifications import Waiter
from batchwell.store.payloads import INLINE_BYTES, names_in
from batchwell.store.records import Order, Posting, spare_lease
from batchwell.submit import admission

_MESSAGES_PER_TRIP, _CHUNKS_PER_TRIP = 500, 32
# A sender renews its lease only between chunks, so it gets a longer one than a worker.
_SENDERS_LEASES = 2
_FOLLOWERS = ("chain", "chord", "link", "link_error")


class Stalled(Exception):
    """A worker stalled while it planned a job. The job still waits, to be planned again."""


class Sending:
    def __init__(
        self,
        app: App,
        cluster: Cluster,
        id: str,
        params: dict[str, Any],
        after_s: float,
        options: dict[str, Any],
        waiter: Waiter | None = None,
    ) -> None:
        self._app, self._store, self._cluster, self._terms = app, app.store, cluster, cluster.terms
        self._id, self._params, self._options, self._waiter = id, params, options, waiter
        self._after_s, self._priority = after_s, options.get("priority")
        self._ttl = self._terms.retention_s + max(int(after_s), 0)
        self._lease_s = self._terms.lease_s * _SENDERS_LEASES
        self._renewed = time.monotonic()
        self._size = 0
        self._due = f"{self._store.now() + max(after_s, 0):.6f}"

    def request(self, data: bytes, order: Order) -> None:
        """`data` is the encoded batch."""
        options = self._options | self._message_options(order, order.sent_to, order.rows)
        if order.model and not order.queue and order.kind is not WorkKind.SIMULATED:
            options["headers"][queues.FALLBACK_HEADER] = names.request_queue(order.model)
        elif order.queue and order.queue != order.sent_to:
            # The device's next worker may lack the model, or be of a release with no such queue.
            options["headers"][queues.FALLBACK_HEADER] = order.queue
        if order.kind is WorkKind.STREAM:
            options["headers"][STREAM_HEADER] = True
        name = order.input_name(0)
        self._count(len(data), order)
        parcel = Parcel(order.rows, [self._store.payloads.wrap(data, self._ttl, name)])
        kwargs = {"model": order.model, "params": self._params}
        signature = self._app.signature(names.INFER, (parcel,), kwargs, options=options)
        is_open = False
        try:
            is_open = self._open(order, signature, self._after_s)
        finally:
            if not is_open:
                self._store.payloads.free(names_in(parcel))

    def job(self, chunks: Iterable[bytes], order: Order, chunk_rows: int) -> None:
        """`chunks` are encoded batches, of `chunk_rows` each but for the last."""
        order = replace(order, chunks=-(-order.rows // chunk_rows))
        own = self._message_options(order, names.INBOX, order.rows)
        # Immutable: the receipts are in the job's record, so its message need not carry them.
        gather = self._app.signature(names.GATHER, options=self._options | own, immutable=True)
        if not self._open(order, gather, self._lease_s):
            return
        if any(map(self._options.get, _FOLLOWERS)):
            # Celery copies a chord's body into every chunk, with the arguments of any later steps.
            # So the body is a small gather, which only queues the spare that knows those steps.
            gather = gather.replace(kwargs={"calls_spare": True}, options=own)
        try:
            self._stage(order, self._upload(chunks, order, chunk_rows), gather)
            self._commit(order)
        except BaseException as error:
            with suppress(RedisUnavailableError):
                self._undo(order, error)
            raise

    def _open(self, order: Order, signature: Any, after_s: float) -> bool:
        """Write the record. False if the id is in use, as when a chain's step is sent twice."""
        messages: list[str] = []
        options = signature.options | {"task_id": self._id}
        with self._app.outbox(messages.append) as outbox:
            self._app.send_task(signature.task, signature.args, signature.kwargs, **options)
        posting = Posting(queues.list_of(options["queue"], self._priority), messages[0], after_s)
        most = 2**31 if order.replaces else self._terms.max_waiting
        answer = self._store.records.open(
            self._id,
            order,
            posting,
            ttl=self._ttl,
            max_waiting=most,
            waiter=self._waiter,
            event=outbox.event or (),
        )
        if answer == "crowded":
            seconds = self._cluster.pace(order.model or "") * order.rows
            raise admission.crowded(order.sent_to, self._terms, seconds)
        return answer == "ours"

    def _upload(self, encoded: Iterable[bytes], order: Order, size: int) -> list[Any]:
        """Store the rows, and return the chunks' signatures."""
        chunks, unsent = [], {}
        root = pins.id_of(order.owner) if order.owner else self._options.get("root_id") or self._id
        for index, data in enumerate(encoded):
            self._count(len(data), order)
            start = index * size
            rows = Reference(order.input_name(index), len(data))
            unsent[rows.name] = data
            if len(unsent) == _CHUNKS_PER_TRIP or len(data) > INLINE_BYTES:
                self._store.payloads.put_all(unsent, self._ttl)
                unsent.clear()
            parcel = Parcel(min(size, order.rows - start), [rows])
            options = self._message_options(order, order.sent_to, parcel.rows)
            options["argsrepr"] += f", from row {start:,} of {self._id}"
            options |= {"ignore_result": True, "parent_id": self._id, "root_id": root}
            arguments = (index, start, parcel, self._params)
            chunks.append(self._app.signature(names.CHUNK, arguments, options=options))
            self._renew_lease(order)
        self._store.payloads.put_all(unsent, self._ttl)
        return chunks

    def _stage(self, order: Order, chunks: list[Any], gather: Any) -> None:
        """Have Celery make the chord, and keep its messages in the job's backlog."""
        messages: list[str] = []

        def flush() -> None:
            self._count(sum(map(len, messages)), order)
            self._store.queues.add_to_backlog(order.label, messages, self._ttl)
            messages.clear()

        def add(message: str) -> None:
            if len(messages) == _MESSAGES_PER_TRIP:
                flush()
            messages.append(message)
            self._renew_lease(order)

        with self._app.outbox(add):
            self._app.send_chord(chunks, gather, order.label, self._id)
        self._app.backend.keep_chord(order.label, self._ttl)
        flush()

    def _commit(self, order: Order) -> None:
        list = queues.list_of(order.sent_to, self._priority)
        if self._store.records.commit(self._id, order, list, self._after_s):
            return
        record = self._store.records.get(self._id)
        if record and record.order.label != order.label:
            self._app.backend.free(self._id, order)  # Another worker is sending it.
            return
        if order.replaces and record and not record.has_ended:
            raise Stalled
        raise (record and record.error) or LostError(
            "The job was dropped while it was being sent: this process stalled, or Redis lost "
            "its data. Send it again."
        )

    def _undo(self, order: Order, error: BaseException) -> None:
        if order.replaces and isinstance(error, BatchwellError):
            self._app.backend.withdraw(self._id, error)  # It was accepted, and someone waits.
        elif not isinstance(error, Stalled):
            self._store.records.delete(self._id)  # So that it can be sent again under this id.
        self._app.backend.free(self._id, order)

    def _count(self, size: int, order: Order) -> None:
        self._size += size
        admission.require_size(self._terms, size=self._size)
        if not order.replaces:
            self._store.memory.claim(self._terms, size, self._size)

    def _renew_lease(self, order: Order) -> None:
        if time.monotonic() - self._renewed > self._lease_s / 10:
            self._store.queues.renew([spare_lease(order)], self._lease_s)
            self._renewed = time.monotonic()

    def _message_options(self, order: Order, queue: str, rows: int) -> dict[str, Any]:
        """Without the two reprs, Celery would put the rows themselves in events and logs."""
        given = self._options.get("headers") or {}
        sent = given.get(queues.SENT_HEADER, self._due) if order.replaces else self._due
        ours = {
            queues.ID_HEADER: self._id,
            queues.LABEL_HEADER: order.label,
            queues.SENT_HEADER: sent,
        }
        return {
            "queue": queue,
            "headers": given | ours,
            "serializer": SERIALIZER,
            "argsrepr": f"{Parcel(rows, [])!r}, {order.model or 'default model'}",
            "kwargsrepr": f"params: {', '.join(self._params)}" if self._params else "{}",
            "add_to_parent": False,
        }
