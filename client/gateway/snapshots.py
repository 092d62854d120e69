"""The cluster at one moment, for the metrics and the status page. Both go on without Redis."""

import asyncio
from typing import NamedTuple

from batchwell import BatchwellError
from batchwell.celery_ext.app import App
from batchwell.store.registry import WorkerReport
from client import queue_depths
from client.gateway.catalog import Catalog


class Snapshot(NamedTuple):
    workers: list[WorkerReport]
    queues: list[queue_depths.QueueDepth]
    redis_error: str | None


async def take(app: App, catalog: Catalog) -> Snapshot:
    await catalog.refresh()
    if catalog.redis_error:
        return Snapshot([], [], catalog.redis_error)
    # A model's queues matter most to an autoscaler once its last worker has gone.
    workers, models = catalog.cluster.workers, list(catalog.last_seen)
    try:
        queues = await asyncio.to_thread(queue_depths.survey, app, workers, models)
    except BatchwellError as error:
        return Snapshot(workers, [], str(error))
    return Snapshot(workers, queues, None)
