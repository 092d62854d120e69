"""Calls the predictor, and announces each call, so the worker knows what a crash interrupted."""

import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager
from typing import Any, Literal

from msgspec.structs import replace

from batchwell.data import batches, wire
from batchwell.data.batches import Batch, Indices
from batchwell.data.work import WorkKind
from batchwell.errors import InputError
from batchwell.runtime import tracebacks
from batchwell.runtime.cores import Share
from batchwell.runtime.device_errors import is_device_fault, is_out_of_memory
from batchwell.runtime.model import LoadedModel, OutputError, describe
from batchwell.runtime.protocol import Began, Broke, Ended, Piece, Pipe, Raised
from batchwell.runtime.rate_limit import RateLimit
from batchwell.runtime.scheduler import Numbers
from batchwell.runtime.work import MicroBatch, RunState, cost
from batchwell.system import progress
from batchwell.system.processes import exit_now

_TURN_S = 0.005
_ANNOUNCE_AGAIN_S = 0.25


class Calls:
    def __init__(self, model: LoadedModel, pipe: Pipe, rate_limit: RateLimit) -> None:
        self._model, self._pipe, self._rate_limit = model, pipe, rate_limit
        self._numbers = itertools.count()
        self._this_thread = threading.local()
        self._logged = tracebacks.Logged()
        torch = sys.modules.get("torch")
        self.own_threads: int = torch.get_num_threads() if torch else 0
        """The number of threads that torch started with."""

    def use(self, share: Share) -> None:
        """Give this thread's next calls that share of the device."""
        self._this_thread.part = share.part
        torch = sys.modules.get("torch")
        # Setting the number that torch has already is not free: its later calls spend longer in
        # the kernel.
        if torch and share.threads and share.threads != torch.get_num_threads():
            torch.set_num_threads(share.threads)

    def prepare(self, work: RunState, batch: Batch, places: Indices) -> tuple[Batch, Numbers]:
        if self._model.is_quick_to_prepare:
            return self._prepare(work, batch, places, [])
        with self._announced([(work, places)], "prepare", batch) as given:
            return self._prepare(work, batch, places, given)

    def predict(self, micro_batch: MicroBatch) -> Batch:
        first, first_rows = micro_batch[0]
        batch = batches.join([batches.take(work.batch, rows) for work, rows in micro_batch])
        places = [(work, work.places[rows]) for work, rows in micro_batch]
        self._await_turn(places)
        with self._announced(places, "predict", batch, *self._tokens(micro_batch)) as given:
            if first.run.is_careful:
                batch, _ = self._prepare(first, batch, first.places[first_rows], given)
            return self._model.predict(batch, first.params)

    async def predict_row(
        self, work: RunState, row: Indices, share: Share, on_report: Callable[[], object]
    ) -> Batch | None:
        """A batch of the one output, or None for a stream.

        A stream's row needs no credit, as its pieces are no more than its output would be.
        """
        batch, place = batches.take(work.batch, row), work.places[row]
        with self._announced(
            [(work, place)], "predict", batch, part=share.part, on_report=on_report
        ) as given:
            if work.run.is_careful:
                batch, _ = self._prepare(work, batch, place, given)
            (value,) = batches.rows(batch)
            if work.run.kind is not WorkKind.STREAM:
                return await self._model.predict_row(value, work.params)
            async with aclosing(self._model.stream_row(value, int(place[0]), work.params)) as made:
                async for piece in made:
                    self._pipe.send(Piece(work.run.ticket), [piece])
        return None

    def stream(self, work: RunState, credit: int) -> int | None:
        """Take one short turn. Returns the weight of its pieces, or None at the end."""
        if work.pieces is None:
            self._await_turn([(work, work.places)])
            work.pieces = self._model.stream(work.batch, work.params)
        spent, ends = 0, time.monotonic() + _TURN_S
        with self._announced([(work, work.places)], "stream", work.batch):
            for piece in work.pieces:
                self._pipe.send(Piece(work.run.ticket), [piece])
                if (spent := spent + wire.weight(piece)) >= credit or time.monotonic() > ends:
                    return spent
        return None

    def log(self, error: BaseException) -> None:
        """Have the worker log where the predictor raised, unless it has lately done so."""
        if not isinstance(error, InputError | OutputError) and self._logged.add(error):
            self._pipe.send(Raised(tracebacks.outline(error)))

    def _await_turn(self, places: MicroBatch) -> None:
        self._rate_limit.wait_for(sum(len(rows) for _, rows in places))
        _require_wanted(places)  # The wait may have been long.

    def _prepare(
        self, work: RunState, batch: Batch, places: Indices, given: list[Any]
    ) -> tuple[Batch, Numbers]:
        given.append(batch := self._model.read(batch))
        prepared, costs = self._model.prepare(batch, work.params)
        truncated = places[self._model.truncated(prepared)] + work.run.first_row
        work.truncated.update(truncated.tolist())
        return prepared, costs

    def _tokens(self, micro_batch: MicroBatch) -> tuple[int, int]:
        """All that the model is given, and how many of them are padding."""
        run = micro_batch[0][0].run
        if run.is_careful or not run.rows:  # Its costs are made up.
            return 0, 0
        own = cost(micro_batch, is_padded=False)
        given = cost(micro_batch, is_padded=True) if self._model.budget.is_padded else own
        return given, given - own

    def _announcer(
        self, began: Began, places: MicroBatch, on_report: Callable[[], object]
    ) -> Callable[[str | None], None]:
        """For a long call that reports progress. Each announcement starts its `timeout_s` again."""
        last = time.monotonic()

        def announce(waiting: str | None) -> None:
            nonlocal last, began
            _require_wanted(places)
            on_report()
            if time.monotonic() - last > _ANNOUNCE_AGAIN_S or waiting != began.waiting:
                last, began = time.monotonic(), replace(began, waiting=waiting)
                self._pipe.send(began)

        return announce

    @contextmanager
    def _announced(
        self,
        places: MicroBatch,
        hook: Literal["prepare", "predict", "stream"],
        batch: Batch,
        tokens: int = 0,
        padding: int = 0,
        part: float | None = None,
        on_report: Callable[[], object] = lambda: None,
    ) -> Iterator[list[Any]]:
        """Yields a list of all that the predictor is given, which its error may quote."""
        number, size = next(self._numbers), sum(len(rows) for _, rows in places)
        row = int(places[0][1][0]) if size == 1 else None
        tickets = [work.run.ticket for work, _ in places]
        self._pipe.send(began := Began(number, tickets, row, hook == "prepare"))
        started, given = time.monotonic(), [batch, places[0][0].params]
        reset = progress.listener.set(self._announcer(began, places, on_report))
        try:
            yield given
        except BaseException as error:
            if hook == "predict" and not (self._model.slots or isinstance(error, Exception)):
                raise  # As `sys.exit` does, it ends the process. The open call names the row.
            if is_device_fault(error, given):
                self._pipe.send(Broke(describe(error), tracebacks.outline(error)))
                exit_now(1)
            # Even if its rows then succeed in smaller batches, as no caller would learn of it.
            if size and isinstance(error, Exception) and not is_out_of_memory(error, given):
                self.log(error)
            self._pipe.send(Ended(number, 0, 0.0))
            raise
        finally:
            progress.listener.reset(reset)
        seconds, part = time.monotonic() - started, part or getattr(self._this_thread, "part", 1)
        for work, _ in () if hook == "prepare" else places:
            work.add_model_time(started, started + seconds)
        rows, prepared = (size if hook == name else 0 for name in ("predict", "prepare"))
        ended = Ended(number, rows, seconds * part, prepared, part, tokens, padding)
        self._pipe.send(ended, can_wait=hook == "predict" and not self._model.slots)


def _require_wanted(places: MicroBatch) -> None:
    if all(work.is_over for work, _ in places):
        raise InputError("Nobody waits for these rows any more.")
