"""The sliding window of sections in flight. Sections that Redis loses are sent again."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from uuid import uuid4

from batchwell.celery_ext.app import App
from batchwell.errors import (
    BatchwellError,
    LostError,
    OverloadedError,
    RedisUnavailableError,
    ResultTimeoutError,
)
from batchwell.files.arrow.tables import OUTPUT
from batchwell.files.causes import Causes
from batchwell.files.inflight import chunks
from batchwell.files.inflight.outcome import Outcome
from batchwell.files.inflight.pacing import SECTIONS, Pacing
from batchwell.files.inflight.sections import InFlight
from batchwell.files.inflight.workload import Sections
from batchwell.results import job_list
from batchwell.results.handle import Handle
from batchwell.results.waiter import Deadline
from batchwell.store import pins
from batchwell.submit import dispatch

PATIENCE_S = 60.0
"""How long Redis may be unreachable or full before the job stops."""

_LOOK_EVERY_S = 0.5
_MAX_LOSSES = 3


class Halt(BatchwellError):
    """Stops a job for good. The rows in flight are committed, and the unfinished ones fail."""


class Window:
    def __init__(
        self,
        app: App,
        id: str,
        revisions: dict[str, str | None],
        workload: Sections,
        causes: Causes,
        pacing: Pacing,
    ) -> None:
        self._revisions, self._owner = revisions, pins.of_file_job(id)
        self._app, self._store, self._id = app, app.store, id
        self._workload, self._causes, self._pacing = workload, causes, pacing
        self._in_flight: list[InFlight] = []
        self._to_free: list[str] = []
        self._has_input_ended = False
        self.most_rows = 0
        """The most rows that have been sent and not committed, at any one time."""

    def outcomes(self, check: Callable[[], None]) -> Iterator[Outcome]:
        """Yield in input order. Commit each before asking for the next. `check` may raise."""
        while found := self._next(check):
            section = found.section
            nbytes = section.nbytes + found.table[OUTPUT].nbytes
            self._pacing.observe(max(section.rows, len(section.sent)), nbytes)
            yield found
            self._drop(self._in_flight.pop(0))

    def rows_done(self) -> int:
        """The rows in flight that have their outputs. Any thread may call this."""
        return sum(entry.rows_done() for entry in list(self._in_flight))

    def rows_succeeded(self, first_row: int) -> int:
        """Those of them, from this one on, that have not failed. Any thread may call this."""
        entries = [entry for entry in list(self._in_flight) if entry.section.first_row >= first_row]
        return sum(entry.rows_succeeded() for entry in entries)

    def as_they_stand(self, halt: Halt) -> Iterator[Outcome]:
        """The sections in flight, without waiting. `halt` is the error of the unfinished rows."""
        with suppress(RedisUnavailableError, LostError):
            for entry in self._in_flight:
                result = entry.result_so_far(halt)
                yield self._workload.outcome(entry.section, result, self._causes)

    def close(self) -> None:
        for entry in self._in_flight:
            self._drop(entry)
        with suppress(RedisUnavailableError):  # Unfreed sections expire in time.
            self._free_dropped()

    def _next(self, check: Callable[[], None]) -> Outcome | None:
        patience, losses = Deadline(PATIENCE_S), 0
        while True:
            check()
            try:
                self._fill()
                if not self._in_flight:
                    return None
                section, job = self._in_flight[0].section, self._in_flight[0].job
                result = job.get(_LOOK_EVERY_S) if job else None
                return self._workload.outcome(section, result, self._causes)
            except ResultTimeoutError:
                patience.restart()
            except (RedisUnavailableError, OverloadedError, LostError) as error:
                losses += isinstance(error, LostError)
                if losses > _MAX_LOSSES or patience.has_passed:
                    raise
                if not isinstance(error, RedisUnavailableError):
                    for entry in self._in_flight:
                        self._drop(entry)
                time.sleep(_LOOK_EVERY_S)

    def _fill(self) -> None:
        self._free_dropped()
        for place in range(SECTIONS):
            if place == len(self._in_flight) and not self._read():
                return
            try:
                self._send(self._in_flight[place])
            except OverloadedError:
                if place == 0:
                    raise
                return  # Committing the sections before it makes room.

    def _read(self) -> bool:
        held = sum(entry.section.rows for entry in self._in_flight)
        if self._has_input_ended or held >= ((most := self._pacing.window) or math.inf):
            return False
        left = sum(len(f.section.sent) - f.inputs_done() for f in self._in_flight[-1:])
        cluster = self._store.cluster()
        size = self._pacing.next_size(cluster, left, self._store.memory.limit(cluster.terms))
        rows = min(size.rows, most - held) if most else size.rows
        if (section := self._workload.take(rows, size.nbytes)) is None:
            self._has_input_ended = True
            return False
        # Rows that are larger than those before them make a shorter section, and so shorter chunks.
        share = max(section.rows, len(section.sent)) / rows if section.nbytes >= size.nbytes else 1
        self._in_flight.append(InFlight(section, max(int(size.chunk_rows * min(share, 1)), 1)))
        self.most_rows = max(self.most_rows, held + section.rows)
        return True

    def _send(self, entry: InFlight) -> None:
        section, size = entry.section, entry.chunk_rows
        if entry.job or not (rows := len(section.sent)):
            return
        id = f"{self._id}.{section.first_row}.{uuid4().hex[:8]}"
        self._to_free.append(id)  # So that a send that fails halfway is freed.
        self._store.reports.add_section(self._id, id, self._store.cluster().terms.retention_s)
        for model, revision in self._revisions.items():  # Each time, as Redis may have lost them.
            self._store.pins.settle(self._owner, model, revision)
        dispatch.send_section(
            self._app,
            id,
            chunks.encode(section.inputs, rows, size),
            rows=rows,
            chunk_rows=size,
            model=self._pacing.model,
            params=self._workload.params,
            owner=self._owner,
        )
        entry.job = Handle(self._app.backend, self._to_free.pop())

    def _drop(self, entry: InFlight) -> None:
        if entry.job:
            self._to_free.append(entry.job.id)
            entry.job = None

    def _free_dropped(self) -> None:
        job_list.free_sections(self._app.backend, self._id, self._to_free)
        self._to_free.clear()
