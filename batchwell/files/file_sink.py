"""A file as a job's sink. The output is written from the checkpoint beside it."""

import time
from contextlib import suppress
from itertools import chain

import pyarrow as pa
from msgspec.structs import replace

from batchwell.celery_ext.app import App
from batchwell.errors import InputError, StorageError
from batchwell.files.checkpoint_sink import CheckpointSink
from batchwell.files.input.source import Source
from batchwell.files.output.background import BackgroundWriter
from batchwell.files.output.checkpoint import Checkpoint
from batchwell.files.output.destination import Destination
from batchwell.files.output.manifest import Counts
from batchwell.files.plan import Plan
from batchwell.files.reporter import Reporter


class FileSink(CheckpointSink):
    def __init__(
        self, app: App, plan: Plan, reporter: Reporter, source: Source, to: Destination
    ) -> None:
        super().__init__(app, plan, reporter, source, Checkpoint(to.partial))
        self.enter_context(self._checkpoint)
        self._to, self._writer = to, BackgroundWriter(to, self._checkpoint, reporter.note)

    def open(self) -> bool:
        """Take over from any earlier run. False if that has left nothing to do but `publish`."""
        self._lock()
        self.callback(self._leave_nothing_unless_committed)
        self.callback(self._writer.close)
        if (found := self.take_over()) and found.state == "written" and self._to.has_arrived():
            return False
        self._to.require_free()
        return True

    def require_fit(self, schema: pa.Schema) -> None:
        self._to.require_fit(schema)

    def commit(self, table: pa.Table, counts: Counts) -> None:
        super().commit(table, counts)
        self._writer.catch_up()

    def give_up(self, last: list[pa.Table]) -> str:
        self._to.write_errors(chain(self.tables(), last))
        self._writer.close()
        super().give_up(last)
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
