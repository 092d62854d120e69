"""The engine for a predictor with `predict_row`. Each row is a task, and starts as another ends.

Rows are prepared, scheduled and answered as for any predictor. A micro-batch here is one row, and
many are in the model at once.
"""

import asyncio
import time
from dataclasses import dataclass, field
from functools import partial

from batchwell.data.batches import Indices
from batchwell.data.failures import Failure, Fields, QuotaError
from batchwell.data.work import Lane
from batchwell.errors import ConfigError, PredictorError
from batchwell.runtime.cores import Share
from batchwell.runtime.engine import Engine
from batchwell.runtime.model import LoadedModel, describe
from batchwell.runtime.protocol import AllBegun, Pipe
from batchwell.runtime.work import RunState
from batchwell.system import allotment
from batchwell.system.threads import Essential

_WATCH_EVERY_S = 0.05


@dataclass(eq=False)
class _Flight:
    work: RunState
    row: Indices
    share: Share
    began: float = field(default_factory=time.monotonic)
    heard: float = field(default_factory=time.monotonic)
    is_stopped: bool = False


class RowEngine(Engine):
    _streams_take_turns = False

    def __init__(self, model: LoadedModel, pipe: Pipe) -> None:
        super().__init__(model, pipe)
        self._loop = model.event_loop.loop
        self._flights: dict[_Flight, asyncio.Task[None]] = {}
        self._is_flying = asyncio.Event()
        self._last_heard = 0.0

    def run(self) -> None:
        Essential(self.serve, 0).start()
        self._loop.run_until_complete(self._watch())

    def serve(self, thread: int) -> None:
        while True:
            ((work, row),), share = self.queue.take(thread, on_idle=self._flush)
            self.rate_limit.wait_for(min(work.run.rows, 1))
            self._loop.call_soon_threadsafe(self._start, _Flight(work, row, share))
            work.rows_begun += 1
            if work.rows_begun == len(work.places):
                self._tell(AllBegun(work.run.ticket))

    def _start(self, flight: _Flight) -> None:
        task = self._flights[flight] = self._loop.create_task(self._fly(flight))
        task.add_done_callback(partial(self._land, flight))
        self._is_flying.set()

    async def _fly(self, flight: _Flight) -> None:
        work, row, share = flight.work, flight.row, flight.share
        if not (work.run.rows and self._rows.is_wanted(work)):
            self._count_off(work, min(work.run.rows, 1))
            return
        allotment.current.set(
            allotment.Allotment(work.run.kind.lane is Lane.INTERACTIVE, share.threads)
        )
        try:
            outputs = await self._calls.predict_row(work, row, share, partial(self._hear, flight))
        except QuotaError as error:
            message = f"Model {self._model.name!r}: {describe(error)}"
            fields = Fields(cause_type=QuotaError.__name__)
            self.queue.fail(work, Failure(ConfigError.__name__, message, fields))
        except BaseException as error:  # A cancel too, and `sys.exit`.
            if not work.is_over:
                cause = self._overdue() if flight.is_stopped else error
                self._guarded(work, self._rows.fail_row, int(work.places[row[0]]), cause)
        else:
            self._hear(flight)
            if outputs is not None:
                work.outputs.append((row, outputs))
        self._count_off(work, 1)

    def _land(self, flight: _Flight, task: asyncio.Task[None]) -> None:
        del self._flights[flight]
        if not task.cancelled():
            self._guarded(flight.work, lambda _: task.result())
        seconds = time.monotonic() - flight.began
        self.queue.give_back([(flight.work, flight.row)], flight.share, seconds, too_large=0)

    def _hear(self, flight: _Flight) -> None:
        flight.heard = self._last_heard = time.monotonic()

    async def _watch(self) -> None:
        """Stop the rows that nobody wants any more, and those that hang while others get on.

        If none gets on, the fault may be the process's, and the worker replaces it.
        """
        timeout_s = self._model.timeout_s
        while True:
            if not self._flights:
                self._is_flying.clear()
                await self._is_flying.wait()
            await asyncio.sleep(_WATCH_EVERY_S)
            now = time.monotonic()
            is_sound = now - self._last_heard < timeout_s / 2
            for flight, task in self._flights.items():
                hangs = is_sound and now - flight.heard > timeout_s
                if not flight.is_stopped and (hangs or not self._rows.is_wanted(flight.work)):
                    flight.is_stopped = True
                    task.cancel()

    def _overdue(self) -> PredictorError:
        return PredictorError(
            f"it gave no answer within its timeout_s of {self._model.timeout_s:g}."
        )
