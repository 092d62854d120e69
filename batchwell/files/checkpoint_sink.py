"""A checkpoint as a job's sink. A later run goes on from the rows that it holds."""

from collections.abc import Iterator
from contextlib import ExitStack

import pyarrow as pa
from msgspec.structs import replace

from batchwell.celery_ext.app import App
from batchwell.errors import WireError
from batchwell.files import resuming
from batchwell.files.arrow.tables import DIGEST, OUTPUT, TRUNCATED
from batchwell.files.inflight import revisions
from batchwell.files.input.source import Position, ResumableSource
from batchwell.files.output.checkpoint import Checkpoint
from batchwell.files.output.manifest import Counts, Input, Manifest, ModelVersion
from batchwell.files.output.sink import Sink, is_healthy
from batchwell.files.plan import Plan
from batchwell.files.reporter import Reporter
from batchwell.results import job_list
from batchwell.storage import places
from batchwell.store import pins
from batchwell.version import __version__


class CheckpointSink(ExitStack, Sink):
    _manifest: Manifest

    def __init__(
        self,
        app: App,
        plan: Plan,
        reporter: Reporter,
        source: ResumableSource,
        checkpoint: Checkpoint,
    ) -> None:
        super().__init__()
        self._app, self._plan, self._source, self._checkpoint = app, plan, source, checkpoint
        self._reporter, self._report = reporter, reporter.report
        self._earlier_model: ModelVersion | None = None
        self.counts = Counts()
        self._last_healthy: tuple[Counts, Position] = self.counts, None
        """The job's place after the last section in which most rows succeeded."""

    def take_over(self) -> Manifest | None:
        """The earlier run's manifest, if this run goes on from it. The caller holds the lock."""
        try:
            found = self._checkpoint.load()
        except WireError:
            if not self._plan.restart:
                raise
            found = None
        # A detached job that another worker has taken up is not to start again.
        restarts = self._plan.restart and not (found and found.job == self._report.id)
        has_work = found and not restarts and (found.counts.rows or found.state == "written")
        goes_on = found and has_work and self._goes_on_from(found)
        if found and goes_on:
            self._report.model, self._report.resumed = found.model.name, found.counts.rows
            self._reporter.count(found.counts)
            self._manifest, self._earlier_model = found, found.model
            self.counts, self._last_healthy = found.counts, (found.counts, found.position)
        if found:
            job_list.take_over(self._app.backend, found.job, self._report.id)
        if not goes_on:
            self._checkpoint.clear()
            # An earlier run under this id may have begun with another revision.
            self._app.store.pins.clear(pins.of_file_job(self._report.id))
        return found if goes_on else None

    def prepare(self, schema: pa.Schema) -> pa.Schema:
        self._checkpoint.resume(self.counts.rows, schema)
        self._own_schema = schema
        self.require_fit(self._checkpoint.schema)  # Before the input is read for its fingerprint.
        self._input = Input(list(map(places.shown, self._plan.input)), self._source.fingerprint())
        return self._checkpoint.schema

    def require_fit(self, schema: pa.Schema) -> None:
        """A checkpoint holds any rows."""

    def begin(self, model: ModelVersion) -> None:
        earlier = self._earlier_model
        if earlier and earlier.kind is None:
            earlier.kind = resuming.unstated_kind(self._checkpoint.schema.field(OUTPUT).type, model)
        self._manifest = Manifest(
            version=1 if {DIGEST, TRUNCATED}.isdisjoint(self._own_schema.names) else 2,
            batchwell=__version__,
            job=self._report.id,
            input=self._input,
            model=resuming.same_model(earlier, model, self._plan) if earlier else model,
            options=self._plan.deciding,
            counts=self.counts,
            position=self._last_healthy[1],
        )
        self._checkpoint.save(self._manifest)

    def commit(self, table: pa.Table, counts: Counts) -> None:
        manifest, before = self._manifest, self.counts
        revisions.add_joined_precisions(self._app.store, manifest.model)
        self._checkpoint.add(table, before.rows)
        manifest.counts, manifest.input.fingerprint = counts, self._source.fingerprint()
        manifest.position = self._source.position(counts.documents or counts.rows)
        self._checkpoint.save(manifest)
        self.counts = counts
        if is_healthy(before, counts):
            self._last_healthy = counts, manifest.position

    def tables(self) -> Iterator[pa.Table]:
        return self._checkpoint.tables()

    def give_up(self, last: list[pa.Table]) -> str:
        """The last run of failures is rolled back, to be tried again."""
        counts, position = self._last_healthy
        self._checkpoint.roll_back(replace(self._manifest, counts=counts, position=position))
        self.counts = counts
        return ""

    def _goes_on_from(self, found: Manifest) -> bool:
        """Raises if those are the rows of other work."""
        resuming.require_same_work(found, self._plan, self._source)
        return True
