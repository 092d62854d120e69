"""`batchwell jobs` and `batchwell cancel`."""

from contextlib import suppress
from typing import Annotated

import typer

from batchwell import Client, JobReport
from batchwell.config import address
from batchwell.errors import BatchwellError, RedisUnavailableError
from batchwell.files import figures
from batchwell.launch import private
from client import progress, terminal


def jobs(
    id: Annotated[str | None, typer.Argument(help="Show only this one.")] = None,
    as_json: terminal.Json = False,
) -> None:
    """Show the jobs that are running, and the file jobs that have ended lately."""
    reports = [report for report in _all_jobs() if id in (None, report.id)]
    if id and not reports:
        raise BatchwellError(f"No job has the id {id!r}, or it has expired.")
    console = terminal.console()
    if as_json:
        terminal.print_json(reports)
        return
    table = terminal.table(
        "Job", "State", "Model", "Output", numbers=("Rows", "Failed", "Rows/s", "Left")
    )
    for report in reports:
        words = (report.id, report.state, report.model or "", report.output or "")
        rate = figures.rate(report.rows_per_s) if report.output else ""
        numbers = (progress.rows(report), f"{report.failed:,}", rate, progress.time_left(report))
        table.add_row(*map(terminal.printable, words), *numbers)
    console.print(table if reports else "No job is running.")
    for report in reports:
        notes = report.notes if id else ()
        for text in filter(None, [figures.tokens(report), report.waiting, *notes, report.error]):
            console.print(terminal.printable(f"{report.id}: {text}"), soft_wrap=True)


def cancel(id: Annotated[str, typer.Argument(help="From `jobs`, the API or Flower.")]) -> None:
    """Stop a request or job, and free its rows. A file job keeps what it has committed."""
    url = next((url for url, report in _in_private_clusters() if report.id == id), None)
    with Client(url) as client:
        if not client.cancel(id):
            states = [report.state for report in client.jobs() if report.id == id]
            state = states[0] if states else client.job(id).progress().state
            raise BatchwellError(f"{id} has ended already: it is {state}.")
    terminal.console().print(f"Cancelled {id}.")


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
