"""Moves rows through one model: prepare (threads), schedule, predict, finish (a thread)."""

import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from batchwell import batches, wire
from batchwell.batches import Batch, Indices
from batchwell.errors import BatchwellError, InputError, PredictorError
from batchwell.runtime.model import Model, OutputError, describe
from batchwell.runtime.protocol import Done, Failed, Pipe, Ran, Run
from batchwell.runtime.scheduler import Lane, Numbers, Scheduler

_PREPARE_THREADS = min(8, os.cpu_count() or 1)


@dataclass(eq=False)
class _Work:
    """One request or chunk."""

    run: Run
    params: dict[str, Any] = field(default_factory=dict)
    batch: Batch = field(default_factory=list)
    rows_left: int = 0
    outputs: list[tuple[Indices, Batch]] = field(default_factory=list)
    has_failed: bool = False


_MicroBatch = list[tuple[_Work, Indices]]


class Engine:
    def __init__(self, model: Model, pipe: Pipe) -> None:
        self._model, self._pipe = model, pipe
        self._scheduler: Scheduler[_Work] = Scheduler(model.budget, time.monotonic)
        self._has_rows = threading.Condition()
        # A pool for each lane, so that a request is never prepared behind a job.
        self._preparers = {lane: ThreadPoolExecutor(_PREPARE_THREADS) for lane in Lane}
        self._finisher = ThreadPoolExecutor(1)
        self._threads: int | None = None
        self._threads_in_use: int | None = None

    def accept(self, run: Run, body: wire.Buffer) -> None:
        self._threads = run.threads
        work = _Work(run)
        if self._model.is_quick_to_prepare:
            self._guarded(work, self._admit, body)
        else:
            self._preparers[run.lane].submit(self._guarded, work, self._admit, body)

    def serve(self) -> None:
        """Keep the model busy, on the calling thread, for ever."""
        while True:
            with self._has_rows:
                micro_batch = self._has_rows.wait_for(self._scheduler.cut)
            self._share_cores()
            self._run(micro_batch)

    def _admit(self, work: _Work, body: wire.Buffer) -> None:
        work.params = wire.loads(work.run.params)
        self._model.check(work.params)
        sent = wire.loads(body)
        work.rows_left = batches.count(sent)
        if work.rows_left:
            work.batch, costs = self._prepare(work, sent, 0)
        else:
            # It takes a turn all the same, for the model to give its empty answer a shape.
            work.batch, costs = sent, np.ones(1, np.intp)
        key = (work.run.params, batches.form(work.batch)) if work.rows_left else work
        with self._has_rows:
            self._scheduler.add(work, work.run.lane, key, costs)
            self._has_rows.notify()

    def _prepare(self, work: _Work, batch: Batch, start: int) -> tuple[Batch, Numbers]:
        try:
            return self._model.prepare(batch, work.params)
        except OutputError:
            raise
        except Exception as error:
            rows = batches.count(batch)
            if rows == 1:
                raise self._blame(work, start, error) from None
        half = rows // 2
        left = self._prepare(work, batches.take(batch, slice(half)), start)
        right = self._prepare(work, batches.take(batch, slice(half, rows)), start + half)
        return batches.join([left[0], right[0]]), np.concatenate([left[1], right[1]])

    def _run(self, micro_batch: _MicroBatch) -> None:
        """Run the rows. If the model raises, halve them until the row at fault stands alone."""
        micro_batch = [(work, rows) for work, rows in micro_batch if not work.has_failed]
        if not micro_batch:
            return
        work, rows = micro_batch[0]
        if not work.rows_left:
            self._run_empty(work)
            return
        try:
            self._predict(micro_batch)
            return
        except Exception as error:
            is_alone = len(micro_batch) == 1
            if is_alone and isinstance(error, OutputError):
                self._fail(work, error)
                return
            if is_alone and len(rows) == 1:
                self._fail(work, self._blame(work, int(rows[0]), error))
                return
        # Outside the handler, whose traceback would keep the failed call's tensors alive.
        for half in _halves(micro_batch):
            self._run(half)

    def _predict(self, micro_batch: _MicroBatch) -> None:
        batch = batches.join([batches.take(work.batch, rows) for work, rows in micro_batch])
        size, started = batches.count(batch), time.monotonic()
        outputs = self._model.predict(batch, micro_batch[0][0].params)
        self._finisher.submit(self._pipe.send, Ran(size, time.monotonic() - started))
        start = 0
        for work, rows in micro_batch:
            # A copy, as the predictor may write its next outputs to the same buffer.
            work.outputs.append((rows, batches.take(outputs, np.arange(start, start + len(rows)))))
            start += len(rows)
            work.rows_left -= len(rows)
            if not work.rows_left:
                self._finisher.submit(self._guarded, work, self._finish)

    def _run_empty(self, work: _Work) -> None:
        try:
            outputs = self._model.predict(
                self._model.prepare(work.batch, work.params)[0], work.params
            )
        except Exception:
            # Few predictors are written for no rows, and the answer is plain without them.
            outputs = []
        work.outputs.append((np.arange(0), outputs))
        self._finisher.submit(self._guarded, work, self._finish)

    def _finish(self, work: _Work) -> None:
        places = np.concatenate([rows for rows, _ in work.outputs])
        outputs = batches.join([outputs for _, outputs in work.outputs])
        if (np.diff(places) < 0).any():
            outputs = batches.take(outputs, np.argsort(places))
        try:
            body = wire.dumps(outputs)
        except InputError as error:
            raise OutputError(f"Model {self._model.name!r} gave a bad output. {error}") from None
        self._pipe.send(Done(work.run.ticket), [body])

    def _guarded(self, work: _Work, step: Callable[..., None], *arguments: Any) -> None:
        """Whatever goes wrong in a step, its caller hears of it."""
        try:
            step(work, *arguments)
        except BatchwellError as error:
            self._fail(work, error)
        except BaseException as error:
            self._fail(work, PredictorError(f"Model {self._model.name!r}: {describe(error)}"))

    def _blame(self, work: _Work, row: int, error: Exception) -> BatchwellError:
        kind = InputError if isinstance(error, InputError) else PredictorError
        row += work.run.first_row
        return kind(f"Model {self._model.name!r} failed on row {row}: {describe(error)}")

    def _fail(self, work: _Work, error: BatchwellError) -> None:
        work.has_failed = True
        with self._has_rows:
            self._scheduler.drop(work)
        # A predictor's own subclass exists only in this process.
        kind = next(k for k in type(error).__mro__ if k.__module__ == BatchwellError.__module__)
        message = str(error).encode(errors="backslashreplace").decode()
        self._finisher.submit(self._pipe.send, Failed(work.run.ticket, kind.__name__, message))

    def _share_cores(self) -> None:
        torch = sys.modules.get("torch")
        if torch and self._threads and self._threads != self._threads_in_use:
            self._threads_in_use = self._threads
            torch.set_num_threads(self._threads_in_use)


def _halves(micro_batch: _MicroBatch) -> list[_MicroBatch]:
    """Split between callers first, so that the innocent ones are done soonest."""
    if len(micro_batch) > 1:
        middle = len(micro_batch) // 2
        return [micro_batch[:middle], micro_batch[middle:]]
    work, rows = micro_batch[0]
    return [[(work, half)] for half in np.array_split(np.sort(rows), 2)]
