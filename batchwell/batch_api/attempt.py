"""One turn at a batch, under its lock: validate it, or run it as a file job, and end it.

An attempt may stop at any point. The next one, on any gateway, goes on from what the store holds.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import cached_property, partial

from msgspec.structs import replace

from batchwell import errors
from batchwell.api.faults import Fault, InvalidBatchError
from batchwell.batch_api import progress
from batchwell.batch_api.progress import BatchReporter
from batchwell.batch_api.records import BatchRecord, Status
from batchwell.batch_api.result_files import ResultFile
from batchwell.batch_api.store import BatchStore
from batchwell.celery_ext.app import App
from batchwell.errors import BatchwellError, ConfigError, InputError, UnknownModelError, WireError
from batchwell.files import plan
from batchwell.files.checkpoint_sink import CheckpointSink
from batchwell.files.driver import Driver
from batchwell.files.inflight import revisions
from batchwell.files.input.source import Source
from batchwell.files.output.checkpoint import Checkpoint
from batchwell.files.requests import results
from batchwell.files.requests.request_file import RequestFile, Survey
from batchwell.files.requests.workload import NotRun, RequestWorkload
from batchwell.files.resuming import ChangedError
from batchwell.results.waiter import Deadline, poll

MAY_PASS = (
    errors.RedisUnavailableError,
    errors.OverloadedError,
    errors.LostError,
    errors.StorageError,
    errors.CancelledError,
    errors.ConfigError,
    errors.ModelLoadError,
    errors.UnknownModelError,
)
"""The batch waits these out, until it expires. Any other error fails it."""

_ENDINGS: dict[str, Status] = {progress.CANCELLED: "cancelled", progress.EXPIRED: "expired"}
# After Redis restarts, workers report again one by one.
_ALL_REPORTS_S = 3.0


class Attempt:
    def __init__(self, app: App, store: BatchStore, batch: BatchRecord) -> None:
        batches, files = store.batches, store.files
        self._app, self._batches, self._files, self._id = app, batches, files, batch.id
        self._reporter = BatchReporter(app.store, batches, batch)
        self._checkpoint = Checkpoint(batches.checkpoint(batch.id))
        self._input = files.content(batch.input_file_id)
        self._plan = plan.make(
            self._input.location, self._checkpoint.staged.location, format=plan.OPENAI_BATCH
        )

    def make(self, may_run: bool) -> bool:
        """False if another driver has the batch. Without `may_run`, no request is sent."""
        with self._checkpoint:
            # A disk's lock outlasts an empty Redis, and Redis's works where the disk has none.
            if not (self._checkpoint.try_lock() and self._reporter.try_lock(self._id)):
                return False
            if (batch := self._batches.get(self._id)) and not batch.has_ended:
                self._reporter.adopt(batch)
                with self._reporter:
                    if not (outcome := self._batches.outcome(self._id) or self._advance(may_run)):
                        return True
                    self._reporter.publish(outcome, self._files)
            self._batches.folder(self._id).remove()
        return True

    @property
    def _batch(self) -> BatchRecord:
        return self._reporter.batch

    @cached_property
    def _source(self) -> Source:
        if self._input.info() is None:
            raise InvalidBatchError([Fault("file_not_found", "The input file has been deleted.")])
        reporter = self._reporter
        return Source(self._plan, note=reporter.note, check=reporter.require_driving)

    def _advance(self, may_run: bool) -> BatchRecord | None:
        """The batch's outcome, if it has ended."""
        try:
            if not self._batch.total:
                survey = RequestFile(self._source).survey(self._batch.endpoint)
                self._reporter.save(model=survey.model, total=survey.total)
                self._reporter.adopt(self._batch)
            if not progress.halt_of(self._batch):
                if self._batch.in_progress_at is None:
                    self._admit()
                if not may_run:
                    return None
            return self._end(self._run())
        except MAY_PASS:
            raise
        except BatchwellError as error:
            return self._fail(error)

    def _admit(self) -> None:
        """The last step of validation needs a worker that has the model."""
        store, unknown = self._app.store, ""

        def resolved() -> str | None:
            nonlocal unknown
            if not (cluster := store.cluster()).workers:
                raise ConfigError("No worker is up.")
            try:
                return cluster.resolve(self._batch.model, None)
            except UnknownModelError as error:
                unknown = str(error)
                return None

        def not_found() -> InvalidBatchError:
            return InvalidBatchError([Fault("model_not_found", unknown, "body.model")])

        name = poll(resolved, Deadline(_ALL_REPORTS_S), not_found)
        if (model := revisions.find(store.cluster(), name)) is None:
            raise ConfigError(f"No worker has {name!r} ready.")
        with closing(self._workload()) as workload:
            workload.require_served(model)
        self._reporter.save(model=name, status="in_progress", in_progress_at=int(time.time()))
        self._reporter.adopt(self._batch)

    def _workload(self) -> RequestWorkload:
        survey = Survey(self._batch.endpoint, self._batch.model, self._batch.total)
        return RequestWorkload(RequestFile(self._source), survey)

    def _run(self) -> NotRun | None:
        """Commit the results of its requests. Returns why some were left, if any were."""
        reporter = self._reporter
        sink = CheckpointSink(self._app, self._plan, reporter, self._source, self._checkpoint)
        with self._starting_again_at(WireError, ChangedError):
            sink.take_over()
            sink.prepare(results.SCHEMA)
        if sink.counts.rows == self._batch.total:
            # An earlier attempt may have committed its last requests as cancelled or expired.
            return None if self._batch.finalizing_at else progress.halt_of(self._batch)
        driver = Driver(self._app, self._plan, reporter, sink)
        reporter.rows_succeeded = driver.rows_succeeded
        try:
            with self._starting_again_at(ChangedError), closing(self._workload()) as workload:
                reporter.check()
                driver.run(workload, nullcontext())
        except NotRun as halt:
            return halt
        return None

    @contextmanager
    def _starting_again_at(self, *kinds: type[BatchwellError]) -> Iterator[None]:
        """For a damaged checkpoint, or a changed model: one output never mixes two models."""
        try:
            yield
        except kinds as error:
            self._checkpoint.clear()
            self._reporter.start_again()
            why = "is of another model" if isinstance(error, ChangedError) else "is damaged"
            raise errors.LostError(f"It starts again, as its checkpoint {why}.") from None

    def _end(self, halt: NotRun | None, faults: Iterable[Fault] = ()) -> BatchRecord:
        """Write its files: the committed results, and an error for each request that is left."""
        reporter = self._reporter
        if halt is None:
            reporter.save(status="finalizing", finalizing_at=self._batch.finalizing_at or _now())
        new_file = partial(ResultFile, self._batches, self._batch)
        with new_file("output") as output, new_file("error") as failures:
            with self._starting_again_at(WireError):
                for table in self._checkpoint.tables():
                    reporter.require_driving()
                    output.write(results.successes(table))
                    failures.write(results.failures(table))
            if halt:
                for line in RequestFile(self._source).lines(output.lines + failures.lines):
                    id = line.envelope.custom_id
                    failures.write([results.unanswered(id, halt.code, str(halt))])
            output_file, error_file = output.finish(), failures.finish()
        return self._settle(
            _ENDINGS.get(halt.code, "failed") if halt else "completed",
            errors=list(faults),
            completed=output.lines,
            failed=failures.lines,
            input_tokens=reporter.report.prompt_tokens,
            output_tokens=reporter.report.completion_tokens,
            output_file=output_file,
            error_file=error_file,
        )

    def _fail(self, error: BatchwellError) -> BatchRecord:
        """A batch that had begun keeps what it finished."""
        message = str(error).replace(str(self._input), "The input file")
        is_valid = self._batch.in_progress_at is not None
        faults = [Fault("batch_failed" if is_valid else "invalid_file", message)]
        faults = error.faults if isinstance(error, InvalidBatchError) else faults
        if is_valid:
            with suppress(InputError):
                return self._end(NotRun("batch_failed", faults[0].message), faults)
        return self._settle("failed", errors=faults, total=0, completed=0, failed=0)

    def _settle(self, status: Status, **changes: object) -> BatchRecord:
        outcome = replace(self._batch, status=status, ended_at=_now(), **changes)
        # A caller who has just been told "cancelling" waits for "cancelled".
        if (stored := self._batches.get_running(self._id)) and stored.cancelling_at:
            outcome = replace(outcome, status="cancelled", cancelling_at=stored.cancelling_at)
        return self._batches.settle(outcome)


def _now() -> int:
    return int(time.time())
