"""How a task ended, as the event that Flower shows: types, counts and places, and never data."""

from typing import Any, NamedTuple

from batchwell.data.failures import Fields, RowError
from batchwell.data.wire import Parcel
from batchwell.errors import BatchwellError, CancelledError, DeadlineError
from batchwell.store.reports import JobReport

# Among the message's properties, the one thing that a task shares with its `Request`.
PROPERTY = "batchwell_ending"


class Ending(NamedTuple):
    event: str
    fields: dict[str, Any]

    def show(self, request: Any) -> None:
        """Have the worker send this in place of Celery's own last event for the running task."""
        request.properties[PROPERTY] = self


def of_error(error: BatchwellError) -> Ending:
    if isinstance(error, CancelledError):
        return revoked(is_expired=isinstance(error, DeadlineError))
    return _failed(_summary(type(error).__name__, Fields.of(error)))


def show_failed_rows(request: Any, rows: int, errors: list[RowError] | None) -> None:
    """With partial results, Celery would call it a success even if no row has an output."""
    if not errors:
        return
    first = min(errors, key=lambda error: error.row)
    cause = _summary(first.kind, first.fields or Fields(row=first.row))
    _of_rows(rows, len(errors), f". The first: {cause}").show(request)


def of_file_job(report: JobReport) -> Ending:
    if report.state == "cancelled":
        return revoked()
    if report.state == "failed":
        return _failed(report.error_summary or "It failed.")
    return _of_rows(report.done - report.empty, report.failed, "")


def revoked(is_expired: bool = False) -> Ending:
    return Ending("task-revoked", {"terminated": False, "signum": None, "expired": is_expired})


def _of_rows(rows: int, failed: int, cause: str) -> Ending:
    text = repr(Parcel(rows, [])) + (f", {failed:,} failed{cause}" if failed else "")
    return _failed(text) if 0 < failed >= rows else Ending("task-succeeded", {"result": text})


def _failed(text: str) -> Ending:
    # As the result too, since Flower searches that, and its table has no room for both.
    return Ending("task-failed", {"exception": text, "result": text})


def _summary(kind: str, fields: Fields) -> str:
    """Such as "ValueError on row 3 (model.py, line 20)"."""
    row = "" if fields.row is None else f" on row {fields.row}"
    params = " in the parameters" if fields.field == "params" else ""
    origin = f" ({fields.origin})" if fields.origin else ""
    return f"{fields.cause_type or kind}{row}{params}{origin}"
