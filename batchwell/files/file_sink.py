"""A file as a job's sink. The output is written from the checkpoint beside it."""

import time
from contextlib import suppress
from itertools import chain

import pyarrow as pa
from msgspec.structs import replace

from batchwell.celery_ext.app import App
from batchwell.errors import InputError, StorageError, WireError
from batchwell.files.arrow.tables import DIGEST
from batchwell.files.checkpoint_sink import CheckpointSink
from batchwell.files.inflight.workload import TableWorkload, Workload
from batchwell.files.input.source import ResumableSource
from batchwell.files.output import manifest
from batchwell.files.output.background import BackgroundWriter
from batchwell.files.output.checkpoint import Checkpoint
from batchwell.files.output.destination import Destination
from batchwell.files.output.manifest import Counts
from batchwell.files.plan import Plan
from batchwell.files.reporter import Reporter
from batchwell.files.update import digest_file, held_inputs
from batchwell.files.update.workload import Digesting


class FileSink(CheckpointSink):
    def __init__(
        self, app: App, plan: Plan, reporter: Reporter, source: ResumableSource, to: Destination
    ) -> None:
        super().__init__(app, plan, reporter, source, Checkpoint(to.partial))
        self.enter_context(self._checkpoint)
        self._to, self._writer = to, BackgroundWriter(to, self._checkpoint, reporter.note)
        self._inputs: list[str] = []
        self._is_detached = source.roots is not None

    def open(self) -> bool:
        """Take over from any earlier run. False if that has left nothing to do but `publish`."""
        self._lock()
        self.callback(self._leave_nothing_unless_committed)
        self.callback(self._writer.close)
        if self._is_detached and self._was_published():
            return False
        if (found := self.take_over()) and found.state == "written" and self._to.has_arrived():
            return False
        self._to.require_free()
        return True

    def tracked(self, workload: TableWorkload) -> Workload:
        """The workload, with digests if a later --update will need them."""
        plan, source = self._plan, self._source
        self._inputs = held_inputs.spelled(workload)
        is_held = held_inputs.will_be_held(self._to, plan, workload, source.has_file_rows)
        # Asking for every file's size and time would slow a job that is never updated.
        return workload if is_held or plan.by_reference else Digesting(workload, source.roots)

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
        schema = self._checkpoint.schema
        # The first rows have no digests if the job began without --update.
        if DIGEST in (self._checkpoint.read(0).schema if self.counts.rows else schema).names:
            output = self._to.files(is_staged=True)
            digest_file.write(self._to.staged_digests, self._manifest.job, output, self.tables())
        self._manifest.inputs = self._inputs
        self._manifest.outputs = self._to.output_columns(schema)
        self._checkpoint.save(replace(self._manifest, state="written"))

    def publish(self) -> None:
        self._to.publish(replace(self._manifest, state="complete", version=1))
        self._checkpoint.remove()

    def _was_published(self) -> bool:
        """Whether the job's last worker had finished it, and was stopped before it could say so."""
        with suppress(WireError):
            if (made := manifest.load(self._to.manifest)) and made.job == self._report.id:
                self._manifest, self._report.model = made, made.model.name
                self._reporter.count(made.counts)
                return True
        return False

    def _lock(self) -> None:
        place, lock = self._to.place, self._reporter.lock
        while not ((place.is_local or lock(str(place))) and self._checkpoint.try_lock()):
            # A frozen worker keeps a detached job's lock until it wakes and sees the takeover.
            found = self._checkpoint.load()
            if not (found.job == self._report.id if found else self._is_detached):
                raise InputError(f"Another job is writing {place}. See `batchwell jobs`.")
            self._reporter.check()
            time.sleep(1)

    def _leave_nothing_unless_committed(self) -> None:
        with suppress(StorageError):
            if self._checkpoint.is_empty():
                self._checkpoint.remove()
