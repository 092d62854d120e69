"""The runs that are open in a predictor process, and the lock around the scheduler and cores."""

import threading
import time
from collections.abc import Callable, Generator, Hashable
from contextlib import suppress

import numpy as np

from batchwell.data.failures import Failure
from batchwell.data.work import Lane
from batchwell.runtime.cores import Cores, Share
from batchwell.runtime.protocol import Failed, Message, Returned, Run, Shrunk
from batchwell.runtime.scheduler import Budget, Scheduler
from batchwell.runtime.work import MicroBatch, RunState


class RunQueue:
    """Any thread may call it. `tell` sends a message to the worker, and must not block."""

    def __init__(self, budget: Budget, cores: Cores, tell: Callable[[Message], object]) -> None:
        self._cores, self._tell = cores, tell
        self._scheduler: Scheduler[RunState] = Scheduler(budget, time.monotonic, cores.bulk_slots)
        self._open: dict[int, RunState] = {}
        self._changed = threading.Condition()
        self._is_draining = False
        self._ended_streams: list[Generator[bytes, None, None]] = []

    def open(self, run: Run, threads: int) -> RunState:
        with self._changed:
            self._cores.threads = threads
            work = self._open[run.ticket] = RunState(run, errors=list(run.errors))
            if self._is_draining:  # The worker sent the run as another thread sent `Drain`.
                self.close(work, Returned(run.ticket))
        return work

    def add(self, work: RunState, key: Hashable) -> None:
        """Queue its prepared rows. They share micro-batches with rows that have an equal key."""
        with self._changed:
            if not work.is_over:
                self._scheduler.add(work, work.run.kind.lane, key, work.costs)
                self._changed.notify_all()

    def add_turn(self, work: RunState, credit: int = 0) -> None:
        """Put a stream at the back of its lane. With no credit left, it waits for its reader."""
        with self._changed:
            work.credit += credit
            work.is_parked = work.credit <= 0
            if work.is_over and work.pieces:
                self._ended_streams.append(work.pieces)
            elif not (work.is_over or work.is_parked):
                self._scheduler.add(work, work.run.kind.lane, work, np.ones(1, np.intp))
            self._changed.notify_all()

    def credit(self, ticket: int, weight: int) -> None:
        with self._changed:
            if work := self._open.get(ticket):
                work.credit += weight
                if work.is_parked:
                    self.add_turn(work)

    def take(self, thread: int, on_idle: Callable[[], object]) -> tuple[MicroBatch, Share]:
        """Wait for the next micro-batch, and the share of the device that it gets."""
        cores, scheduler = self._cores, self._scheduler
        with self._changed:
            while not (cores.has_room(thread) and (self._ended_streams or not scheduler.is_empty)):
                on_idle()
                self._changed.wait()
            micro_batch = scheduler.cut()
            if not scheduler.is_empty:
                self._changed.notify_all()
            runs = [work.run for work, _ in micro_batch]
            for work, _ in micro_batch:
                work.started = work.started or time.monotonic()
            if any(run.is_careful for run in runs):  # It runs alone, so a crash names one row.
                share = cores.take_all()
                self._changed.wait_for(lambda: cores.is_alone(share))
                return micro_batch, share
            is_lone = len(runs) == 1 and runs[0].kind.lane is Lane.INTERACTIVE
            return micro_batch, cores.take(is_lone and scheduler.is_empty)

    def give_back(
        self, micro_batch: MicroBatch, share: Share, seconds: float, too_large: int
    ) -> None:
        """The micro-batch has run. `too_large` is the least size that ran out of memory, or 0."""
        with self._changed:
            self._cores.give_back(share)
            if micro_batch and micro_batch[0][0].run.kind.lane is Lane.BULK:
                self._scheduler.end_bulk(seconds, share.part)
            if too_large:
                self._tell(Shrunk(self._scheduler.shrink(too_large // 2)))
            self._changed.notify_all()

    def count_off(self, work: RunState, rows: int) -> bool:
        """So many of its rows have an output or an error. True if they were the last."""
        with self._changed:
            work.rows_left -= rows
            return not work.rows_left

    def is_alone(self, work: RunState) -> bool:
        return self._open.keys() == {work.run.ticket}

    def close_ended_streams(self) -> None:
        """Call it on the model's thread: a generator should end on the thread where it ran."""
        while self._ended_streams:
            with suppress(Exception):  # Its caller has gone.
                self._ended_streams.pop().close()

    def drop(self, ticket: int) -> None:
        if work := self._open.get(ticket):
            self.close(work)

    def drain(self) -> None:
        """Hand back the work that the model has not begun."""
        with self._changed:
            self._is_draining = True
            for work in [work for work in self._open.values() if work.started is None]:
                self.close(work, Returned(work.run.ticket))

    def fail(self, work: RunState, failure: Failure) -> None:
        self.close(work, Failed(work.run.ticket, failure))

    def close(self, work: RunState, reply: Message | None = None) -> bool:
        """False if it was closed already."""
        with self._changed:
            work.is_over = True
            self._scheduler.drop(work)
            if work.pieces:
                self.add_turn(work)
            was_open = self._open.pop(work.run.ticket, None) is not None
        if was_open and reply:
            self._tell(reply)
        return was_open
