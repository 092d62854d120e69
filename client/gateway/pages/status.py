"""The status page's data. It is about everybody's work, so it holds no message about a row."""

import time
from typing import Any

import msgspec

from batchwell import JobReport, __version__
from batchwell.batch_api.overview import Overview
from batchwell.batch_api.records import BatchRecord
from batchwell.files import figures
from batchwell.store.cluster import Cluster
from batchwell.store.registry import WorkerReport
from batchwell.store.reports import own_words
from client import queue_depths
from client.gateway import history, replies
from client.gateway.board import SAMPLE_EVERY_S, Known
from client.gateway.history import History
from client.gateway.replies import Reply
from client.gateway.routes import Call, Routes

routes = Routes("Pages")

_MOST_JOBS, _MOST_ENDED_JOBS, _MOST_BATCHES = 50, 10, 20
_NOTHING = Known(0.0, [], [], [], [], 0.0)


@routes.add("GET", "/pages/status.json", is_polled=True)
async def status(call: Call) -> Reply:
    gateway, board, service = call.gateway, call.gateway.board, call.gateway.batch_service
    await board.refresh()
    known, now = board.known or _NOTHING, time.monotonic()
    jobs = _found(known.jobs, words := call.request.query_params.get("find", ""))
    running = sum(not job.has_ended for job in jobs)
    shown = _MOST_JOBS if words else min(running + _MOST_ENDED_JOBS, _MOST_JOBS)
    return replies.of(
        {
            "version": __version__,
            "flower_url": gateway.options.flower_url,
            "trouble": board.trouble,
            "age_s": board.known and now - known.jobs_at,
            "in_flight": len(gateway.in_flight),
            "workers": [*map(_worker, known.workers), *map(_lost_worker, known.lost)],
            "models": _models(known, board.history),
            "queues": _queues(known),
            "jobs": list(map(_job, jobs[:shown])),
            "more_jobs": max(len(jobs) - shown, 0),
            "charts": board.history.lines(now),
            "span_s": history.SPAN_S,
            "sample_every_s": SAMPLE_EVERY_S,
            "store": service and _store(await service.overview(), known.jobs),
        }
    )


def _found(jobs: list[JobReport], words: str) -> list[JobReport]:
    """Those that have every word. Running ones come first, and then the last to have ended."""

    def matches(job: JobReport) -> bool:
        facts = job.id, job.model, job.input, job.output, figures.state(job)
        text = " ".join(filter(None, facts))
        return all(word in text.casefold() for word in words.casefold().split())

    return sorted(
        filter(matches, jobs), key=lambda job: (job.has_ended, -(job.ended or job.started or 0))
    )


def _job(job: JobReport) -> dict[str, Any]:
    return msgspec.structs.asdict(job) | {
        "state": figures.state(job),
        "has_ended": job.has_ended,
        "tokens": figures.tokens(job),
    }


def _worker(worker: WorkerReport) -> dict[str, Any]:
    keys = ("name", "queue", "state", "seen", "device", "device_name", "memory", "reload_errors")
    return {key: getattr(worker, key) for key in keys} | {"busy": history.busy_share(worker)}


def _lost_worker(worker: WorkerReport) -> dict[str, Any]:
    return _worker(worker) | {"state": "lost", "busy": None, "memory": None, "reload_errors": {}}


def _models(known: Known, past: History) -> list[dict[str, Any]]:
    cluster, everyone = Cluster(known.workers), known.workers + known.lost
    names = {name for worker in everyone for name in worker.chunk_rows}
    names |= {job.model for job in known.jobs if job.model and job.state == "waiting"}
    found = []
    for name in sorted(names):
        live = [worker.models[name] for worker in known.workers if name in worker.models]
        every = [worker.models[name] for worker in everyone if name in worker.models]
        waiting = next(filter(None, (each.waiting for each in live)), None)
        found.append(
            {
                "name": name,
                "state": "waiting" if waiting else _state(cluster, name),
                "waiting": waiting and own_words(waiting),
                "kind": next((each.kind or "predictor" for each in every), None),
                "precisions": sorted({each.precision for each in every if each.precision}),
                "ready": len(cluster.serving(name)),
                "workers": len(every),
                "rows_per_s": sum(each.rows_per_s for each in live),
                "totals": dict(past.totals.get(name, {})),
            }
        )
    return found


def _state(cluster: Cluster, model: str) -> str:
    if cluster.can_run(model):
        return "ready"
    staying = [worker for workers in cluster.queues.values() for worker in workers]
    is_held = all(any(each in w.models for w in staying) for each in (model, *cluster.steps(model)))
    return "loading" if is_held else "unserved"


def _queues(known: Known) -> list[dict[str, Any]]:
    read = queue_depths.read_by([worker for worker in known.workers if worker.state == "ready"])
    return [q._asdict() | {"is_read": q.name in read} for q in known.queues if q.depth]


def _store(now: Overview | None, jobs: list[JobReport]) -> dict[str, Any]:
    if now is None:
        return {"batches": None}
    held_up = {job.id for job in jobs if job.state == "waiting" or job.waiting}
    return {
        "batches": [_batch(batch, batch.id in held_up) for batch in now.batches[:_MOST_BATCHES]],
        "more_batches": max(len(now.batches) - _MOST_BATCHES, 0),
        "used_bytes": now.used_bytes,
        "max_bytes": now.max_bytes,
    }


def _batch(batch: BatchRecord, is_held_up: bool) -> dict[str, Any]:
    keys = ("id", "endpoint", "model", "total", "completed", "failed")
    return {key: getattr(batch, key) for key in keys} | {
        "status": _status(batch, is_held_up),
        "error": batch.errors[0].summary if batch.errors else None,
    }


def _status(batch: BatchRecord, is_held_up: bool) -> str:
    if batch.status == "completed" and batch.failed and not batch.completed:
        return figures.ALL_FAILED
    return "waiting" if is_held_up and batch.status == "in_progress" else batch.status
