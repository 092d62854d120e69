"""What the status page shows of Redis. It keeps the last that it read, for when Redis is away."""

import asyncio
import time
from typing import NamedTuple, NoReturn

from batchwell import BatchwellError, JobReport
from batchwell.celery_ext.app import App
from batchwell.results import job_list
from batchwell.store.registry import WorkerReport
from client.gateway import snapshots
from client.gateway.catalog import Catalog
from client.gateway.history import History
from client.queue_depths import QueueDepth

SAMPLE_EVERY_S = 2
# While no page is open, the jobs are read only in case Redis goes. There may be thousands.
_JOBS_EVERY_S, _MOST_JOBS_PER_S = 10, 50
_PATIENCE_S = 4


class Known(NamedTuple):
    at: float
    """By `time.monotonic`."""
    workers: list[WorkerReport]
    lost: list[WorkerReport]
    queues: list[QueueDepth]
    jobs: list[JobReport]
    jobs_at: float
    """When the jobs were read, which may be earlier than the rest."""


class Board:
    def __init__(self, app: App, catalog: Catalog) -> None:
        self._app, self._catalog = app, catalog
        self.known: Known | None = None
        self.trouble: str | None = None
        """Why `known` is old."""
        self.history = History()
        self._wants_jobs = True
        self._reading: asyncio.Task[None] | None = None

    async def refresh(self) -> None:
        self._wants_jobs = True
        await self._await_reading()

    async def keep_history(self) -> NoReturn:
        while True:
            await self._await_reading()
            if (known := self.known) and not self.trouble:
                self.history.sample(known.at, known.workers, known.queues)
            await asyncio.sleep(SAMPLE_EVERY_S)

    async def _await_reading(self) -> None:
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._read())
        reading = self._reading
        if not (await asyncio.wait([reading], timeout=_PATIENCE_S))[0]:
            self.trouble = f"Redis has been silent for {_PATIENCE_S} s."
        elif error := reading.exception():  # Old figures must never pass for new ones.
            is_ours = isinstance(error, BatchwellError)
            self.trouble = (
                str(error) if is_ours else f"Reading Redis raised {type(error).__name__}."
            )

    async def _read(self) -> None:
        workers, queues, trouble = await snapshots.take(self._app, self._catalog)
        if trouble:
            self.trouble = trouble
            return
        store, now = self._app.store, time.monotonic()
        jobs, jobs_at = (self.known.jobs, self.known.jobs_at) if self.known else ([], now)
        lost = await asyncio.to_thread(store.registry.lost)
        if self._wants_jobs or now - jobs_at >= max(_JOBS_EVERY_S, len(jobs) / _MOST_JOBS_PER_S):
            jobs = await asyncio.to_thread(job_list.for_anyone, store, with_ended_batches=True)
            jobs_at, self._wants_jobs = now, False
        # A report may have lapsed between the two reads.
        live = [worker for worker in workers if all(worker.name != each.name for each in lost)]
        self.known, self.trouble = Known(now, live, lost, queues, jobs, jobs_at), None
        self.history.count(now, live + lost)
