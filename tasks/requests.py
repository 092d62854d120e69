"""The task `infer`, as a worker runs it: one request, or a batch that has yet to be routed."""

from typing import Any, NoReturn

from batchwell.celery_ext import foreign
from batchwell.data.wire import Parcel
from batchwell.data.work import WorkKind
from batchwell.errors import RedisUnavailableError
from batchwell.store import names
from batchwell.store.cluster import not_served
from batchwell.store.payloads import names_in
from batchwell.store.queues import FALLBACK_HEADER
from batchwell.store.records import Order, Stale
from batchwell.submit import dispatch
from batchwell.submit.sending import Stalled
from tasks.base import app
from worker_config.celery_ext import endings
from worker_config.celery_ext.infer import Infer
from worker_config.celery_ext.task import BatchTask
from worker_config.intake.attempt import Attempt
from worker_config.runner import Requeue


@app.task(base=Infer, name=names.INFER, shared=False, typing=False)
def infer(
    attempt: Attempt, batch: Any, model: Any = None, params: Any = None, partial: bool = False
) -> Parcel:
    """One output for each row of `batch`, in order."""
    host, record = app.host, attempt.record() if attempt.label else None
    if record is None:
        raise _send_as_named(batch, model, params, partial)
    if host:
        host.admit(record.order.kind)
    attempt.resume_if_stored(record)
    attempt.check(record)
    order = record.order
    is_planned = order.planned and order.label == attempt.label
    runner = host.runners.get(model) if host else None
    if is_planned and runner and runner.takes(order):
        return _run(attempt, order, batch, params)
    if order.queue and (is_planned or not host):
        raise not_served(model, order.queue)
    expires = order.deadline and order.deadline - app.store.now()
    raise _send_again(
        batch,
        model,
        params,
        order.partial,
        queue=order.queue,
        expires=expires,
        replaces=attempt.label,
        is_stream=order.kind is WorkKind.STREAM,
    )


@app.task(base=BatchTask, name=names.INFER_JSON, shared=False, typing=False)
def infer_json(
    attempt: Attempt,
    batch: Any = None,
    model: Any = None,
    params: Any = None,
    partial: bool = False,
    app_queue: str | None = None,
) -> NoReturn:
    """`infer` for a user's own Celery app, whose later steps go to `app_queue` by default."""
    headers = (infer_json.request.headers or {}) | {foreign.HEADER: foreign.app_queue()}
    raise _send_as_named(batch, model, params, partial, headers=headers)


def _run(attempt: Attempt, order: Order, batch: Parcel, params: Any) -> Parcel:
    made, timings = attempt.run(order, 0, batch, params)
    part = app.store.payloads.wrap(made.body, app.backend.expires)
    outputs = order.outputs([part], made.errors, made.truncated)
    try:
        attempt.finish(outputs, timings)
    except RedisUnavailableError:
        raise  # Only the reply may be lost, and then the stored result names these outputs.
    except Exception:
        app.store.payloads.free(names_in(outputs))
        raise
    endings.show_failed_rows(infer.request, order.rows, made.errors)
    return outputs


def _send_as_named(*arguments: Any, **changes: Any) -> Stale:
    """For a task that plain Celery sent by name, and which has no record."""
    host, sent_to = app.host, app.current_task.request.delivery_info.get("routing_key")
    if host:
        host.admit(None)
    queue = sent_to if host and sent_to == host.queue else None
    return _send_again(*arguments, queue=queue, replaces="by name", **changes)


def _send_again(batch: Any, *arguments: Any, **changes: Any) -> Stale:
    """Do what the caller could not: split and route the batch, under the same id."""
    options = app.current_task.request.as_execution_options() | changes
    options["headers"] = dict(options["headers"] or {})
    options["headers"].pop(FALLBACK_HEADER, None)
    try:
        dispatch.send(app, batch, *arguments, **options)
    except Stalled:
        raise Requeue from None
    app.store.payloads.free(names_in(batch))
    return Stale()
