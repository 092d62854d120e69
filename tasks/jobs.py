"""The chord of a job: chunks that leave their outputs in Redis, and a gather that lists them."""

from typing import Any

from batchwell.data import failures
from batchwell.data.wire import Parcel
from batchwell.errors import BatchwellError, LostError
from batchwell.store import names
from batchwell.store.payloads import names_in
from batchwell.store.records import Order, Receipt, Stale
from batchwell.timings import Timings
from tasks.base import app
from worker_config.celery_ext import endings
from worker_config.celery_ext.task import BatchTask
from worker_config.intake.attempt import Attempt


@app.task(base=BatchTask, name=names.CHUNK, ignore_result=True, shared=False, typing=False)
def chunk(attempt: Attempt, index: int, first_row: int, rows: Parcel, params: Any) -> Parcel:
    store, record = app.store, attempt.record()
    try:
        if not (attempt.is_redelivered and _is_done(attempt, index)):
            attempt.check(record)
            made, timings = attempt.run(record.order, first_row, rows, params)
            outputs = store.payloads.put(made.body, app.backend.expires)
            receipt = Receipt(rows.rows, outputs, made.errors, made.truncated, timings)
            _add_receipt(attempt, record.order, index, receipt)
            endings.show_failed_rows(chunk.request, rows.rows, made.errors)
    except BatchwellError:
        # Another delivery may have finished the chunk, and freed the rows that this one wanted.
        if not _is_done(attempt, index):
            raise
    store.payloads.free(names_in(rows))
    return Parcel(rows.rows, [])


def _is_done(attempt: Attempt, index: int) -> bool:
    return app.store.records.receipts(attempt.id, [index]) != [None]


def _add_receipt(attempt: Attempt, order: Order, index: int, receipt: Receipt) -> None:
    assert app.host
    store = app.store
    if not store.records.add_receipt(
        attempt.id, order, index, receipt, attempt.lease, app.host.settings
    ):
        store.payloads.free([receipt.outputs.name])
        raise Stale


@app.task(base=BatchTask, name=names.GATHER, shared=False, typing=False)
def gather(attempt: Attempt, calls_spare: bool = False) -> Parcel:
    """Runs under the job's id. The outputs stay where they are, and the caller joins them."""
    store, record = app.store, attempt.record()
    order = record.order
    if calls_spare:
        store.records.queue_spare(attempt.id, order.label)  # It knows the steps that follow.
        raise Stale
    # If a worker died while routing this job, its `infer` message returns and another routes it.
    is_planned_again = order.replaces and not (record.is_sent or record.has_ended)
    if is_planned_again or not store.records.claim_gather(attempt.id, order.label, attempt.tag):
        raise Stale
    record = attempt.record()
    attempt.resume_if_stored(record)
    try:
        attempt.check(record)
        if not record.is_sent:
            raise LostError("The job's sender died before it had sent every row. Send it again.")
        receipts = _receipts(attempt.id, order)
        outputs = _list_outputs(order, receipts)
        attempt.succeed(_timings(receipts))
    except BatchwellError as error:
        error = attempt.fail(error)
        app.backend.free(attempt.id, order)
        raise error from None
    app.backend.drop_chord(order.label)
    endings.show_failed_rows(gather.request, outputs.rows, outputs.errors)
    return outputs


def _receipts(id: str, order: Order) -> list[Receipt]:
    receipts = [
        receipt for receipt in app.store.records.receipts(id, range(order.chunks)) if receipt
    ]
    if len(receipts) < order.chunks:
        raise LostError(f"{order.chunks - len(receipts)} of the job's chunks are gone from Redis.")
    return receipts


def _list_outputs(order: Order, receipts: list[Receipt]) -> Parcel:
    errors = failures.packed(error for receipt in receipts for error in receipt.errors)
    truncated = [row for receipt in receipts for row in receipt.truncated]
    outputs = order.outputs([receipt.outputs for receipt in receipts], errors, truncated)
    app.store.payloads.keep(names_in(outputs), app.backend.expires)
    return outputs


def _timings(receipts: list[Receipt]) -> Timings | None:
    if not (parts := [receipt.timings for receipt in receipts if receipt.timings]):
        return None
    arrived = parts[0].arrived
    return Timings.of_parts(parts, arrived, app.store.now() - arrived)
