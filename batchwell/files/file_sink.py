"""A file as a job's sink. Rows are committed to a checkpoint, from which a later run goes on."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import chain

import pyarrow as pa
from msgspec.structs import replace

from batchwell.celery_ext.app import App
from batchwell.errors import ConfigError, InputError, RedisUnavailableError, StorageError, WireError
from batchwell.files import resuming
from batchwell.files.inflight import revisions
from batchwell.files.input.source import Source
from batchwell.files.output.background import BackgroundWriter
from batchwell.files.output.checkpoint import Checkpoint
from batchwell.files.output.destination import Destination
from batchwell.files.output.manifest import Counts, Input, Manifest, ModelVersion
from batchwell.files.output.sink import Sink
from batchwell.files.plan import Plan
from batchwell.files.reporter import Reporter
from batchwell.results import job_list
from batchwell.storage import places
from batchwell.version import __version__


class FileSink(ExitStack, Sink):
    _manifest: Manifest

    def __init__(
        self, app: App, plan: Plan, reporter: Reporter, source: Source, to: Destination
    ) -> None:
        super().__init__()
        self._app, self._plan, self._source, self._to = app, plan, source, to
        self._reporter, self._report = reporter, reporter.report
        self._checkpoint = self.enter_context(Checkpoint(to.partial))
        self._writer = BackgroundWriter(to, self._checkpoint, reporter.note)
        self._earlier_model: ModelVersion | None = None
        self.counts = self._last_healthy = Counts()
        """`_last_healthy` is the counts after the last section in which most rows succeeded."""

    def open(self) -> bool:
        """Take over from any earlier run. False if that has left nothing to do but `publish`."""
        self._lock()
        self.callback(self._leave_nothing_unless_committed)
        self.callback(self._writer.close)
        if found := self._resumable():
            self._manifest, self._earlier_model = found, found.model
            self.counts = self._last_healthy = found.counts
            if found.state == "written" and self._to.has_arrived():
                return False
        self._to.require_free()
        return True

    def prepare(self, schema: pa.Schema) -> pa.Schema:
        self._checkpoint.resume(self.counts.rows, schema)
        self.require_fit(self._checkpoint.schema)  # Before the input is read for its fingerprint.
        self._input = Input(list(map(places.shown, self._plan.input)), self._source.fingerprint())
        return self._checkpoint.schema

    def require_fit(self, schema: pa.Schema) -> None:
        self._to.require_fit(schema)

    def begin(self, model: ModelVersion) -> None:
        earlier = self._earlier_model
        if earlier and earlier.kind is None:
            earlier.kind = resuming.unstated_kind(self._checkpoint.schema, model)
        self._manifest = Manifest(
            batchwell=__version__,
            job=self._report.id,
            input=self._input,
            model=resuming.same_model(earlier, model, self._plan) if earlier else model,
            options=self._plan.deciding,
            counts=self.counts,
        )
        self._checkpoint.save(self._manifest)

    def commit(self, table: pa.Table, counts: Counts) -> None:
        manifest, before = self._manifest, self.counts
        with suppress(RedisUnavailableError, ConfigError):
            # Pins fix the job's revision, but a worker with another precision may join.
            now = revisions.find(self._app.store.cluster(), manifest.model.name)
            if now and set(now.precisions) & set(manifest.model.precisions):
                manifest.model.precisions = sorted({*now.precisions, *manifest.model.precisions})
        self._checkpoint.add(table, before.rows)
        manifest.counts, manifest.input.fingerprint = counts, self._source.fingerprint()
        self._checkpoint.save(manifest)
        self.counts = counts
        self._writer.catch_up()
        if 2 * (counts.failed - before.failed) < len(table) - (counts.empty - before.empty):
            self._last_healthy = counts

    def tables(self) -> Iterator[pa.Table]:
        return self._checkpoint.tables()

    def give_up(self, last: list[pa.Table]) -> str:
        """The last run of failures is rolled back, to be tried again."""
        self._to.write_errors(chain(self.tables(), last))
        self._writer.close()
        self._checkpoint.roll_back(replace(self._manifest, counts=self._last_healthy))
        self.counts = self._last_healthy
        return f"They are listed in {self._to.errors}."

    def finish(self) -> None:
        self._writer.finish(self._reporter.check)
        self._to.require_free()
        if self.counts.failed:
            self._to.write_errors(self.tables())
        else:
            self._to.errors.remove()
        self._checkpoint.save(replace(self._manifest, state="written"))

    def publish(self) -> None:
        self._to.publish(replace(self._manifest, state="complete"))
        self._checkpoint.remove()

    def _lock(self) -> None:
        place, lock = self._to.place, self._reporter.lock
        while not ((place.is_local or lock(str(place))) and self._checkpoint.try_lock()):
            # A frozen worker keeps a detached job's lock until it wakes and sees the takeover.
            if (found := self._checkpoint.load()) is None or found.job != self._report.id:
                raise InputError(f"Another job is writing {place}. See `batchwell jobs`.")
            self._reporter.check()
            time.sleep(1)

    def _leave_nothing_unless_committed(self) -> None:
        with suppress(StorageError):
            if self._checkpoint.is_empty():
                self._checkpoint.remove()

    def _resumable(self) -> Manifest | None:
        """The earlier run's manifest, if this run goes on from it."""
        try:
            found = self._checkpoint.load()
        except WireError:
            if not self._plan.restart:
                raise
            found = None
        # A detached job that another worker has taken up is not to start again.
        restarts = self._plan.restart and not (found and found.job == self._report.id)
        goes_on = found and not restarts and (found.counts.rows or found.state == "written")
        if found and goes_on:
            resuming.require_same_work(found, self._plan, self._source)
            self._report.model, self._report.resumed = found.model.name, found.counts.rows
            self._reporter.count(found.counts)
        if found:
            job_list.take_over(self._app.backend, found.job, self._report.id)
        if not goes_on:
            self._checkpoint.clear()
        return found if goes_on else None
