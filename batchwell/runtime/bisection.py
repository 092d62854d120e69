"""Runs rows through the predictor, and halves a batch that fails until it finds the bad rows."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from batchwell.data import batches, failures
from batchwell.data.batches import Batch, Indices
from batchwell.data.failures import Failure, Fields, RowError
from batchwell.errors import BatchwellError, InputError, PredictorError, StorageError
from batchwell.runtime.calls import Calls
from batchwell.runtime.device_errors import is_out_of_memory
from batchwell.runtime.model import LoadedModel, OutputError, describe
from batchwell.runtime.protocol import Run
from batchwell.runtime.scheduler import Numbers
from batchwell.runtime.work import MicroBatch, RunState, cost, halves

# After this many bad rows and no good one, a few spread over the batch decide whether to go on.
_DOUBT_AFTER_ROWS = 16
_PROBED_ROWS = 8
_TOO_LATE = Failure("DeadlineError", "The deadline passed before the work was done.", Fields())

_Retry = Callable[[RunState, Indices], Any]


class Bisection:
    """`on_rows` is told how many more of a run's rows are settled, and `fail` ends a run."""

    def __init__(
        self,
        model: LoadedModel,
        calls: Calls,
        on_rows: Callable[[RunState, int], None],
        fail: Callable[[RunState, Failure], None],
    ) -> None:
        self._model, self._calls, self._on_rows, self._fail = model, calls, on_rows, fail

    def prepare(self, work: RunState) -> None:
        """Replace its rows with the prepared ones, less those that cannot be prepared."""
        parts = list(self._prepared(work, work.batch, work.places))
        work.places = np.concatenate([work.places[:0], *(places for places, _, _ in parts)])
        if parts:
            work.batch = batches.join([batch for _, batch, _ in parts])
            work.costs = np.concatenate([costs for _, _, costs in parts])

    def predict(self, micro_batch: MicroBatch) -> list[int]:
        """Give each row an output or an error. Returns the sizes that ran out of memory."""
        if not (
            micro_batch := [(work, rows) for work, rows in micro_batch if self.is_wanted(work)]
        ):
            return []
        work, rows = micro_batch[0]
        if not work.run.rows:
            self._predict_no_rows(work)
            return []
        try:
            self._hand_out(micro_batch, self._calls.predict(micro_batch))
            return []
        except Exception as error:
            given = [(batches.take(each.batch, some), each.params) for each, some in micro_batch]
            is_alone, is_too_large = len(micro_batch) == 1, is_out_of_memory(error, given)
            if is_alone and isinstance(error, OutputError):
                self._fail(work, Failure.of(error))
                return []
            if is_alone and len(rows) == 1:
                self._row_failed(work, int(work.places[rows[0]]), error, self._predict_alone)
                self._on_rows(work, 1)
                # One row that is too large alone says nothing of the budget, and counts as 0.
                return [0] if is_too_large else []
        # Outside the handler, whose traceback would keep the failed call's tensors alive.
        sizes = [size for half in halves(micro_batch) for size in self.predict(half)]
        return [*sizes, cost(micro_batch, self._model.budget.is_padded)] if is_too_large else sizes

    def is_wanted(self, work: RunState) -> bool:
        if work.run.deadline is not None and time.monotonic() > work.run.deadline:
            self._fail(work, _TOO_LATE)
        return not work.is_over

    def _prepared(
        self, work: RunState, batch: Batch, places: Indices
    ) -> Iterator[tuple[Indices, Batch, Numbers]]:
        if work.is_over or not len(places):
            return
        try:
            yield places, *self._calls.prepare(work, batch, places)
            return
        except (OutputError, StorageError):  # No one row is to blame.
            raise
        except Exception as error:
            if len(places) == 1:
                self._row_failed(work, int(places[0]), error, self._prepare_alone)
                return
        for half in (slice(len(places) // 2), slice(len(places) // 2, None)):
            yield from self._prepared(work, batches.take(batch, half), places[half])

    def _predict_no_rows(self, work: RunState) -> None:
        nothing = [(work, work.places)]
        try:
            work.batch, _ = self._calls.prepare(work, work.batch, work.places)
            self._hand_out(nothing, self._calls.predict(nothing))
        except Exception:
            # Few predictors are written for no rows, and the answer is plain without them.
            self._hand_out(nothing, [])

    def _hand_out(self, micro_batch: MicroBatch, outputs: Batch) -> None:
        start = 0
        for work, rows in micro_batch:
            # A copy, as the predictor may write its next outputs to the same buffer.
            work.outputs.append((rows, batches.take(outputs, np.arange(start, start + len(rows)))))
            start += len(rows)
            self._on_rows(work, len(rows))

    def fail_row(self, work: RunState, place: int, cause: BaseException) -> BatchwellError:
        """Note a row's error, which ends the run if its caller wants no partial result."""
        kind, run = InputError if isinstance(cause, InputError) else PredictorError, work.run
        lead, row = f"Model {self._model.name!r} failed", run.first_row + place
        traceback = None
        if cause.__traceback__:  # The runtime's own verdict on a row, never raised, has none.
            self._calls.log(cause)
            traceback = work.tracebacks.of(cause) if kind is PredictorError else None
        error = failures.on_row(kind, lead, row, describe(cause), cause, traceback)
        work.errors.append(RowError.of(error))
        if not run.is_partial:
            self._fail(work, Failure.of(error))
        return error

    def _row_failed(self, work: RunState, place: int, cause: Exception, retry: _Retry) -> None:
        error = self.fail_row(work, place, cause)
        if work.run.is_partial and _is_in_doubt(work) and not _any_row_works(work, retry):
            self._fail(work, Failure.of(every_row_failed(error)))

    def _prepare_alone(self, work: RunState, row: Indices) -> Any:
        return self._calls.prepare(work, batches.take(work.batch, row), work.places[row])

    def _predict_alone(self, work: RunState, row: Indices) -> Any:
        return self._calls.predict([(work, row)])


def may_give_up(run: Run) -> bool:
    """Only at the start of a batch. Bad rows further on are what `partial` is for."""
    return not run.kind.tries_every_row and run.first_row == 0 and run.rows > 2 * _DOUBT_AFTER_ROWS


def every_row_failed(error: BatchwellError) -> BatchwellError:
    return failures.prefixed("Every row that was tried has failed. ", error)


def _is_in_doubt(work: RunState) -> bool:
    return may_give_up(work.run) and len(work.errors) == _DOUBT_AFTER_ROWS and not work.outputs


def _any_row_works(work: RunState, retry: _Retry) -> bool:
    for row in np.linspace(len(work.places) - 1, 0, _PROBED_ROWS, dtype=np.intp):
        try:
            retry(work, np.array([row]))
        except Exception:
            continue
        return True
    return False
