"""The jobs on one Redis, of files and of batches: finding them, and stopping them."""

from msgspec.structs import replace

from batchwell.data import cause_counts
from batchwell.data.work import WorkKind
from batchwell.errors import CancelledError, UnknownIdError
from batchwell.results.handle import Handle, overdue
from batchwell.results.outcomes import Backend
from batchwell.store.job_figures import Figures
from batchwell.store.records import Record
from batchwell.store.reports import JobReport
from batchwell.store.store import Store


def collect(store: Store, with_ended_batches: bool = False) -> list[JobReport]:
    """File jobs for as long as results are kept, and then batches that have not ended."""
    files = [_with_wait(store, report) for report in store.reports.all()]
    batches = [
        _of_batch(store, id, *found)
        for id, found in store.job_index.listed(with_ended_batches).items()
        if found.record.order.kind is WorkKind.JOB
    ]
    return files + batches


def for_anyone(store: Store, with_ended_batches: bool = False) -> list[JobReport]:
    """For a list that shows everybody's jobs, and so must hold nothing that may quote a row."""
    return [report.for_anyone() for report in collect(store, with_ended_batches)]


def find(store: Store, id: str) -> JobReport:
    """One job, even a batch that has ended."""
    if report := store.reports.get(id):
        return _with_wait(store, report)
    if found := store.job_index.get(id):
        return _of_batch(store, id, *found)
    raise UnknownIdError(f"No job has the id {id!r}, or it has expired.")


def _of_batch(store: Store, id: str, record: Record, figures: Figures) -> JobReport:
    order, now = record.order, store.now()
    error = record.error or overdue(record, now)
    done = order.rows if record.has_ended and not error else record.done
    causes = cause_counts.merged(figures.causes + (cause_counts.of_error(error) if error else []))
    report = JobReport(
        id=id,
        state="done" if record.has_ended else "running",
        model=order.model,
        done=done,
        total=order.rows,
        failed=sum(cause.rows for cause in causes),
        cause_counts=causes,
        rows_per_s=figures.rows_per_s(done, now),
        seconds=max((figures.closed or now) - figures.opened, 0) if figures.opened else 0.0,
        started=figures.opened,
        ended=figures.closed,
    )
    if error:
        report.state = "cancelled" if isinstance(error, CancelledError) else "failed"
        report.error, report.error_summary = str(error), cause_counts.summary(error)
    return _with_wait(store, report, order.queue)


def _with_wait(store: Store, report: JobReport, queue: str | None = None) -> JobReport:
    cluster = store.cluster()
    if report.detached and report.state in ("queued", "interrupted"):
        is_held_up = not any(each.runs_files and each.state == "ready" for each in cluster.workers)
    else:
        is_held_up = report.state == "running" and not cluster.can_run(report.model, queue)
    if is_held_up:
        return replace(report, state="waiting", rows_per_s=0.0, tokens_per_s=0.0, ended=None)
    return report


def cancel(backend: Backend, id: str) -> bool:
    """False if the work had succeeded or failed already."""
    reports = backend.store.reports
    if (report := reports.get(id)) is None:
        Handle(backend, id).progress()  # Raises if the id is unknown.
        return backend.cancel(id)
    if report.state in ("done", "failed"):
        return False
    reports.ask_to_stop(id)
    if report.has_ended:  # Its process has died, and cannot free its sections.
        free_sections(backend, id, reports.sections(id))
    return True


def take_over(backend: Backend, earlier: str, id: str) -> None:
    """Stop an earlier run of the file job `id`, and whatever it left with the workers."""
    if earlier != id:
        backend.store.reports.ask_to_stop(earlier)
    free_sections(backend, earlier, backend.store.reports.sections(earlier))


def free_sections(backend: Backend, id: str, sections: list[str]) -> None:
    for section in sections:
        backend.forget(section)
        backend.store.reports.remove_section(id, section)
