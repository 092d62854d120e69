"""The way in for all work: check the batch, route it, and send it."""

import datetime
import math
import time
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any
from uuid import uuid4

from batchwell.celery_ext.app import App
from batchwell.config.split import Split
from batchwell.data import batches, unsendable
from batchwell.data.work import WorkKind
from batchwell.errors import InputError
from batchwell.store import names
from batchwell.store.notifications import Waiter
from batchwell.store.records import Order
from batchwell.submit import admission, routing
from batchwell.submit.sending import Sending

Moment = float | str | datetime.datetime | None


def send(
    app: App,
    batch: Any,
    model: str | None = None,
    params: Mapping[str, Any] | None = None,
    partial: bool = False,
    *,
    task_id: str | None = None,
    queue: str | None = None,
    expires: Moment = None,
    countdown: Moment = None,
    eta: Moment = None,
    replaces: str | None = None,
    is_stream: bool = False,
    is_job: bool = False,
    split: Split | None = None,
    waiter: Waiter | None = None,
    **options: Any,
) -> str:
    """Send a batch and return its id. `options` are Celery's, such as a chain to go on with.

    `replaces` is the label of an earlier sending that a worker is routing again. `split` overrides
    the model's own, so that `batchwell tune` need change no setting. `is_job` makes a job of a
    batch that would fit in a request, so that the lists of jobs have it.
    """
    if not isinstance(model, str | None):
        raise InputError(f"model must be the name of a model, not {type(model).__name__}.")
    params, store = admission.checked_params(params), app.store
    batch = batches.as_batch(store.payloads.unwrap(batch))
    cluster = store.cluster()
    order = Order(
        label=uuid4().hex,
        kind=WorkKind.STREAM if is_stream else WorkKind.REQUEST,
        rows=batches.count(batch),
        model=model,
        queue=None if queue == names.INBOX else queue,
        deadline=None if expires is None else store.now() + _seconds(expires),
        time_limit_s=_time_limit(options),
        partial=bool(partial),
        replaces=replaces,
    )
    admission.require_size(cluster.terms, rows=order.rows, size=batches.array_bytes(batch))
    admission.require_same_backend(cluster, store.separate_results)

    id, after_s = task_id or str(uuid4()), _seconds(countdown or eta or 0)
    order, chunk_rows = routing.route(cluster, order, batch, split, is_job)

    sending = Sending(app, cluster, id, params, after_s, options, waiter)
    is_lenient = order.partial and all(worker.takes_failed_rows for worker in cluster.workers)
    if chunk_rows:
        chunks = (
            unsendable.encode(rows, is_lenient, number * chunk_rows)
            for number, rows in enumerate(batches.split(batch, chunk_rows))
        )
        sending.job(chunks, order, chunk_rows)
    else:
        sending.request(unsendable.encode(batch, is_lenient), order)
    return id


def send_section(
    app: App,
    id: str,
    chunks: Iterable[bytes],
    *,
    rows: int,
    chunk_rows: int,
    model: str,
    params: Mapping[str, Any],
    owner: str,
) -> None:
    """Send part of a larger job: as a job however small, and whether or not a worker is up."""
    cluster = app.store.cluster()
    admission.require_same_backend(cluster, app.store.separate_results)
    order = Order(
        label=uuid4().hex,
        kind=WorkKind.SECTION,
        rows=rows,
        model=model,
        sent_to=names.bulk_queue(model),
        partial=True,
        owner=owner,
    )
    Sending(app, cluster, id, admission.checked_params(params), 0, {}).job(
        chunks, order, chunk_rows
    )


def _time_limit(options: Mapping[str, Any]) -> float | None:
    """The shorter of Celery's two. They act alike, as nothing can be raised inside a model."""
    limits = [limit for name in ("time_limit", "soft_time_limit") if (limit := options.get(name))]
    if not all(isinstance(limit, Real) and 0 < float(limit) < math.inf for limit in limits):
        raise InputError(f"A time limit is a number of seconds above 0, not {limits}.")
    return min(map(float, limits), default=None)


def _seconds(moment: Moment) -> float:
    """Celery's `expires`, `countdown` or `eta`, in any of their forms, as seconds from now."""
    try:
        if isinstance(moment, str):
            moment = datetime.datetime.fromisoformat(moment)
        if isinstance(moment, datetime.datetime):
            moment = moment if moment.tzinfo else moment.replace(tzinfo=datetime.UTC)
            return moment.timestamp() - time.time()
        return float(moment)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise InputError(f"A deadline is seconds or a datetime, not {moment!r}.") from None
