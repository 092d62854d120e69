"""Moves each run through four stages, on their own threads: prepare, schedule, predict, reply."""

import os
import time
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from batchwell.data import batches, failures, text_limit, unsendable, wire
from batchwell.data.batches import Batch
from batchwell.data.failures import Failure, Fields
from batchwell.data.work import Lane, WorkKind
from batchwell.errors import BatchwellError, InputError, PredictorError, WireError
from batchwell.runtime import tracebacks
from batchwell.runtime.bisection import Bisection, every_row_failed, may_give_up
from batchwell.runtime.calls import Calls
from batchwell.runtime.model import LoadedModel, OutputError, describe
from batchwell.runtime.protocol import Done, Message, Pipe, Run
from batchwell.runtime.rate_limit import RateLimit
from batchwell.runtime.run_queue import RunQueue
from batchwell.runtime.work import MicroBatch, RunState
from batchwell.system.threads import Essential

_PREPARE_THREADS = min(8, os.cpu_count() or 1)


class Engine:
    _streams_take_turns = True

    def __init__(self, model: LoadedModel, pipe: Pipe) -> None:
        self.rate_limit = RateLimit(model.max_rows_per_s, pipe)
        self._model, self._pipe, self._calls = model, pipe, Calls(model, pipe, self.rate_limit)
        # A pool for each lane, so that a request is never prepared behind a job.
        self._preparers = {lane: ThreadPoolExecutor(_PREPARE_THREADS) for lane in Lane}
        self._replier = ThreadPoolExecutor(1)
        self.queue = RunQueue(model.budget, model.cores, self._tell)
        self._rows = Bisection(model, self._calls, self._count_off, self.queue.fail)

    def accept(self, run: Run, body: wire.Buffer) -> None:
        if (work := self.queue.open(run, run.threads or self._calls.own_threads)).is_over:
            return
        if self._model.is_quick_to_prepare:
            self._guarded(work, self._prepare, body)
        else:
            self._preparers[run.kind.lane].submit(self._guarded, work, self._prepare, body)

    def run(self) -> None:
        """Serve for ever. Call it on the thread that loaded the model."""
        for number in range(1, self._model.cores.most_at_once):
            Essential(self.serve, number).start()
        self.serve(0)

    def serve(self, thread: int) -> None:
        """Keep the model busy, for ever. A predictor that does not overlap has one such thread."""
        while True:
            micro_batch, share = self.queue.take(thread, on_idle=self._flush)
            started = time.monotonic()
            self.queue.close_ended_streams()
            self._calls.use(share)
            too_large = min(self._predict(micro_batch), default=0)
            self.queue.give_back(micro_batch, share, time.monotonic() - started, too_large)

    def _prepare(self, work: RunState, body: wire.Buffer) -> None:
        run, is_stream = work.run, work.run.kind is WorkKind.STREAM
        work.params = wire.loads(run.params)
        if run.kind is WorkKind.SECTION and work.params.pop(text_limit.PARAM, None):
            work.outputs.append((np.arange(1), [self._model.text_limit(work.params)]))
            self._reply(work)
            return
        self._model.check(work.params, is_stream)
        work.batch = batches.as_batch(wire.loads(body))
        if batches.count(work.batch) != run.rows:
            raise WireError("A message is damaged: it does not hold the rows that it claims.")
        work.places, unsent = unsendable.separate(work.batch, run.first_row)
        for error in unsent:
            work.add_error(error)
        if work.errors:  # These rows could not be sent, or have crashed an earlier process.
            work.places = np.setdiff1d(work.places, [e.row - run.first_row for e in work.errors])
            work.batch = batches.take(work.batch, work.places)
        if is_stream and self._streams_take_turns:
            self._rows.prepare(work)
            self.queue.add_turn(work)
            return
        if run.is_careful or not run.rows:
            # Each row costs a whole budget, and so runs alone. An empty batch runs too, for the
            # model to give its answer a shape.
            key: Hashable = work
            work.costs = np.full(max(len(work.places), 1), self._model.budget.tokens)
        else:
            self._rows.prepare(work)
            key = (run.params, batches.form(work.batch))
        work.rows_left = len(work.places)
        if run.rows and not work.rows_left:
            self._count_off(work, 0)
        else:
            self.queue.add(work, key)

    def _predict(self, micro_batch: MicroBatch) -> list[int]:
        if not micro_batch or (first := micro_batch[0][0]).run.kind is not WorkKind.STREAM:
            return self._rows.predict(micro_batch)
        if self._rows.is_wanted(first):
            self._guarded(first, self._stream_turn)
        return []

    def _stream_turn(self, work: RunState) -> None:
        if (spent := self._calls.stream(work, work.credit)) is None:
            self._replier.submit(self._guarded, work, self._reply)
        else:
            self.queue.add_turn(work, -spent)

    def _count_off(self, work: RunState, rows: int) -> None:
        if not self.queue.count_off(work, rows):
            return
        if work.run.kind is WorkKind.REQUEST and self.queue.is_alone(work):
            self._guarded(work, self._reply)  # Nothing waits for this thread, so none is woken.
        else:
            self._replier.submit(self._guarded, work, self._reply)

    def _reply(self, work: RunState) -> None:
        outputs = work.in_order()
        try:
            body = wire.buffers(outputs)
        except InputError:
            body = wire.buffers(self._without_unsendable(work, outputs))
        if self.queue.close(work):
            errors = failures.packed(sorted(work.errors, key=lambda error: error.row))
            truncated = sorted(work.truncated - {error.row for error in errors})
            self._pipe.send(
                Done(work.run.ticket, errors, truncated, work.started, work.model_s), body
            )

    def _without_unsendable(self, work: RunState, outputs: Batch) -> Batch:
        """Fail each row whose output cannot be encoded."""
        lead = f"Model {self._model.name!r} gave a bad output"
        try:
            bad = dict(unsendable.find(outputs, wire.buffers))
        except InputError as error:
            raise OutputError(f"{lead}. {error}") from None
        places = work.places[np.sort(np.concatenate([rows for rows, _ in work.outputs]))]
        for index, cause in bad.items():
            row = work.run.first_row + int(places[index])
            work.add_error(failed := failures.on_row(OutputError, lead, row, str(cause)))
            if len(bad) == work.run.rows and may_give_up(work.run):
                raise every_row_failed(failed)
        return batches.take(outputs, np.delete(np.arange(len(places)), list(bad)))

    def _tell(self, message: Message) -> None:
        self._replier.submit(self._pipe.send, message)

    def _flush(self) -> None:
        if self._pipe.has_unsent:
            self._replier.submit(self._pipe.flush)

    def _guarded(self, work: RunState, stage: Callable[..., object], *arguments: Any) -> None:
        """Whatever goes wrong in a stage ends the run, with an error for its caller."""
        try:
            stage(work, *arguments)
        except BatchwellError as error:
            self.queue.fail(work, Failure.of(error))
        except BaseException as cause:
            failed = PredictorError(f"Model {self._model.name!r}: {describe(cause)}")
            self._calls.log(cause)
            fields = Fields.caused_by(cause, tracebacks.whole(cause))
            self.queue.fail(work, Failure.of(fields.put_on(failed)))
