"""The chord of a job: chunks that leave their outputs in Redis, and a gather that lists them."""

from typing import Any

from celery.exceptions import Ignore

from batchwell import wire
from batchwell.broker import names, waiting
from batchwell.errors import BatchwellError, LostError
from batchwell.runtime.scheduler import Lane
from batchwell.store.payloads import names_in
from batchwell.store.records import Receipt, Record
from batchwell.wire import Parcel
from tasks.base import OwnTask, app
from worker_config.work import Work


@app.task(base=OwnTask, name=names.CHUNK, ignore_result=True, shared=False)
def chunk(job: str, index: int, first_row: int, rows: Parcel, params: dict[str, Any]) -> Parcel:
    link = app.link
    record = link.records.get(job)
    is_wanted = record is not None and record.error is None
    try:
        if record and is_wanted and link.records.receipts(job, range(index, index + 1)) == [None]:
            work = Work(
                Lane.BULK, rows.rows, first_row, wire.dumps(params), link.payloads.read(rows)
            )
            _run(job, index, record, work)
    except BatchwellError as error:
        link.records.add_error(job, error, unless_done=index)
        raise
    link.payloads.free(names_in(rows))
    return Parcel(rows.rows if is_wanted else 0, [])


def _run(job: str, index: int, record: Record, work: Work) -> None:
    link, host, model = app.link, app.host, record.order.model
    assert host and model
    if error := waiting.verdict(record, link.router.now()):
        raise error
    ttl = host.settings.retention_s
    outputs = link.payloads.put(host.run(model, work), ttl)
    if not link.records.add_receipt(job, index, Receipt(work.rows, outputs), ttl):
        link.payloads.free([outputs.name])


@app.task(bind=True, base=OwnTask, name=names.GATHER, shared=False)
def gather(task: OwnTask) -> Parcel:
    """Runs under the job's id. The outputs stay where they are, and the caller joins them."""
    link, job = app.link, task.request.id
    record = link.records.get(job)
    if record is None:
        raise Ignore  # The caller has forgotten it.
    chunks = record.order.chunks
    receipts = [receipt for receipt in link.records.receipts(job, range(chunks)) if receipt]
    if record.error or len(receipts) < chunks:
        app.backend.free_chunks(job, chunks)
        raise record.error or LostError(
            f"{chunks - len(receipts)} of the job's {chunks} chunks were revoked or lost."
        )
    outputs = Parcel(record.order.rows, [receipt.outputs for receipt in receipts])
    link.payloads.keep(names_in(outputs), app.backend.expires)
    return outputs
