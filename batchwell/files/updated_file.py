"""The sink of an --update to a file.

It reuses the outputs of the file that it replaces. And as nobody is there to give --restart to a
nightly job, it starts again by itself where another job would refuse to resume.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

import pyarrow as pa
from msgspec.structs import replace

from batchwell.errors import WireError
from batchwell.files import resuming
from batchwell.files.arrow.tables import DIGEST, OUTPUT, TRUNCATED
from batchwell.files.file_sink import FileSink
from batchwell.files.inflight.workload import TableWorkload, Workload
from batchwell.files.input.spool import Spool
from batchwell.files.output.manifest import Counts, Manifest, ModelVersion
from batchwell.files.output.sink import UpdatedSink
from batchwell.files.plan import STDIN
from batchwell.files.update import earlier, held_inputs, readers
from batchwell.files.update.workload import Updating


class UpdatedFile(FileSink, UpdatedSink):
    _abandoned: tuple[Manifest, Spool] | None = None
    """A stopped job that this one could not resume, and its rows."""
    _reuses_file = False

    def take_over(self) -> Manifest | None:
        self._publish_what_is_whole()
        self._to.require_free()
        self._earlier = earlier.find(self._to, self._plan, self._reporter.note)
        if self._earlier:
            self._earlier.require_within_limit()
        return super().take_over()

    def tracked(self, workload: TableWorkload) -> Workload:
        self._workload, self._inputs = workload, held_inputs.spelled(workload)
        folder = Path(self._to.partial.path) if self._to.place.is_local else None
        roots, store, note = self._source.roots, self._app.store, self._reporter.note
        self._updating = Updating(workload, roots, self._plan, self, store, note, folder)
        return self._updating

    def begin(self, model: ModelVersion) -> None:
        try:
            super().begin(model)
        except resuming.ChangedError as error:
            self._note_restart(error.change)
            self._checkpoint.clear()
            self._checkpoint.resume(0, self._own_schema)
            self.counts, self._last_healthy, self._earlier_model = Counts(), (Counts(), None), None
            self._report.resumed = self._report.done = 0
            self._reporter.count(self.counts)
            super().begin(model)

    def earlier(self, expected: pa.DataType) -> Iterator[pa.Table]:
        model = self._manifest.model
        # The stopped job's rows repeat some of the file's, so two rows could get one sample.
        if self._abandoned and (self._updating.merges or not self._earlier):
            then, rows = self._abandoned
            if not resuming.why_not_reusable(then, self._plan, model):
                yield from rows.replay()
            rows.close()
        if self._earlier and self._earlier.is_reusable_by(model):
            self._reuses_file = True
            yield from self._earlier.tables(expected, self._workload, self._source.has_file_rows)

    def as_written(self, outputs: pa.Array) -> pa.Array:
        return readers.as_written(self._to, outputs) if self._reuses_file else outputs

    def _publish_what_is_whole(self) -> None:
        """A job that died while it replaced the output has left what this one is to update."""
        with suppress(WireError):  # Taking over says what to do about it.
            if (found := self._checkpoint.load()) and found.state == "written":
                self._to.publish(replace(found, state="complete", version=1))
                self._checkpoint.clear()

    def _goes_on_from(self, found: Manifest) -> bool:
        is_stdin = self._plan.input == [STDIN]
        if is_stdin and found.version > 1:  # Its rows have digests.
            self._abandon(found, "standard input may have changed")
            return False
        try:
            return super()._goes_on_from(found)
        except resuming.ChangedError as error:
            if is_stdin:  # It has been read by now.
                raise
            self._abandon(found, error.change)
            return False

    def _abandon(self, found: Manifest, change: str) -> None:
        self._note_restart(change)
        self._checkpoint.resume(found.counts.rows, pa.schema([]))
        self._abandoned = found, (rows := self.enter_context(closing(Spool())))
        usable = (table for table in self.tables() if DIGEST in table.column_names)
        deque(rows.fill(table.select([DIGEST, OUTPUT, TRUNCATED]) for table in usable), 0)

    def _note_restart(self, change: str) -> None:
        self._reporter.note(f"The job that was stopped starts again, as {change}.")
