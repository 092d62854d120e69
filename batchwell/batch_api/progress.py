"""Reports a batch as a file job, keeps its record up to date, and notices that it is to end."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from batchwell.batch_api.batches import Batches
from batchwell.batch_api.files import Files
from batchwell.batch_api.records import BatchRecord
from batchwell.errors import CancelledError, RedisUnavailableError, StorageError
from batchwell.files.output.manifest import Counts
from batchwell.files.reporter import Reporter
from batchwell.files.requests.workload import NotRun
from batchwell.store.reports import JobReport, State
from batchwell.store.store import Store

CANCELLED, EXPIRED = "batch_cancelled", "batch_expired"

_JOB_STATES: dict[str, State] = {"completed": "done", "cancelled": "cancelled"}


def halt_of(batch: BatchRecord) -> NotRun | None:
    """Why no more of its requests are to run."""
    if batch.cancelling_at is not None:
        return NotRun(CANCELLED, "The batch was cancelled before this request had finished.")
    if time.time() >= batch.expires_at:
        return NotRun(EXPIRED, "The batch expired before this request had finished.")
    return None


class BatchReporter(Reporter):
    def __init__(self, store: Store, batches: Batches, batch: BatchRecord) -> None:
        super().__init__(store, JobReport(id=batch.id, state="queued"), self._exchange)
        self._batches, self._saving = batches, threading.RLock()
        self.rows_succeeded: Callable[[], int] = lambda: 0
        self.adopt(batch)

    def adopt(self, batch: BatchRecord) -> None:
        report, self.batch = self.report, batch
        report.input, report.model = batch.input_file_id, batch.model
        report.started = float(batch.created_at)
        report.total, report.failed = batch.total or None, batch.failed
        report.done = report.committed = batch.completed + batch.failed
        report.output = batch.output_file.id if batch.output_file else batch.id

    def save(self, **changes: Any) -> None:
        with self._saving:
            if (batch := replace(self.batch, **changes)) != self.batch:
                self._batches.save_progress(batch)
                self.batch = batch

    def start_again(self) -> None:
        with self._saving:
            self.rows_succeeded = lambda: 0
            self.count(Counts())
            self.save(completed=0, failed=0, input_tokens=0, output_tokens=0)

    def publish(self, outcome: BatchRecord, files: Files) -> None:
        with self._saving:
            self._batches.publish(outcome, files)
            self.batch = outcome

    def check(self) -> None:
        self.require_driving()
        if halt := halt_of(self.batch):
            raise halt

    def require_driving(self) -> None:
        """As `check`, for the steps that a cancelled or expired batch still takes."""
        super().check()

    def _exchange(self, report: JobReport) -> None:
        """Save the counts, and learn of a cancel that any gateway has taken."""
        with self._saving, suppress(StorageError, RedisUnavailableError):
            if self._is_over or self.batch.has_ended:
                return
            if (stored := self._batches.get(report.id)) is None or stored.has_ended:
                raise CancelledError(f"{report.id} was withdrawn, or another driver has ended it.")
            self.batch = batch = replace(self.batch, cancelling_at=stored.cancelling_at)
            self.save(
                # Rows that were not committed run again after a crash. The count does not fall.
                completed=max(batch.completed, self.rows_succeeded()),
                failed=report.failed,
                input_tokens=max(batch.input_tokens, report.prompt_tokens),
                output_tokens=max(batch.output_tokens, report.completion_tokens),
            )

    def _on_cancel(self) -> None:
        """`batchwell cancel` asks through Redis. The store keeps that, as it would a caller's."""
        with self._saving:
            if self.batch.cancelling_at is None and not self.batch.has_ended:
                self.batch = self._batches.cancel(self.batch)

    def _end(self, error: BaseException | None) -> None:
        batch, report = self.batch, self.report
        if not batch.has_ended:
            report.state, report.waiting = "queued", str(error) if error else None
            return
        self.adopt(batch)
        report.state = _JOB_STATES.get(batch.status, "failed")
        expiry = "The batch has expired." if batch.status == "expired" else None
        report.error = str(batch.errors[0]) if batch.errors else expiry
        report.error_summary = batch.errors[0].summary if batch.errors else expiry
