"""Decides how a batch travels: on which queue, and whether in chunks. It does no I/O."""

import random

from msgspec.structs import replace

from batchwell.config.split import CPU, MOST_QUERY_ROWS, Split
from batchwell.data.batches import Batch
from batchwell.data.work import WorkKind
from batchwell.store import names
from batchwell.store.cluster import Cluster
from batchwell.store.records import Order
from batchwell.submit import chunking


def route(
    cluster: Cluster, order: Order, batch: Batch, split: Split | None, is_job: bool = False
) -> tuple[Order, int]:
    """The order with its model, kind and queue settled, and the rows in a chunk, or 0 for none."""
    if not cluster.workers:  # The first worker that comes up will route it.
        return replace(order, planned=False, sent_to=order.queue or names.INBOX), 0
    model = cluster.resolve(order.model, order.queue)
    order, may_be_cut = replace(order, model=model), order.kind is WorkKind.REQUEST
    split = split or (None if order.queue else cluster.split(model))
    if may_be_cut and order.rows > (0 if is_job else most_request_rows(cluster, model, split)):
        # A partial result's limits on bad rows are for each chunk, so its chunks keep one size.
        rows = (
            cluster.chunk_rows[model]
            if order.partial
            else chunking.for_batch(cluster, model, batch)
        )
        return replace(order, kind=WorkKind.JOB, sent_to=names.bulk_queue(model, order.queue)), rows
    queue = order.queue or _soonest_queue(cluster, model, order.rows, split)
    piece_rows = split.piece_rows if split and may_be_cut and queue == CPU else None
    if piece_rows and order.rows > piece_rows and cluster.takes_pieces(model):
        return replace(order, kind=WorkKind.QUERY, sent_to=names.piece_queue(model)), piece_rows
    is_simulated = any(worker.simulated for worker in cluster.queues.get(queue, ()))
    kind = WorkKind.SIMULATED if is_simulated else order.kind
    return replace(order, kind=kind, sent_to=cluster.request_queue(model, queue)), 0


def most_request_rows(cluster: Cluster, model: str, split: Split | None) -> int:
    """A larger batch is a job, which is neither routed by size nor run by simulated workers."""
    is_by_size = split or any(worker.simulated for worker in cluster.workers)
    if is_by_size and not cluster.sets_chunk_rows(model):
        return MOST_QUERY_ROWS
    return cluster.chunk_rows[model]


def _soonest_queue(cluster: Cluster, model: str, rows: int, split: Split | None) -> str:
    """The queue that would finish these rows first, counting what this process has just sent.

    With `split`, it is on the side (CPU or GPU) that suits the rows, if that side has a worker.
    """
    if cluster.steps(model):
        return names.request_queue(model)
    finish_s, cost_s = {}, {}
    for queue, workers in cluster.queues.items():
        ready = [worker for worker in workers if worker.state == "ready"]
        # Workers that share a queue draw from it at random, so each must have the model.
        if not ready or not all(worker.serves(model) for worker in ready):
            continue
        # A worker that has not run the model yet counts as the fastest, so that it gets tried.
        paces = (w.models[model].seconds_per_row or cluster.pace(model) for w in ready)
        cost_s[queue] = max(rows, 1) / sum(1 / pace for pace in paces)
        held_s = min(worker.wait_s for worker in ready) + cluster.sent_s.get(queue, 0.0)
        waiting = cluster.depths.get(cluster.request_queue(model, queue), 0)
        finish_s[queue] = held_s + (waiting + 1) * cost_s[queue]
    if not finish_s:
        return names.request_queue(model)
    suited = [queue for queue in finish_s if split and split.prefers(queue, rows)]
    best = min(suited or finish_s, key=lambda queue: (finish_s[queue], random.random()))
    cluster.sent_s[best] = cluster.sent_s.get(best, 0.0) + cost_s[best]
    return best
