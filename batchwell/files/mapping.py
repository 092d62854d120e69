"""`Client.map`: a job whose ends are a table in memory."""

import os
import warnings
from collections.abc import Iterable, Mapping
from contextlib import closing, nullcontext, suppress
from itertools import islice
from typing import Any

from msgspec.structs import replace

from batchwell.celery_ext.app import App
from batchwell.errors import InputError, RedisUnavailableError, suggest
from batchwell.files import causes
from batchwell.files.driver import Driver
from batchwell.files.frames import libraries, progress
from batchwell.files.frames.frame import Frame
from batchwell.files.frames.sink import FrameSink
from batchwell.files.frames.source import FrameSource
from batchwell.files.inflight.workload import TableWorkload
from batchwell.files.plan import Plan, first_report, make
from batchwell.files.prompts import options as prompt_options
from batchwell.files.reporter import OnProgress, Reporter
from batchwell.results import job_list
from batchwell.submit import admission

_OPTIONS = {"column", "keep", "output_column", "limit", "max_errors", "window"}
_OPTIONS |= {"paths", "by_reference", "encoding", "dtype", "infer_types", *prompt_options.NAMES}
_OPTIONS |= {"split", "overlap", "pool", "truncated_column"}
_LISTED_ROWS = 10


def run(
    app: App,
    table: Any,
    model: str | None,
    params: Mapping[str, Any] | None,
    options: dict[str, Any],
    on_progress: OnProgress | None,
    error_column: str | None,
) -> Any:
    frame = libraries.frame_of(table)
    pydantic_model = prompt_options.pydantic_model(params, options)
    plan = replace(_plan(frame, model, options), params=admission.checked_params(params))
    if error_column == "" or not isinstance(error_column, str | None):
        raise InputError(f"error_column is the name of a new column, not {error_column!r}.")
    report = replace(first_report(plan), input=f"a {type(table).__name__}", output=None)
    report.total = frame.rows if plan.limit is None else min(frame.rows, plan.limit)
    if on_progress is None and progress.is_watched():
        on_progress = progress.Bar().show
    try:
        with Reporter(app.store, report, on_progress) as reporter:
            source = FrameSource(frame, plan, reporter.note, reporter.check)
            sink = FrameSink(frame, plan, error_column, source.sent)
            to_read = replace(plan, column=source.column, keep=[])
            driver = Driver(app, plan, reporter, sink)
            with closing(TableWorkload(source, to_read, pydantic_model)) as workload:
                driver.run(workload, nullcontext())
    finally:
        with suppress(RedisUnavailableError):  # It all expires in time.
            job_list.free_sections(app.backend, report.id, app.store.reports.sections(report.id))
            app.store.reports.remove(report.id)
    if driver.remark and on_progress is None and not plan.truncated_column:
        warnings.warn(driver.remark, RuntimeWarning, stacklevel=3)
    if report.failed and not error_column:
        warnings.warn(_about_failures(sink, driver.causes), RuntimeWarning, stacklevel=3)
    return sink.result()


def _plan(frame: Frame, model: str | None, options: dict[str, Any]) -> Plan:
    options = {name: value for name, value in options.items() if value is not None}
    for name in sorted(options.keys() - _OPTIONS):
        if name == "update":
            raise InputError(
                "map has no earlier output to update. Save the table, and use "
                "client.run(input, output, update=True)."
            )
        if name in (*Plan.__struct_fields__, "detach"):
            raise InputError(f"The option {name!r} is for files, and map has none. Use client.run.")
        choices = [*_OPTIONS, "on_progress", "error_column"]
        raise InputError(f"Unknown option {name!r}. {suggest(name, choices)}")
    if options.get("encoding") and not (options.get("paths") or options.get("by_reference")):
        raise InputError("The option 'encoding' is for the files that are read with paths=True.")
    named = {name: _named(frame, options[name]) for name in options.keys() & {"column", "keep"}}
    if isinstance(dtype := options.get("dtype"), Mapping):
        named["dtype"] = {frame.name_of(label): kind for label, kind in dtype.items()}
    return make(os.devnull, os.devnull, model=model, **options | named)


def _named(frame: Frame, labels: Any) -> Any:
    """A label, or a list or dict of them, with names in place of those that are not text."""
    if isinstance(labels, Mapping):
        return {input: frame.name_of(label) for input, label in labels.items()}
    if isinstance(name := frame.name_of(labels), str) or not isinstance(labels, Iterable):
        return name
    return list(map(frame.name_of, labels))


def _about_failures(sink: FrameSink, why: causes.Causes) -> str:
    failed = sink.counts.failed
    rows = ", ".join(str(each.row) for each in islice(causes.failures(sink.tables()), _LISTED_ROWS))
    rest = f" and {failed - _LISTED_ROWS:,} more" if failed > _LISTED_ROWS else ""
    return (
        f"{failed:,} of {sink.counts.rows:,} rows failed, and have no output. Counted from 0: "
        f'{rows}{rest}. For the cause of each, give error_column="error". {why}\n'
        f"{why.commonest().traceback or ''}"
    ).rstrip()
