"""`infer`: sends a batch of any size from the caller, and runs one request in the worker."""

from typing import Any

from celery.exceptions import Ignore
from celery.result import AsyncResult

from batchwell import wire
from batchwell.broker import dispatch, names, waiting
from batchwell.broker.routing import not_served
from batchwell.errors import InputError
from batchwell.runtime.scheduler import Lane
from batchwell.store.payloads import names_in
from batchwell.store.records import Order, Progress
from batchwell.wire import Parcel
from tasks.base import OwnTask, app
from worker_config.work import Work


class InferResult(AsyncResult):
    def progress(self) -> Progress:
        return waiting.progress(self.app, self.id)


class Infer(OwnTask):
    def apply_async(self, args: Any = None, kwargs: Any = None, **options: Any) -> InferResult:
        try:
            batch, model, params = _arguments(*(args or ()), **(kwargs or {}))
        except TypeError as error:
            raise InputError(
                f"{str(error).replace('_arguments', 'infer')}. It takes a batch, a model and "
                "params; options such as a queue go to infer.apply_async((batch,), queue=...)."
            ) from None
        # A group lends its members one producer, which may belong to another app.
        options.pop("producer", None)
        return self.AsyncResult(dispatch.send(app, batch, model, params, **options))

    def signature(self, *args: Any, **kwargs: Any) -> Any:
        # For a worker of the user's own app, which would send the step to its default queue.
        signature = super().signature(*args, **kwargs)
        signature.options.setdefault("queue", names.INBOX)
        return signature

    def AsyncResult(self, task_id: str, **options: Any) -> InferResult:
        return InferResult(task_id, app=app, **options)

    def after_return(self, status: str, result: Any, id: str, args: Any, *_: Any) -> None:
        # Only now: had the worker died before storing the outcome, another would need the rows.
        app.link.payloads.free(names_in(args[0] if args else None))


@app.task(bind=True, base=Infer, name=names.INFER, shared=False)
def infer(task: Infer, batch: Any, model: str | None = None, params: Any = None) -> Parcel:
    """One output for each row of `batch`, in order."""
    link, host = app.link, app.host
    if not isinstance(batch, Parcel):
        # Sent by name, from a process that has none of Batchwell's code.
        raise _send_again(task, batch, model, params, None)
    record = link.records.get(task.request.id)
    if record is None:
        link.payloads.free(names_in(batch))
        raise Ignore  # The caller has forgotten it.
    if error := waiting.verdict(record, link.router.now()):
        raise error
    order = record.order
    if order.planned and host and model in host.crews:
        work = Work(Lane.INTERACTIVE, batch.rows, 0, wire.dumps(params), link.payloads.read(batch))
        return link.payloads.wrap(host.run(model, work), batch.rows, host.settings.retention_s)
    if order.queue and (order.planned or not host):
        raise not_served(model, order.queue)
    raise _send_again(task, batch, model, params, order)


def _send_again(
    task: Infer, batch: Any, model: str | None, params: Any, order: Order | None
) -> Ignore:
    """Do what the caller could not: split and route the batch, under the same id."""
    options = task.request.as_execution_options()
    if order is None:
        sent_to = task.request.delivery_info.get("routing_key")
        options["queue"] = sent_to if app.host and sent_to == app.host.queue else None
    else:
        options["queue"] = order.queue
        options["expires"] = order.deadline and order.deadline - app.link.router.now()
    dispatch.send(app, batch, model, params, **options)
    app.link.payloads.free(names_in(batch))
    return Ignore()


def _arguments(batch: Any, model: Any = None, params: Any = None) -> tuple[Any, Any, Any]:
    return batch, model, params
