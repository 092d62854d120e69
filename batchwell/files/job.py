"""A job whose ends are files, from whatever was committed before to the finished output."""

from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from typing import Any, NamedTuple

from msgspec.structs import replace

from batchwell.celery_ext.app import App
from batchwell.config.roots import Roots
from batchwell.files.driver import Driver, OnCommit
from batchwell.files.file_sink import FileSink
from batchwell.files.inflight import revisions
from batchwell.files.inflight.workload import TableWorkload, Workload
from batchwell.files.input.source import Source
from batchwell.files.output.destination import Destination
from batchwell.files.plan import OPENAI_BATCH, Plan, first_report
from batchwell.files.reporter import OnProgress, Reporter
from batchwell.files.requests.request_file import RequestFile
from batchwell.files.requests.results import ResultsFile
from batchwell.files.requests.workload import RequestWorkload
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
    with Reporter(app.store, first_report(plan, id), on_progress) as reporter, ExitStack() as early:

        def transcribes() -> bool:
            nonlocal workers
            early.enter_context(workers or nullcontext())
            workers = None
            model, _ = revisions.await_model(app.store, plan.model, reporter.check)
            return model.kind == "transcribe"

        to = _destination(plan, access)
        to_read = plan if to.keeps_input else replace(plan, keep=[])
        roots = access.read if access else None
        source = Source(to_read, to.place, roots, reporter.note, reporter.check, transcribes)
        with FileSink(app, plan, reporter, source, to) as sink:
            if sink.open():
                with closing(_workload(source, sink, to_read, pydantic_model)) as workload:
                    driver = Driver(app, plan, reporter, sink, on_commit)
                    driver.run(workload, workers or nullcontext())
                sink.finish()
            sink.publish()
    return reporter.report


def _workload(source: Source, sink: FileSink, plan: Plan, pydantic_model: Any) -> Workload:
    if plan.format != OPENAI_BATCH:
        return sink.tracked(TableWorkload(source, plan, pydantic_model))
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
