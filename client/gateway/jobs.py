"""Jobs in plain JSON. They live in Redis, so any gateway can answer for any of them."""

import asyncio
import time
from collections.abc import AsyncGenerator
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

import batchwell
from batchwell import BatchwellError, JobReport, UnknownIdError
from batchwell.api.refusals import Refusal
from batchwell.data import batches
from batchwell.results import job_list
from batchwell.results.waiter import ASYNCIO, Deadline
from batchwell.store import reports
from batchwell.submit import dispatch
from client.gateway import plain, replies
from client.gateway.gateway import STOPPING, Gateway
from client.gateway.replies import EVENTS, Reply
from client.gateway.routes import Call, Routes

routes = Routes("Jobs")

_LOOK_EVERY_S = 0.25
# Proxies drop a connection that is silent for long.
_REPEAT_EVERY_S = 10


class Job(msgspec.Struct):
    id: str
    state: Literal["pending", "done", "failed", "cancelled", "interrupted"]
    done: Annotated[int, Meta(description="Rows.")]
    total: int | None
    error: str | None = None


class JobList(msgspec.Struct):
    jobs: list[Job]


@routes.add("POST", "/v1/jobs", takes=plain.JobRequest, gives=Job, status=202, is_work=True)
async def submit_job(call: Call) -> Reply:
    """Send a batch without waiting. Its result is kept for the workers' `retention_s`."""
    asked = await call.json(plain.JobRequest)
    batch, model, params = await plain.work_of(call, asked)
    app = call.gateway.app
    id = await ASYNCIO.call(
        lambda: dispatch.send(app, batch, model, params, asked.partial, is_job=True),
        undo=app.backend.discard,
    )
    accepted = Job(id, "pending", 0, batches.count(batch))
    return replies.of(accepted, 202, {"location": f"/v1/jobs/{id}"})


@routes.add("GET", "/v1/jobs", gives=JobList)
async def list_jobs(call: Call) -> Reply:
    """List the jobs that are running, and recent file jobs.

    They are everybody's, so an `error` here has only its cause's type and the row's number.
    """
    found = await asyncio.to_thread(job_list.for_anyone, call.gateway.app.store)
    return replies.of(JobList(list(map(_of_report, found))))


@routes.add("GET", "/v1/jobs/{id}", gives=Job)
async def get_job(call: Call) -> Reply:
    """See how far a job has got."""
    return replies.of(await _status(call))


@routes.add("GET", "/v1/jobs/{id}/events", content_type=EVENTS, is_work=True)
async def watch_job(call: Call) -> Reply:
    """Watch a job. Each `progress` event has its state, and the last event is `done`.

    Hanging up leaves the job running.
    """

    async def events() -> AsyncGenerator[bytes, None]:
        last, repeat_at = None, 0.0
        while (job := await _status(call)).state == "pending":
            if job != last or time.monotonic() > repeat_at:
                last, repeat_at = job, time.monotonic() + _REPEAT_EVERY_S
                yield replies.event("progress", job)
            if call.gateway.stopping.is_set():
                raise Refusal(503, STOPPING)
            call.context.renew_deadline()
            await asyncio.sleep(_LOOK_EVERY_S)
        yield replies.event("done", job)

    return Reply(events(), EVENTS)


@routes.add("GET", "/v1/jobs/{id}/result", gives=plain.Outputs, is_work=True)
async def fetch_job(call: Call) -> Reply:
    """Wait for a job's outputs. After a timeout it goes on, and you may ask again."""
    job = await _batch_job(call)
    return await plain.with_outputs(await job.aget(), await asyncio.to_thread(job.timings))


@routes.add("POST", "/v1/jobs/{id}/cancel", gives=Job, is_for_page=True)
async def cancel_job(call: Call) -> Reply:
    """Stop a job, and free its rows. It is 409 if the job had succeeded or failed already."""
    await asyncio.to_thread(call.gateway.client.cancel, _id(call))
    # A file job stops when its driver next reports, or once that is known to be dead.
    patience = Deadline(reports.LIVE_S + 2)
    while (job := await _status(call)).state == "pending" and not patience.has_passed:
        await asyncio.sleep(_LOOK_EVERY_S)
    if job.state in ("done", "failed"):
        raise Refusal(409, f"The job has ended already: it is {job.state}.")
    return replies.of(job)


@routes.add("DELETE", "/v1/jobs/{id}", status=204)
async def forget_job(call: Call) -> Reply:
    """Free a job's result now, ahead of its expiry. A running job is stopped."""
    await asyncio.to_thread((await _batch_job(call)).forget)
    return Reply(b"", status=204)


def _id(call: Call) -> str:
    return call.request.path_params["id"]


async def _batch_job(call: Call) -> batchwell.Job:
    try:
        return await asyncio.to_thread(call.gateway.client.job, _id(call))
    except UnknownIdError:
        await _status(call)
        raise Refusal(409, "This is a file job, whose result is the file it writes.") from None


async def _status(call: Call) -> Job:
    return await asyncio.to_thread(_find, call.gateway, _id(call))


def _find(gateway: Gateway, id: str) -> Job:
    try:
        found = gateway.client.job(id)
    except UnknownIdError:
        return _of_report(job_list.find(gateway.app.store, id))
    progress = found.progress()
    job = Job(id, progress.state, progress.done, progress.total)
    if job.state == "failed":
        try:
            found.get(0)
        except BatchwellError as error:
            job.error = str(error)
    return job


def _of_report(report: JobReport) -> Job:
    state = report.state if report.has_ended else "pending"
    return Job(report.id, state, report.done, report.total, report.error)  # type: ignore[arg-type]
