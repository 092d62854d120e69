"""Takes a job's rows from its workload, through the workers, to its sink."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial

import pyarrow as pa

from batchwell.celery_ext.app import App
from batchwell.data.failures import Fields
from batchwell.errors import ErrorBudgetError, PredictorError
from batchwell.files import causes
from batchwell.files.arrow import tables
from batchwell.files.error_budget import ErrorBudget
from batchwell.files.inflight import question, revisions
from batchwell.files.inflight.outcome import Outcome
from batchwell.files.inflight.pacing import Pacing
from batchwell.files.inflight.window import Halt, Window
from batchwell.files.inflight.workload import Workload
from batchwell.files.output.manifest import Counts
from batchwell.files.output.sink import Sink
from batchwell.files.plan import Plan
from batchwell.files.reporter import Reporter
from batchwell.store.reports import spent_budget

OnCommit = Callable[[Outcome], object] | None


class Driver:
    def __init__(
        self, app: App, plan: Plan, reporter: Reporter, sink: Sink, on_commit: OnCommit = None
    ) -> None:
        self._app, self._plan, self._sink, self._on_commit = app, plan, sink, on_commit
        self._reporter, self._report = reporter, reporter.report
        self._budget = ErrorBudget.of(plan.max_errors)
        self._window: Window | None = None
        self.remark: str | None = None
        """The workload's, if it has made one."""

    def run(self, workload: Workload, workers: AbstractContextManager[object]) -> None:
        """Commit every row that the sink lacks. `workers` is entered once the ends are checked."""
        sink, check = self._sink, self._reporter.check
        with self._advising(workload):
            self._schema = sink.prepare(first := workload.schema)
            with workers:
                model, pinned = revisions.await_model(self._app.store, workload.model, check)
                ask = partial(question.ask, self._app, self._report.id, model.name, pinned, check)
                workload.begin(model, ask)
                if workload.schema is not first:
                    self._schema = sink.prepare(workload.schema)
                sink.begin(model)
                if not sink.counts.rows:  # It may have dropped those of another model.
                    self._schema = workload.schema
                failed_before = sink.tables() if sink.counts.failed else ()
                self.causes = causes.Causes(causes.failures(failed_before))
                self._report.cause_counts = self.causes.counts()
                workload.skip(sink.counts, self._schema, check)
                pacing = Pacing(model.name, self._plan.window, workload.step_bytes)
                if workload.rows_in_memory is not None:
                    pacing.start_warm(self._app.store.cluster(), workload.rows_in_memory)
                self._run_model(workload, pinned, pacing)
            self._require_error_budget(sink.counts, [])
        self._note_remark(workload, is_end=True)
        if failed := sink.counts.failed:
            self._reporter.conclude(
                f"{failed:,} of {sink.counts.rows:,} rows failed. {self.causes}"
            )

    def rows_succeeded(self) -> int:
        """The rows that have an output, committed or not. Any thread may call this."""
        counts, window = self._sink.counts, self._window
        in_flight = window.rows_succeeded(counts.rows) if window else 0
        return counts.rows - counts.failed - counts.empty + in_flight

    @contextmanager
    def _advising(self, workload: Workload) -> Iterator[None]:
        try:
            yield
        except (PredictorError, ErrorBudgetError) as error:
            if advice := workload.advice():
                self._reporter.conclude(advice)
                error.add_note(advice)
            raise

    def _run_model(self, workload: Workload, pinned: dict[str, str | None], pacing: Pacing) -> None:
        report = self._report
        self._window = window = Window(self._app, report.id, pinned, workload, self.causes, pacing)
        with closing(window):
            report.model, report.total = pacing.model, workload.total
            self._reporter.start_clock(partial(self._refresh, workload, window))
            try:
                for each in window.outcomes(self._reporter.check):
                    self._commit(each)
                    self._note_remark(workload, is_end=False)
                    report.window = window.most_rows
                    if self._on_commit:
                        self._on_commit(each)
            except Halt as halt:
                for each in window.as_they_stand(halt):
                    self._commit(each)
                raise
        report.state = "writing"

    def _commit(self, done: Outcome) -> None:
        counts = self._sink.counts + done.counts
        self._report.cause_counts = self.causes.counts()
        self._require_error_budget(counts, [done.table])
        schema = tables.common_schema([self._schema, tables.schema_of(done.table)])
        if schema != self._schema:
            self._sink.require_fit(schema)
        self._schema = schema
        try:
            self._sink.commit(tables.conform(done.table, schema), counts)
        finally:
            self._reporter.count(self._sink.counts)

    def _note_remark(self, workload: Workload, is_end: bool) -> None:
        if not self.remark and (remark := workload.remark(self._sink.counts, is_end)):
            self.remark = remark
            self._reporter.conclude(remark)

    def _require_error_budget(self, counts: Counts, uncommitted: list[pa.Table]) -> None:
        tried = counts.rows - counts.empty
        if self._budget.is_spent(counts.failed, tried, is_end=not uncommitted):
            advice = self._sink.give_up(uncommitted)
            self._reporter.count(self._sink.counts)
            # The sink has dropped the last failures, to try them again. They did fail.
            self._report.failed, commonest = counts.failed, self.causes.counts()[0]
            self._report.error_summary = spent_budget(counts.failed, tried, commonest)
            error = ErrorBudgetError(
                f"{counts.failed:,} of {tried:,} rows have failed, and --max-errors is "
                f"{self._budget}. {advice} {self.causes}"
            )
            raise Fields(traceback=self.causes.commonest().traceback).put_on(error)

    def _refresh(self, workload: Workload, window: Window) -> None:
        """Bring the report up to date. This runs on the reporter's thread."""
        report = self._report
        done = min(report.committed + window.rows_done(), workload.next_row)
        report.done, report.total = max(report.done, done), workload.total
        served = self._app.store.cluster().serving(report.model or "")
        if report.state in ("running", "waiting"):
            report.waiting = next(filter(None, (each.waiting for each in served)), None)
            report.state = "running" if served and not report.waiting else "waiting"
