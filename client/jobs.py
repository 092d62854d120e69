"""`batchwell jobs` and `batchwell cancel`."""

from contextlib import suppress
from typing import Annotated

import typer

from batchwell import Client, JobReport
from batchwell.celery_ext.app import App
from batchwell.config import address
from batchwell.errors import BatchwellError, RedisUnavailableError, UnknownIdError
from batchwell.files import figures
from batchwell.launch import private
from batchwell.results import job_list
from client import progress, terminal


def jobs(
    id: Annotated[str | None, typer.Argument(help="Show only this one, with its messages.")] = None,
    as_json: terminal.Json = False,
) -> None:
    """Show the jobs that are running, and the file jobs that have ended lately."""
    reports = [_one_job(id)] if id else _all_jobs()
    console = terminal.console()
    if as_json:
        terminal.print_json(reports)
        return
    if not id:  # The table has everybody's jobs.
        reports = [report.for_anyone() for report in reports]
    table = terminal.table(
        "Job", "State", "Model", "Output", numbers=("Rows", "Failed", "Rows/s", "Left")
    )
    for report in reports:
        words = (report.id, figures.state(report), report.model or "", report.output or "")
        rate = figures.rate(report.rows_per_s)
        numbers = (progress.rows(report), f"{report.failed:,}", rate, progress.time_left(report))
        table.add_row(*map(terminal.printable, words), *numbers)
    console.print(table if reports else "No job is running.")
    for report in reports:
        for text in _remarks(report):
            console.print(terminal.printable(f"{report.id}: {text}"), soft_wrap=True)
    if not id and any(report.state == "failed" for report in reports):
        console.print("`batchwell jobs ID` has the whole message.")


def _remarks(report: JobReport) -> list[str]:
    waiting = report.waiting or ("Waiting for a worker." if report.state == "waiting" else "")
    reused = f"{report.reused:,} rows were reused." if report.reused else ""
    causes = [f"{each}." for each in report.cause_counts if str(each) not in (report.error or "")]
    found = [figures.tokens(report), reused, waiting, *report.notes, report.error, *causes]
    return list(filter(None, found))


def cancel(id: Annotated[str, typer.Argument(help="From `jobs`, the API or Flower.")]) -> None:
    """Stop a request or job, and free its rows. A file job keeps what it has committed."""
    with Client(_private_url(id)) as client:
        if not client.cancel(id):
            try:
                state: str = _one_job(id).state
            except UnknownIdError:  # A result outlives its record.
                state = client.job(id).progress().state
            raise BatchwellError(f"{id} has ended already: it is {state}.")
    terminal.console().print(f"Cancelled {id}.")


def _one_job(id: str) -> JobReport:
    try:
        with App.for_caller(_private_url(id)) as app:
            return job_list.find(app.store, id)
    except RedisUnavailableError:
        if address.configured_redis_url():
            raise
        raise UnknownIdError(f"No job has the id {id!r}, or it has expired.") from None


def _private_url(id: str) -> str | None:
    return next((url for url, report in _in_private_clusters() if report.id == id), None)


def _all_jobs() -> list[JobReport]:
    found = [report for _, report in _in_private_clusters()]
    try:
        with Client() as client:
            found += client.jobs()
    except RedisUnavailableError:
        if address.configured_redis_url():
            raise
    return list({report.id: report for report in found}.values())


def _in_private_clusters() -> list[tuple[str, JobReport]]:
    found = []
    for url in private.running():
        with suppress(RedisUnavailableError), Client(url) as client:
            found += [(url, report) for report in client.jobs()]
    return found
