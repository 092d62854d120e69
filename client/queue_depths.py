"""What waits in Redis's queues, for `status`, `doctor` and the gateway."""

from collections.abc import Iterable
from typing import NamedTuple

from batchwell.celery_ext.app import App
from batchwell.data.work import Lane
from batchwell.store import names
from batchwell.store.registry import WorkerReport

# Work may be pinned to a queue with no worker. These are checked to avoid scanning all of Redis.
_LIKELY_QUEUES = ["cpu", *(f"gpu{number}" for number in range(16))]
# Jobs only add the queues that no report or likely name leads to, so a sample of them will do.
_MOST_ORDERS = 50


class QueueDepth(NamedTuple):
    name: str
    lane: Lane
    depth: int
    longest_wait_s: float


def survey(app: App, workers: list[WorkerReport], models: Iterable[str] = ()) -> list[QueueDepth]:
    """The usual queues of these workers and models, and any other in which messages wait."""
    orders = app.store.job_index.unfinished(_MOST_ORDERS).values()
    served = sorted({worker.queue for worker in workers})
    devices = list(dict.fromkeys(served + _LIKELY_QUEUES + [o.queue for o in orders if o.queue]))
    models = sorted({*models, *(model for worker in workers for model in worker.chunk_rows)})
    usual = {
        *served,
        names.INBOX,
        *map(names.request_queue, models),
        *map(names.bulk_queue, models),
    }
    # Work outlives its workers, which alone tell what models there are.
    awaited = {order.model for order in orders if order.model} | app.store.registry.former_models()
    models = sorted({*models, *awaited})
    requests = [names.INBOX, *map(names.request_queue, models)]
    apart = [names.request_queue(model, device) for model in models for device in devices]
    bulk = [names.bulk_queue(model, pinned) for model in models for pinned in (None, *devices)]
    backlogged = [*bulk, *map(names.piece_queue, models)]
    queues = app.store.queues
    return [
        QueueDepth(
            name,
            Lane.BULK if name in bulk or name == names.FILES else Lane.INTERACTIVE,
            depth,
            queues.longest_wait_s(name, name in backlogged) if depth else 0.0,
        )
        for name, depth in queues.depths(
            [*devices, *requests, *apart, names.FILES, names.USER_TASKS], backlogged
        ).items()
        if depth or name in usual
    ]


def read_by(workers: list[WorkerReport]) -> set[str]:
    """The queues that these workers take work from, and the one that is left to users' own."""
    read = {names.USER_TASKS}
    for worker in workers:
        read.update([names.FILES] if worker.runs_files else [])
        read.update(names.worker_queues(worker.queue, worker.models))
    return read
