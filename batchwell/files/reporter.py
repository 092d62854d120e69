"""Reports a file job's progress to Redis and the caller from a thread, and notices a cancel."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from uuid import uuid4

from msgspec.structs import replace

from batchwell.data import cause_counts
from batchwell.errors import CancelledError, RedisUnavailableError
from batchwell.files.output.manifest import Counts
from batchwell.results.waiter import Deadline
from batchwell.store.reports import JobReport
from batchwell.store.store import Store
from batchwell.system.threads import Periodic

OnProgress = Callable[[JobReport], object]

_EVERY_S = 0.5
_RATE_OVER_S = 30.0
_MAX_NOTES = 20
_LOCK_S = 4


class Reporter:
    def __init__(self, store: Store, report: JobReport, on_progress: OnProgress | None) -> None:
        self._store, self._on_progress = store, on_progress
        self.report = report
        self._refresh: Callable[[], None] = lambda: None
        self._driver = uuid4().hex
        self._samples: deque[tuple[float, int]] = deque(maxlen=int(_RATE_OVER_S / _EVERY_S))
        self._started: float | None = None
        self._resumed_tokens = 0
        self._locked: str | None = None
        self._stop: BaseException | None = None
        self._is_over = False
        self._thread = Periodic("report progress", self._report_progress, _EVERY_S)

    def __enter__(self) -> "Reporter":
        self.report.started = self.report.started or self._store.now()
        self._publish(takes_over=True)
        self._thread.start()
        return self

    def __exit__(self, _: object, error: BaseException | None, *__: object) -> None:
        self._is_over = True
        self._thread.stop()
        self._thread.join()
        report = self.report
        report.done, report.waiting = report.committed, None
        self._end(error)
        report.ended = self._store.now() if report.has_ended else None
        self._update_rate()
        report.rows_per_s = (report.done - report.resumed) / (report.seconds or float("inf"))
        self._update_token_rate()
        with suppress(RedisUnavailableError):
            self._publish()
        if self._on_progress:
            self._on_progress(report)

    def start_clock(self, refresh: Callable[[], None]) -> None:
        """`refresh` brings the report up to date."""
        self._resumed_tokens = self.report.prompt_tokens + self.report.completion_tokens
        self._samples.append((time.monotonic(), self.report.resumed))
        self.report.state, self._started, self._refresh = "running", self._samples[0][0], refresh

    def lock(self, output: str) -> bool:
        """Lock an output in an object store until the job ends. A dead job's lock is waited out."""
        deadline = Deadline(_LOCK_S + 1)
        while not self.try_lock(output):
            if deadline.has_passed:
                return False
            time.sleep(_EVERY_S)
        return True

    def try_lock(self, name: str) -> bool:
        if self._store.reports.lock(name, self._driver, _LOCK_S):
            self._locked = name
        return self._locked == name

    def note(self, text: str) -> None:
        if text not in self.report.notes and len(self.report.notes) < _MAX_NOTES:
            self.report.notes = [*self.report.notes, text]

    def conclude(self, text: str) -> None:
        """A last note, for which there is always room."""
        self.report.notes = [*self.report.notes, text]

    def count(self, counts: Counts) -> None:
        """`counts` are of the committed rows."""
        report = self.report
        report.committed, report.done = counts.rows, max(report.done, counts.rows)
        report.failed, report.empty = counts.failed, counts.empty
        report.truncated, report.prompt_tokens = counts.truncated, counts.prompt_tokens
        report.completion_tokens, report.reused = counts.completion_tokens, counts.reused

    def check(self) -> None:
        """Raise, on the job's own thread, any error that the reporting thread has caught."""
        if self._stop is not None:
            raise self._stop

    def _end(self, error: BaseException | None) -> None:
        report = self.report
        if error is None:
            report.state, report.total = "done", report.committed
        elif isinstance(error, Exception):
            report.state = "cancelled" if isinstance(error, CancelledError) else "failed"
            report.error = str(error)
            report.error_summary = report.error_summary or cause_counts.summary(error)
        else:
            report.state = "interrupted"

    def _on_cancel(self) -> None:
        raise CancelledError(f"{self.report.id} was cancelled, or another run took it over.")

    def _report_progress(self) -> None:
        try:
            with suppress(RedisUnavailableError):
                self._refresh()
                self._update_rate()
                self._publish()
            if self._on_progress:
                self._on_progress(replace(self.report))
        except BaseException as error:  # A cancel, or the caller's own callback, stops the job.
            self._stop = error
            self._thread.stop()

    def _update_rate(self) -> None:
        if self._started is not None:
            now, report = time.monotonic(), self.report
            then, done = self._samples[0]
            self._samples.append((now, report.done))
            report.seconds = now - self._started
            report.rows_per_s = max(report.done - done, 0) / (now - then)
            self._update_token_rate()

    def _update_token_rate(self) -> None:
        """Tokens are counted only at a commit, so between two the rate of rows keeps it steady."""
        report = self.report
        tokens = report.prompt_tokens + report.completion_tokens - self._resumed_tokens
        rows = report.committed - report.resumed
        report.tokens_per_s = report.rows_per_s * tokens / rows if rows > 0 else 0.0

    def _publish(self, takes_over: bool = False) -> None:
        ttl = self._store.cluster().terms.retention_s
        answer = self._store.reports.publish(self.report, self._driver, ttl, takes_over)
        seconds = 0 if self._is_over else _LOCK_S
        has_lock = not self._locked or self._store.reports.lock(self._locked, self._driver, seconds)
        if self._is_over:
            return
        if answer == "taken" or not has_lock:
            raise CancelledError(f"Another run took {self.report.id} over.")
        if answer == "cancelled":
            self._on_cancel()
