"""Sends a batch: as one request if it fits, otherwise as a chord of chunks under the same id."""

import datetime
import time
from collections.abc import Mapping
from typing import Any
from uuid import uuid4

from celery import chord
from msgspec.structs import replace

from batchwell import batches, wire
from batchwell.batches import Batch
from batchwell.broker import names
from batchwell.broker.app import SERIALIZER, App
from batchwell.broker.routing import Cluster
from batchwell.errors import ConfigError, InputError
from batchwell.store.records import Order
from batchwell.wire import Parcel

# The options that say when work runs. The rest say what follows it, and belong to the gather.
_CHUNK_OPTIONS = ("countdown", "eta", "priority")

Expiry = float | str | datetime.datetime | None


def send(
    app: App,
    batch: Any,
    model: str | None = None,
    params: Mapping[str, Any] | None = None,
    *,
    task_id: str | None = None,
    queue: str | None = None,
    expires: Expiry = None,
    **options: Any,
) -> str:
    """Send a batch and return its id. `options` are Celery's, such as a chain to go on with."""
    if not isinstance(model, str | None):
        raise InputError(f"model must be the name of a model, not {type(model).__name__}.")
    params = _checked(params)
    id, link = task_id or str(uuid4()), app.link
    with link.reaching():
        batch = batches.as_batch(link.payloads.unwrap(batch))
        cluster = link.router.cluster()
        order = Order(
            rows=batches.count(batch),
            model=model,
            queue=None if queue == names.INBOX else queue,
            deadline=None if expires is None else link.router.now() + _seconds(expires),
        )
        sending = _Sending(app, cluster, id, params, options)
        if not cluster.workers:
            sending.request(batch, replace(order, planned=False), order.queue or names.INBOX)
            return id
        _require_same_backend(cluster, link.separate_results)
        model = cluster.resolve(model, order.queue)
        order = replace(order, model=model)
        if order.rows > cluster.chunk_rows[model]:
            sending.job(batch, order, cluster.chunk_rows[model])
        else:
            sending.request(batch, order, order.queue or cluster.choose(model, order.rows))
    return id


def input_names(id: str, chunks: range) -> list[str]:
    """The payloads that hold these chunks of a job."""
    return [f"{id}:{chunk}" for chunk in chunks]


class _Sending:
    def __init__(
        self, app: App, cluster: Cluster, id: str, params: dict[str, Any], options: dict[str, Any]
    ) -> None:
        self._app, self._link = app, app.link
        self._ttl = cluster.retention_s
        self._id, self._params, self._options = id, params, options

    def request(self, batch: Batch, order: Order, queue: str) -> None:
        parcel = self._link.payloads.wrap(wire.dumps(batch), order.rows, self._ttl)
        self._link.records.open(self._id, order, self._ttl)
        self._app.send_task(
            names.INFER,
            (parcel,),
            {"model": order.model, "params": self._params},
            **self._options | self._labelled(queue, order.rows, order) | {"task_id": self._id},
        )

    def job(self, batch: Batch, order: Order, chunk_rows: int) -> None:
        assert order.model is not None
        parcels = self._upload(batch, chunk_rows)
        self._link.records.open(self._id, replace(order, chunks=len(parcels)), self._ttl)
        options = dict(self._options)
        timing = {name: options.pop(name) for name in _CHUNK_OPTIONS if name in options}
        bulk = names.bulk_queue(order.model, order.queue)
        chunks = [
            self._app.signature(
                names.CHUNK,
                (self._id, index, index * chunk_rows, parcel, self._params),
                options=timing | self._labelled(bulk, parcel.rows, order) | {"ignore_result": True},
            )
            for index, parcel in enumerate(parcels)
        ]
        options |= self._labelled(names.INBOX, order.rows, order)
        # Immutable: the receipts are in the job's record, so its message need not carry them.
        gather = self._app.signature(names.GATHER, options=options, immutable=True)
        chord(chunks, gather, app=self._app).apply_async(task_id=self._id, add_to_parent=False)

    def _upload(self, batch: Batch, chunk_rows: int) -> list[Parcel]:
        """Store every chunk before any is sent, so that a bad row stops the job at once."""
        starts = range(0, batches.count(batch), chunk_rows)
        parcels: list[Parcel] = []
        try:
            for start, name in zip(starts, input_names(self._id, range(len(starts))), strict=True):
                chunk = batches.take(batch, slice(start, start + chunk_rows))
                reference = self._link.payloads.put(wire.dumps(chunk), self._ttl, name)
                parcels.append(Parcel(batches.count(chunk), [reference]))
        except InputError:
            self._link.payloads.free(input_names(self._id, range(len(parcels))))
            raise
        return parcels

    def _labelled(self, queue: str, rows: int, order: Order) -> dict[str, Any]:
        """Without the two reprs, Celery would put the rows themselves in events and logs."""
        return {
            "queue": queue,
            "serializer": SERIALIZER,
            "argsrepr": f"{Parcel(rows, [])!r}, {order.model or 'default model'}",
            "kwargsrepr": f"params: {', '.join(self._params)}" if self._params else "{}",
            "add_to_parent": False,
        }


def _checked(params: Mapping[str, Any] | None) -> dict[str, Any]:
    if params is None:
        return {}
    if not isinstance(params, Mapping) or not all(isinstance(name, str) for name in params):
        raise InputError('params must be a dict with text keys, such as {"top_k": 3}.')
    # Sorted, so that equal parameters encode alike and their requests can merge.
    params = dict(sorted(params.items()))
    wire.dumps(params)
    return params


def _seconds(expires: Expiry) -> float:
    """Celery's `expires`, in any of its forms, as seconds from now."""
    try:
        if isinstance(expires, str):
            expires = datetime.datetime.fromisoformat(expires)
        if isinstance(expires, datetime.datetime):
            moment = expires if expires.tzinfo else expires.replace(tzinfo=datetime.UTC)
            return moment.timestamp() - time.time()
        return float(expires)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise InputError(f"A deadline is seconds or a datetime, not {expires!r}.") from None


def _require_same_backend(cluster: Cluster, separate_results: bool) -> None:
    if any(worker.separate_results != separate_results for worker in cluster.workers):
        raise ConfigError(
            "The workers store results in another Redis database than this caller reads. "
            "Give both the same CELERY_RESULT_BACKEND, or set it for neither."
        )
