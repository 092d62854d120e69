"""The thread that runs the model a step at a time, and sends each row's text to its event loop."""

import queue
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

import torch

from batchwell.kinds.autotune.finite import NotFiniteError
from batchwell.kinds.llm.local import sampling
from batchwell.kinds.llm.local.batching import Batcher, Pass
from batchwell.kinds.llm.local.row import Piece, Row
from batchwell.system.threads import Essential

# Every row gets a piece this often while the model works, so that waiting is not taken for a hang.
_HEARTBEAT_S = 0.25


class Engine:
    def __init__(self, batcher: Batcher, precision: str) -> None:
        self._batcher, self._precision = batcher, precision
        self._arrived: queue.SimpleQueue[Row] = queue.SimpleQueue()
        self._dropped: queue.SimpleQueue[Row] = queue.SimpleQueue()
        self._rows: dict[str, Row] = {}
        self._threads, self._last_heartbeat = 0, 0.0
        self._is_poisoned = False
        Essential(self._run).start()

    def add(self, row: Row, threads: int) -> None:
        self._threads = threads
        self._arrived.put(row)

    def drop(self, row: Row) -> None:
        if row.end is None:
            self._dropped.put(row)

    @torch.inference_mode()
    def _run(self) -> None:
        while True:
            if not self._rows:
                self._admit(self._arrived.get())
            if self._threads not in (0, torch.get_num_threads()):
                torch.set_num_threads(self._threads)
            self._admit_arrivals(is_urgent=not all(row.is_live for row in self._rows.values()))
            while not self._dropped.empty():
                row = self._dropped.get()
                row.end = RuntimeError("Nobody waits for it.")  # It may yet have to be admitted.
                self._remove(row)
            if self._is_poisoned:
                self._start_afresh()
            if self._rows:
                if not (scheduled := self._batcher.schedule()):
                    raise RuntimeError(f"None of {len(self._rows)} rows could be scheduled.")
                self._step(scheduled, any(not self._rows[id].is_live for id in scheduled.ids))

    def _admit(self, row: Row) -> None:
        if row.end is None:
            self._rows[row.id] = row
            self._batcher.add(row.id, row.prompt + row.answer, row.is_live)

    def _remove(self, row: Row) -> None:
        if self._rows.pop(row.id, None):
            self._batcher.remove(row.id)

    def _admit_arrivals(self, is_urgent: bool) -> None:
        """If jobs would hold them up, live rows get a pass of their own for their first token."""
        rows = [self._arrived.get() for _ in range(self._arrived.qsize())]
        for row in rows:
            self._admit(row)
        live = [row.id for row in rows if is_urgent and row.is_live and row.end is None]
        if live and not self._is_poisoned and (scheduled := self._batcher.schedule(only=live)):
            self._step(scheduled, may_pause=False)

    def _between_layers(self, may_pause: bool) -> None:
        if may_pause and not self._arrived.empty():
            self._admit_arrivals(is_urgent=True)
        if time.monotonic() > self._last_heartbeat + _HEARTBEAT_S:
            self._last_heartbeat = time.monotonic()
            _send((row, "") for row in self._rows.values())

    def _step(self, scheduled: Pass, may_pause: bool) -> None:
        logits = self._batcher.run(
            scheduled,
            may_share=not any(self._rows[id].is_suspect for id in scheduled.ids),
            between_layers=partial(self._between_layers, may_pause),
        )
        rows = [self._rows[id] for id in scheduled.sampled]
        # Minus infinity is allowed in a line, as it rules a token out.
        if not all(are_finite := logits.amax(1).isfinite().tolist()):
            self._blame([row for row, is_so in zip(rows, are_finite, strict=True) if not is_so])
            return
        tokens = sampling.sample(logits, rows)
        self._batcher.commit(scheduled, tokens)
        pieces: list[tuple[Row, Piece]] = []
        for row, token in zip(rows, tokens, strict=True):
            forced = row.advance(token)
            if (row.is_stream or row.end) and (text := row.take_text()):
                pieces.append((row, text))
            if row.end:
                pieces.append((row, row.end))
                self._remove(row)
            elif forced:
                self._batcher.extend(row.id, forced)
        _send(pieces)

    def _blame(self, rows: list[Row]) -> None:
        """A NaN gets past a mask, so a row fails only if it has one again in a clean cache."""
        self._is_poisoned = True
        advice = ' Set precision = "bf16" or "fp32".' if self._precision == "fp16" else ""
        for row in rows:
            if row.is_suspect:
                row.end = NotFiniteError(f" at {self._precision}.{advice}")
                _send([(row, row.end)])
            row.is_suspect = True

    def _start_afresh(self) -> None:
        rows, self._rows, self._is_poisoned = self._rows, {}, False
        self._batcher.wipe()
        for row in rows.values():
            self._admit(row)


def _send(pieces: Iterable[tuple[Row, Piece]]) -> None:
    """An event loop is woken once for all of its rows."""
    by_loop = defaultdict(list)
    for row, piece in pieces:
        by_loop[row.loop].append((row, piece))
    for loop, its_own in by_loop.items():
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(_deliver, its_own)


def _deliver(pieces: list[tuple[Row, Piece]]) -> None:
    for row, piece in pieces:
        row.pieces.put_nowait(piece)
