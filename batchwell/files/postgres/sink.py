"""A table in Postgres as a job's sink. Each section is one transaction, with the job's state."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pyarrow as pa
from msgspec.structs import replace

from batchwell.celery_ext.app import App
from batchwell.errors import InputError, WireError
from batchwell.files import resuming
from batchwell.files.arrow import columns, tables
from batchwell.files.arrow.tables import DIGEST, OUTPUT, TRUNCATED
from batchwell.files.inflight import revisions
from batchwell.files.inflight.workload import Workload
from batchwell.files.input.source import Position, ResumableSource
from batchwell.files.output import layout
from batchwell.files.output.manifest import Counts, Input, Manifest, ModelVersion
from batchwell.files.output.sink import UpdatedSink, is_healthy
from batchwell.files.plan import STDIN, Plan
from batchwell.files.postgres import sql_types
from batchwell.files.postgres.connection import Connection
from batchwell.files.postgres.ledger import Ledger, State
from batchwell.files.postgres.pruning import prune
from batchwell.files.postgres.source import PostgresSource
from batchwell.files.postgres.target import Target
from batchwell.files.postgres.workload import PostgresWorkload
from batchwell.files.postgres.writer import Writer
from batchwell.files.reporter import Reporter
from batchwell.files.update.workload import Digesting, Updating
from batchwell.results import job_list
from batchwell.results.waiter import Deadline, poll
from batchwell.storage import places
from batchwell.version import __version__

# Postgres takes a moment to see that a killed job's connection has closed.
_LOCK_S = 3.0


class PostgresSink(UpdatedSink):
    """Nothing in the database changes before the first commit, when all is known to fit."""

    counts: Counts
    _manifest: Manifest
    _last_healthy: tuple[Counts, Position]

    def __init__(
        self, db: Connection, app: App, plan: Plan, reporter: Reporter, source: ResumableSource
    ) -> None:
        self._db, self._app, self._plan, self._source = db, app, plan, source
        self._reporter, self._report, self._note = reporter, reporter.report, reporter.note
        name = db.table_name(plan.table or "")
        self._report.output = f"{name.shown} in {db.shown}"
        lock = "SELECT pg_try_advisory_lock(hashtextextended($1, 0)) OR NULL", f"batchwell {name}"
        busy = InputError(f"Another job is writing {self._report.output}. See `batchwell jobs`.")
        poll(lambda: db.value(*lock), Deadline(_LOCK_S), lambda: busy)
        self._target = Target(db, name, self._note)
        self._ledger = Ledger(db, self._target, plan.output_column)
        self._report.causes = f"the column batchwell_error of {self._ledger.rows.shown}"
        declared = source.columns if isinstance(source, PostgresSource) else {}
        self._own_columns = self._read_from_target()
        self._is_in_place = bool(self._own_columns)
        self._writer = Writer(
            db, self._target, self._ledger, plan, declared, self._is_in_place, self._note
        )
        self._forgets_digests = False
        self._take_over()

    def workload(self, pydantic_model: Any) -> Workload:
        """Every job records digests, so that --update can follow it."""
        to_read = replace(self._plan, keep=self._kept())
        rows = PostgresWorkload(self._source, to_read, pydantic_model, self._target)
        if self._plan.update:
            return Updating(rows, None, self._plan, self, self._app.store, self._note)
        return Digesting(rows, None)

    def prepare(self, schema: pa.Schema) -> pa.Schema:
        """Tries the real statements with no rows, which also finds a missing privilege."""
        self._own_schema = schema
        self._schema = self._state.arrow_schema if self.counts.rows else schema
        was_empty = not self._target.has_rows()
        with self._transaction(is_trial=True) as state:
            self._writer.write(tables.empty(self._schema), self.counts.rows, state)
            outputs = state.outputs or self._target.named_after(self._plan.output_column)
            written = [name for name in (*state.written, *outputs) if name not in state.key]
            if was_empty:
                self._target.require_insertable([*state.key, *written])
            if not self._may_replace and written and self._target.has_rows(written):
                listed = ", ".join(dict.fromkeys(written))
                raise InputError(
                    f"The table {self._report.output} has values in {listed} already. To bring "
                    "them up to date, give --update. To compute them all again, give --overwrite."
                )
        return self._schema

    def require_fit(self, schema: pa.Schema) -> None:
        """`commit` checks it, in the transaction that relies on it."""

    def begin(self, model: ModelVersion) -> None:
        then, plan = self._state.manifest, self._plan
        if model.kind == "embed" and not plan.params:
            self._require_room_for_vectors()
        if then and self.counts.rows:
            if change := plan.update and resuming.model_change(then.model, model):
                self._start_pass(f"The job that was stopped starts again, as {change}.")
                self._schema = self._own_schema
            else:
                model = resuming.same_model(then.model, model, plan)
        if then and (note := resuming.why_not_reusable(then, plan, model)):
            self._forgets_digests = True
            if plan.update:
                self._note(note)
        elif then:
            model = resuming.same_model(then.model, model, plan)
        self._manifest = Manifest(
            batchwell=__version__,
            job=self._report.id,
            input=Input(list(map(places.shown, plan.input)), self._source.fingerprint()),
            model=model,
            options=plan.deciding,
            counts=self.counts,
            position=self._last_healthy[1],
        )

    def earlier(self, expected: pa.DataType) -> Iterator[pa.Table]:
        name = self._plan.output_column
        names = self._state.output_names
        for digests, truncated, *outputs in self._reusable():
            if len(digests):
                output = layout.joined(dict(zip(names, outputs, strict=True)), name, expected)
                yield pa.table({DIGEST: digests, OUTPUT: output, TRUNCATED: truncated})

    def as_written(self, outputs: pa.Array) -> pa.Array:
        """pgvector gives small integers back as floats."""
        column, width = (
            self._target.find(self._plan.output_column),
            sql_types.vector_width(outputs.type),
        )
        is_vector = width and column and column.is_vector
        return outputs.cast(pa.list_(pa.float32(), width)) if is_vector else outputs

    def commit(self, table: pa.Table, counts: Counts) -> None:
        manifest, before = self._manifest, self.counts
        revisions.add_joined_precisions(self._app.store, manifest.model)
        manifest.input.fingerprint = self._source.fingerprint()
        position = self._source.position(counts.documents or counts.rows)
        manifest = replace(manifest, counts=counts, position=position)
        with self._transaction() as state:
            self._writer.write(table, before.rows, state)
            state.manifest = manifest
        self._manifest, self._schema, self.counts = manifest, table.schema, counts
        if is_healthy(before, counts):
            self._last_healthy = counts, position

    def tables(self) -> Iterator[pa.Table]:
        """Only the errors, as `earlier` has the rows that have outputs."""
        return self._ledger.errors(self._state) if self.counts.failed else iter(())

    def give_up(self, last: list[pa.Table]) -> str:
        """The last run of failures leaves the pass, to be tried again."""
        counts, position = self._last_healthy
        failed = tables.join(last) if last else tables.empty(self._schema)
        failed = tables.conform(failed, tables.common_schema([self._schema, failed.schema]))
        with self._transaction() as state:
            self._ledger.record_errors(self._writer.stage(failed, self.counts.rows, state), state)
            self._ledger.roll_back(state, counts.rows)
            state.made_in = None if state.made_in is None else 0  # Its rows are no longer all new.
            state.manifest = replace(self._manifest, counts=counts, position=position)
        self.counts = counts
        return f"They are listed in {self._report.causes}."

    def finish(self) -> None:
        """The input has been read to its end, or to --limit."""
        note = None
        with self._transaction() as state:
            if not self.counts.rows:
                self._writer.stage(tables.empty(self._schema), 0, state)
            if not self._is_in_place:
                rows, plan = self.counts.rows, self._plan
                note = prune(self._target, self._ledger, plan, state, rows, self._may_replace)
            if state.made_in != state.number:
                self._ledger.tidy(state)
            state.manifest = replace(self._manifest, state="complete")
        if note:
            self._reporter.conclude(note)

    def _take_over(self) -> None:
        plan = self._plan
        try:
            self._state = self._ledger.load() or State()
        except WireError:
            if not plan.restart:
                raise
            self._state = State()
        found = self._state.manifest
        is_stopped = found is not None and found.state == "running"
        self._may_replace = plan.update or plan.overwrite or is_stopped
        if found and is_stopped:
            job_list.take_over(self._app.backend, found.job, self._report.id)
        if not (found and is_stopped and found.counts.rows) or plan.restart:
            self._start_pass()
        elif change := self._why_not_resumed(found):
            self._start_pass(f"The job that was stopped starts again, as {change}.")
        else:
            self.counts, self._last_healthy = found.counts, (found.counts, found.position)
            self._report.model, self._report.resumed = found.model.name, found.counts.rows
            self._reporter.count(found.counts)

    def _why_not_resumed(self, found: Manifest) -> str | None:
        if not self._ledger.is_intact(self._state, may_lack_rows=self._is_in_place):
            return "rows that it wrote have been changed or deleted"
        try:
            resuming.require_same_work(found, self._plan, self._source)
        except resuming.ChangedError as error:
            if not self._plan.update or self._plan.input == [STDIN]:  # It has been read by now.
                raise
            return error.change
        return None

    def _start_pass(self, note: str | None = None) -> None:
        self._state = replace(self._state, number=self._state.number + 1, schema=b"")
        self.counts = Counts()
        self._last_healthy = self.counts, None
        self._report.resumed = self._report.done = 0
        self._reporter.count(self.counts)
        if note:
            self._note(note)

    def _read_from_target(self) -> list[str]:
        """The input's columns that are the target's own, if its key is among them."""
        source = self._source
        if not isinstance(source, PostgresSource) or source.database != self._db.database():
            return []
        own = [name for name, column in source.columns.items() if column.origin == self._target.oid]
        return own if set(source.key) <= set(own) else []

    def _kept(self) -> list[str] | None:
        """The input's columns to write. A snapshot's values must not replace a row's newer ones."""
        keep, key = self._plan.keep, self._plan.key
        if keep is None and not self._is_in_place:
            return None
        left_out = set(map(columns.key, [*key, *self._own_columns]))
        return [*key, *(name for name in keep or () if columns.key(name) not in left_out)]

    def _reusable(self) -> Iterator[list[pa.Array]]:
        return iter(()) if self._forgets_digests else self._ledger.reusable(self._state)

    def _require_room_for_vectors(self) -> None:
        column = self._target.find(self._plan.output_column)
        if column is None:
            with self._db.transaction(is_trial=True):
                self._target.vector_type()
        elif self._state.made_in is None and not sql_types.fits(
            pa.list_(pa.float32()), column, True
        ):
            raise self._target.misfit(
                f"its column {column.name!r} is {column.type}, and the model gives vectors."
            )

    @contextmanager
    def _transaction(self, is_trial: bool = False) -> Iterator[State]:
        """Gives a copy of the state, which is saved and kept unless all is rolled back."""
        state = copy.copy(self._state)
        try:
            with self._db.transaction(is_trial):
                if self._forgets_digests and not is_trial:
                    self._ledger.forget_digests()
                yield state
                self._ledger.save(state)
        except BaseException:
            with suppress(InputError, OSError):
                self._target.look()
            raise
        if is_trial:
            self._target.look()
        else:
            self._state, self._forgets_digests = state, False
