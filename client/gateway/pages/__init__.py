"""The static files of the status and OpenAPI pages, and the status page's data."""

import asyncio
from contextlib import suppress
from importlib import resources
from typing import Any

from batchwell import BatchwellError, JobReport, __version__
from batchwell.batch_api.overview import Overview
from batchwell.batch_api.records import BatchRecord
from batchwell.files import figures
from batchwell.store.registry import WorkerReport
from client.gateway import replies, snapshots
from client.gateway.catalog import SAMPLE_EVERY_S
from client.gateway.replies import Reply
from client.gateway.routes import Call, Routes

routes = Routes("Pages")

_MOST_JOBS, _MOST_BATCHES = 50, 20
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_JOB_KEYS = ("id", "state", "model", "output", "done", "total", "failed", "rows_per_s", "error")


def _serve_file(path: str, name: str) -> None:
    content_type = f"{_TYPES[name.rpartition('.')[2]]}; charset=utf-8"
    reply = Reply((resources.files(__name__) / name).read_bytes(), content_type)

    @routes.add("GET", path, is_polled=True)
    async def file(call: Call) -> Reply:
        return reply


_serve_file("/", "status.html")
_serve_file("/docs", "docs.html")
for _name in ("page.css", "page.js", "status.js", "docs.js"):
    _serve_file(f"/pages/{_name}", _name)


@routes.add("GET", "/pages/status.json", is_polled=True)
async def status(call: Call) -> Reply:
    gateway, jobs = call.gateway, list[JobReport]()
    now = await snapshots.take(gateway)
    if not now.redis_error:
        with suppress(BatchwellError):  # The page's next poll reports the error.
            jobs = await asyncio.to_thread(gateway.client.jobs)
    service = gateway.batch_service
    jobs.sort(key=lambda job: job.has_ended)
    return replies.of(
        {
            "version": __version__,
            "flower_url": gateway.options.flower_url,
            "trouble": now.redis_error,
            "in_flight": len(gateway.in_flight),
            "workers": list(map(_worker, now.workers)),
            "queues": [queue._asdict() for queue in now.queues],
            "jobs": list(map(_job, jobs[:_MOST_JOBS])),
            "more_jobs": max(len(jobs) - _MOST_JOBS, 0),
            "store": service and _store(await service.overview()),
            "history": list(gateway.catalog.history),
            "sample_every_s": SAMPLE_EVERY_S,
        }
    )


def _job(job: JobReport) -> dict[str, Any]:
    notes = list(filter(None, [figures.tokens(job), job.waiting]))
    return {key: getattr(job, key) for key in _JOB_KEYS} | {"notes": notes}


def _store(now: Overview | None) -> dict[str, Any]:
    if now is None:
        return {"batches": None}
    return {
        "batches": list(map(_batch, now.batches[:_MOST_BATCHES])),
        "more_batches": max(len(now.batches) - _MOST_BATCHES, 0),
        "used_bytes": now.used_bytes,
        "max_bytes": now.max_bytes,
    }


def _batch(batch: BatchRecord) -> dict[str, Any]:
    keys = ("id", "endpoint", "model", "status", "total", "completed", "failed")
    error = batch.errors[0].message if batch.errors else None
    return {key: getattr(batch, key) for key in keys} | {"error": error}


def _worker(worker: WorkerReport) -> dict[str, Any]:
    keys = ("name", "queue", "state", "device", "device_name", "memory", "models", "reload_errors")
    return {key: getattr(worker, key) for key in keys}
