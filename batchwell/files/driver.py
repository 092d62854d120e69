"""Takes a job's rows from its source, through the workers, to its sink."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from typing import Any

import pyarrow as pa

from batchwell.celery_ext.app import App
from batchwell.data.failures import Fields
from batchwell.errors import ErrorBudgetError, PredictorError
from batchwell.files import causes
from batchwell.files.arrow import tables
from batchwell.files.error_budget import ErrorBudget
from batchwell.files.inflight import answers, outcome, revisions
from batchwell.files.inflight.outcome import Outcome
from batchwell.files.inflight.pacing import Pacing
from batchwell.files.inflight.window import Window
from batchwell.files.input.feed import Feed
from batchwell.files.input.source import RowSource
from batchwell.files.output.manifest import Counts
from batchwell.files.output.sink import Sink
from batchwell.files.plan import Plan
from batchwell.files.reporter import Reporter

OnCommit = Callable[[Outcome], object] | None


class Driver:
    def __init__(
        self,
        app: App,
        plan: Plan,
        reporter: Reporter,
        sink: Sink,
        on_commit: OnCommit = None,
        pydantic_model: Any = None,
    ) -> None:
        """`pydantic_model` is the class from which the plan's schema was made."""
        self._pydantic_model = pydantic_model
        self._app, self._plan, self._sink, self._on_commit = app, plan, sink, on_commit
        self._reporter, self._report = reporter, reporter.report
        self._budget = ErrorBudget.of(plan.max_errors)

    def run(self, source: RowSource, workers: AbstractContextManager[object]) -> None:
        """Commit every row that the sink lacks. `workers` is entered once the ends are checked."""
        sink, check = self._sink, self._reporter.check
        with closing(Feed(source, self._plan)) as feed, self._advising(feed):
            self._prepare(feed, is_chat=False)
            self.causes = causes.Causes(
                causes.failures(sink.tables() if sink.counts.failed else ())
            )
            with workers:
                model, pinned = revisions.await_model(self._app.store, self._plan.model, check)
                answers.require_taken(self._plan, model, None not in feed.inputs)
                if model.kind == answers.CHAT:
                    self._prepare(feed, is_chat=True)
                sink.begin(model)
                feed.skip(sink.counts.rows, self._schema, check)
                pacing = Pacing(model.name, self._plan.window)
                if source.is_in_memory:
                    pacing.start_warm(self._app.store.cluster(), source.estimate or 0)
                self._run_model(feed, model.name, pinned, pacing)
            self._require_error_budget(sink.counts, [])
        if failed := sink.counts.failed:
            self._reporter.conclude(
                f"{failed:,} of {sink.counts.rows:,} rows failed. {self.causes}"
            )

    def _prepare(self, feed: Feed, is_chat: bool) -> None:
        """Check the sink: before any worker starts, and again if the model is a chat model."""
        self._answers = answers.of(self._plan, is_chat, self._pydantic_model, self._reporter.note)
        self._schema = self._sink.prepare(outcome.initial_schema(feed.schema, self._answers))

    @contextmanager
    def _advising(self, feed: Feed) -> Iterator[None]:
        try:
            yield
        except (PredictorError, ErrorBudgetError) as error:
            if advice := feed.advice_on_types():
                self._reporter.conclude(advice)
                error.add_note(advice)
            raise

    def _run_model(
        self, feed: Feed, model: str, pinned: dict[str, str | None], pacing: Pacing
    ) -> None:
        report = self._report
        window = Window(
            self._app,
            report.id,
            self._plan,
            model,
            pinned,
            feed,
            self.causes,
            pacing,
            self._answers,
        )
        with closing(window):
            report.model = model
            self._reporter.start_clock(partial(self._refresh, feed, window))
            for each in window.outcomes(self._reporter.check):
                self._commit(each)
                report.window = window.most_rows
                if self._on_commit:
                    self._on_commit(each)
        report.state = "writing"

    def _commit(self, done: Outcome) -> None:
        before = self._sink.counts
        counts = Counts(
            before.rows + len(done.table),
            before.failed + done.failed,
            before.empty + done.empty,
            before.truncated + done.truncated,
            before.prompt_tokens + done.prompt_tokens,
            before.completion_tokens + done.completion_tokens,
        )
        self._require_error_budget(counts, [done.table])
        schema = tables.common_schema([self._schema, tables.schema_of(done.table)])
        if schema != self._schema:
            self._sink.require_fit(schema)
        self._schema = schema
        try:
            self._sink.commit(tables.conform(done.table, schema), counts)
        finally:
            self._reporter.count(self._sink.counts)

    def _require_error_budget(self, counts: Counts, uncommitted: list[pa.Table]) -> None:
        tried = counts.rows - counts.empty
        if self._budget.is_spent(counts.failed, tried, is_end=not uncommitted):
            advice = self._sink.give_up(uncommitted)
            self._reporter.count(self._sink.counts)
            error = ErrorBudgetError(
                f"{counts.failed:,} of {tried:,} rows have failed, and --max-errors is "
                f"{self._budget}. {advice} {self.causes}"
            )
            raise Fields(traceback=self.causes.commonest().traceback).put_on(error)

    def _refresh(self, feed: Feed, window: Window) -> None:
        """Bring the report up to date. This runs on the reporter's thread."""
        report = self._report
        done = min(report.committed + window.rows_done(), feed.next_row)
        report.done, report.total = max(report.done, done), feed.total
        served = self._app.store.cluster().serving(report.model or "")
        if report.state in ("running", "waiting"):
            report.waiting = next(filter(None, (each.waiting for each in served)), None)
            report.state = "running" if served and not report.waiting else "waiting"
