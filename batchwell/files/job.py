"""A job whose ends are files or Postgres, from what was committed before to the whole output."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from importlib.util import find_spec
from typing import Any, NamedTuple

from msgspec.structs import replace

from batchwell.celery_ext.app import App
from batchwell.config.roots import Roots
from batchwell.errors import ConfigError, InputError
from batchwell.files.driver import Driver, OnCommit
from batchwell.files.file_sink import FileSink
from batchwell.files.inflight import revisions
from batchwell.files.inflight.workload import TableWorkload, Workload
from batchwell.files.input.source import ResumableSource, Source
from batchwell.files.output.destination import Destination
from batchwell.files.output.sink import Sink
from batchwell.files.plan import OPENAI_BATCH, Plan, first_report
from batchwell.files.postgres_options import NOT_DETACHED
from batchwell.files.reporter import OnProgress, Reporter
from batchwell.files.requests.request_file import RequestFile
from batchwell.files.requests.results import ResultsFile
from batchwell.files.requests.workload import RequestWorkload
from batchwell.files.updated_file import UpdatedFile
from batchwell.storage import places
from batchwell.storage.places import Place
from batchwell.store.reports import JobReport


class Access(NamedTuple):
    """What a job may touch when a worker runs it for someone else."""

    read: Roots
    write: Roots


def run(
    app: App,
    plan: Plan,
    *,
    id: str | None = None,
    on_progress: OnProgress | None = None,
    on_commit: OnCommit = None,
    workers: AbstractContextManager[object] | None = None,
    access: Access | None = None,
    pydantic_model: Any = None,
) -> JobReport:
    """`workers` is entered once the input and the output have been checked."""
    first = replace(first_report(plan, id), detached=access is not None)
    with Reporter(app.store, first, on_progress) as reporter, ExitStack() as stack:

        def transcribes() -> bool:
            nonlocal workers
            stack.enter_context(workers or nullcontext())
            workers = None
            model, _ = revisions.await_model(app.store, plan.model, reporter.check)
            return model.kind == "transcribe"

        def drive(sink: Sink, workload: Workload) -> None:
            with closing(workload):
                Driver(app, plan, reporter, sink, on_commit).run(workload, workers or nullcontext())

        if plan.has_postgres:
            _require_postgres(access)
        if places.is_postgres(plan.output):
            from batchwell.files.postgres.connection import Connection
            from batchwell.files.postgres.sink import PostgresSink

            keep = None if plan.keep is None else [*plan.key, *plan.keep]
            to_read = replace(plan, output=os.devnull, keep=keep)
            source = _source(to_read, None, None, reporter, transcribes, stack)
            db = stack.enter_context(closing(Connection(plan.output)))
            table = PostgresSink(db, app, plan, reporter, source)
            drive(table, table.workload(pydantic_model))
            table.finish()
            return reporter.report
        to = _destination(plan, access)
        to_read = plan if to.keeps_input else replace(plan, keep=[])
        source = _source(to_read, to.place, access, reporter, transcribes, stack)
        with (UpdatedFile if plan.update else FileSink)(app, plan, reporter, source, to) as sink:
            if sink.open():
                drive(sink, _workload(source, sink, to_read, pydantic_model))
                sink.finish()
            sink.publish()
    return reporter.report


def _require_postgres(access: Access | None) -> None:
    if access:  # Or a caller could have a worker connect anywhere, with the worker's own .pgpass.
        raise InputError(NOT_DETACHED)
    if not find_spec("psycopg"):
        raise ConfigError("Postgres needs the extra 'postgres': pip install 'psycopg[binary]'")


def _source(
    plan: Plan,
    output: Place | None,
    access: Access | None,
    reporter: Reporter,
    transcribes: Callable[[], bool],
    stack: ExitStack,
) -> ResumableSource:
    if not places.is_postgres(plan.input[0]):
        roots = access.read if access else None
        return Source(plan, output, roots, reporter.note, reporter.check, transcribes)
    from batchwell.files.postgres.connection import Connection
    from batchwell.files.postgres.source import PostgresSource

    db = stack.enter_context(closing(Connection(plan.input[0])))
    return PostgresSource(db, plan, reporter.note, reporter.check)


def _workload(source: ResumableSource, sink: FileSink, plan: Plan, pydantic_model: Any) -> Workload:
    if plan.format != OPENAI_BATCH:
        return sink.tracked(TableWorkload(source, plan, pydantic_model))
    assert isinstance(source, Source)
    file = RequestFile(source, plan.limit)
    return RequestWorkload(file, file.survey(), plan.model)


def _destination(plan: Plan, access: Access | None) -> Destination:
    kind = ResultsFile if plan.format == OPENAI_BATCH else Destination
    if access is None:
        return kind(plan)
    access.write.require(plan.output)  # Before any request to an object store.
    to = kind(plan)
    for place in (to.place, to.partial, to.manifest, to.errors, to.digests):
        access.write.require(place.location)
    return to
